//! Validates the policy's mappings against the catalog.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use foldhash::HashSet;
use mcpizer_capabilities::JsonPointer;
use mcpizer_policy::{
    Catalog, CatalogDefinition, CatalogSection, Diagnostic, DiagnosticCode, DiagnosticList,
    NameSuggester, Quoted, Tool,
};
use serde_json::Value as Json;

use super::fixed_arguments::check_fixed_names;
use crate::compiled_policy::{CompiledPolicy, Upstream};
use crate::mapping::Mapping;

pub(crate) fn check_catalog(
    policy: &CompiledPolicy,
    catalog: &Catalog,
    diagnostics: &mut DiagnosticList,
) {
    let mut suggester = NameSuggester::default();
    let mut mapped = HashSet::default();
    for upstream in policy.upstreams().iter().filter(|upstream| upstream.id.is_valid()) {
        let tools = upstream
            .tools
            .iter()
            .map(|tool| (CatalogSection::Tools, &tool.name, Some(&tool.value)));
        let prompts =
            upstream.prompts.iter().map(|prompt| (CatalogSection::Prompts, &prompt.name, None));
        for (section, name, tool) in tools.chain(prompts).filter(|(_, name, _)| name.is_valid()) {
            mapped.insert((section, upstream.id.as_str(), name.as_str()));
            if let Some(definition) = catalog.get(section, &upstream.id, name) {
                if let Some(tool) = tool {
                    check_parameters(policy, upstream, tool, definition, diagnostics);
                    check_fixed_names(tool, definition, &mut suggester, diagnostics);
                }
                continue;
            }
            let kind_name = if tool.is_some() { "tool" } else { "prompt" };
            let message = format!(
                "the catalog has no {kind_name} {} for {}",
                Quoted(name),
                Quoted(&upstream.id)
            );
            let known_names =
                catalog.iter_by_upstream(section, &upstream.id).map(CatalogDefinition::name);
            let diagnostic =
                Diagnostic::new(DiagnosticCode::ToolNotInCatalog, &name.location, message)
                    .with_hint("remove the mapping, or refresh the catalog with `mcpizer catalog`");
            diagnostics.push(diagnostic.with_suggestion(suggester.find_closest(name, known_names)));
        }
    }
    // A mapping that failed to parse may be the one that appears to be missing.
    let is_parsed = |upstream: &Upstream| upstream.tools.iter().all(|tool| tool.name.is_valid());
    if policy.upstreams().iter().all(|upstream| upstream.id.is_valid())
        && policy.has_readable_upstreams
    {
        let unmapped = catalog.iter_section(CatalogSection::Tools).filter(|tool| {
            !mapped.contains(&(CatalogSection::Tools, tool.upstream(), tool.name()))
                && policy.find_upstream(tool.upstream()).is_none_or(is_parsed)
        });
        diagnostics.extend(unmapped.map(|tool| {
            let (name, upstream) = (Quoted(tool.name()), Quoted(tool.upstream()));
            let message =
                format!("tool {name} of {upstream} is not mapped, so no caller can use the tool");
            Diagnostic::new(DiagnosticCode::CatalogToolUnmapped, tool.location(), message)
        }));
    }
}

/// Reports parameters that are absent from the tool's input schema, because conditions on them
/// restrict nothing.
fn check_parameters(
    policy: &CompiledPolicy,
    upstream: &Upstream,
    tool: &Tool,
    definition: &CatalogDefinition,
    diagnostics: &mut DiagnosticList,
) {
    let mapping = policy
        .find_upstream_tool(upstream.handle, tool.get_local_name())
        .filter(|_| tool.parameters.is_valid());
    let Some(mapping) = mapping.filter(|mapping| !mapping.bindings.0.is_empty()) else {
        return;
    };
    let definition: Json = serde_json::from_str(definition.json().get()).unwrap_or_default();
    let Some(schema) = definition.get("inputSchema") else { return };
    let bindings = mapping.bindings.0.iter();
    let pointers = bindings.flat_map(|(name, pointers)| pointers.iter().map(move |p| (name, p)));
    let build_diagnostic = |(parameter, pointer): (&String, &JsonPointer)| {
        let source =
            tool.parameters.get(parameter).map_or(&tool.name.location, |binding| &binding.location);
        let (name, parameter, pointer) =
            (Quoted(&tool.name), Quoted(parameter), pointer.to_string());
        let message =
            format!("tool {name} has no argument {} for parameter {parameter}", Quoted(&pointer));
        Diagnostic::new(DiagnosticCode::ParameterNotInSchema, source, message).with_hint(
            "in the tool's `parameters`, bind the parameter to a JSON pointer or to `none`",
        )
    };
    let missing = pointers.filter(|(_, pointer)| !has_schema_path(schema, pointer.as_keys()));
    diagnostics.extend(missing.map(build_diagnostic));
}

impl CompiledPolicy {
    /// Returns an argument of `mapping` that an `optional` condition tests and that `schema_json`
    /// lacks. That condition would hold for every call.
    pub fn find_missing_optional_argument<'a>(
        &self,
        mapping: &'a Mapping,
        schema_json: &str,
    ) -> Option<&'a JsonPointer> {
        if mapping.bindings.0.is_empty() {
            return None;
        }
        let (rules, capability) = (&self.rules, mapping.capability_id);
        let grant_conditions =
            rules.get_grants(capability).iter().flat_map(|&id| &rules.grants[id].conditions);
        let rule_conditions = (rules.capabilities[capability].flow_rules.iter())
            .flat_map(|&id| rules.flow_rules[id].exceptions.iter().flatten());
        let parameters: BTreeSet<_> = (grant_conditions.chain(rule_conditions))
            .filter(|condition| condition.is_optional)
            .map(|condition| &condition.parameter)
            .collect();
        let schema: LazyCell<Json, _> =
            LazyCell::new(|| serde_json::from_str(schema_json).unwrap_or_default());
        (parameters.into_iter().filter_map(|name| mapping.bindings.get_pointers(name)).flatten())
            .find(|pointer| !has_schema_path(&schema, pointer.as_keys()))
    }
}

/// Returns whether the JSON schema `root` permits a value at the path `keys`.
pub(super) fn has_schema_path(root: &Json, keys: &[String]) -> bool {
    let mut pending = vec![(root, keys)];
    let mut seen = HashSet::default();
    while let Some((schema, keys)) = pending.pop() {
        let Some((key, rest)) = keys.split_first() else { return true };
        if !seen.insert((std::ptr::from_ref(schema), keys.len())) {
            continue;
        }
        let reference =
            schema.get("$ref").and_then(|target| root.pointer(target.as_str()?.strip_prefix('#')?));
        let branches =
            ["allOf", "anyOf", "oneOf"].map(|keyword| schema.get(keyword).and_then(Json::as_array));
        let subschemas: Vec<_> =
            branches.into_iter().flatten().flatten().chain(reference).collect();
        let property_schema = schema.get("properties").and_then(|properties| properties.get(key));
        let item = schema.get("items").filter(|_| key.parse::<usize>().is_ok());
        let is_free_form = schema.get("properties").is_none()
            && subschemas.is_empty()
            && match schema.get("additionalProperties") {
                Some(additional_properties) => additional_properties != false,
                None => {
                    !std::ptr::eq(schema, root)
                        && schema.get("type").is_none_or(|type_name| type_name == "object")
                }
            };
        if is_free_form {
            return true;
        }
        pending.extend(subschemas.into_iter().map(|schema| (schema, keys)));
        pending.extend(property_schema.into_iter().chain(item).map(|schema| (schema, rest)));
    }
    false
}
