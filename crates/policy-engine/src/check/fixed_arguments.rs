//! Validates the `fixed` arguments of tools.

use mcpizer_policy::{
    CatalogDefinition, Diagnostic, DiagnosticCode, DiagnosticList, NameSuggester, Quoted, Tool,
};
use serde_json::Value as Json;

use super::catalog::has_schema_path;
use crate::compiled_policy::CompiledPolicy;

/// Reports each tool that requires an idempotency key, and whose `fixed` would replace that key.
pub(crate) fn check_fixed_arguments(policy: &CompiledPolicy, diagnostics: &mut DiagnosticList) {
    let conflicts = policy.iter_tools().filter(|mapping| {
        mapping.requires_idempotency_key
            && (mapping.get_fixed_arguments())
                .is_some_and(|fixed| fixed.matches_name("idempotencyKey"))
    });
    diagnostics.extend(conflicts.map(|mapping| {
        let message = format!(
            "`fixed` of tool {} must not set `idempotencyKey`, which each call must supply",
            Quoted(&mapping.name)
        );
        Diagnostic::new(DiagnosticCode::SchemaViolation, &mapping.location.source, message)
    }));
}

/// Reports fixed arguments that the tool's input schema lacks, because a misspelt name leaves the
/// real argument to the caller.
pub(super) fn check_fixed_names(
    tool: &Tool,
    definition: &CatalogDefinition,
    suggester: &mut NameSuggester,
    diagnostics: &mut DiagnosticList,
) {
    if tool.fixed.is_empty() {
        return;
    }
    let definition: Json = serde_json::from_str(definition.json().get()).unwrap_or_default();
    let Some(schema) = definition.get("inputSchema") else { return };
    let properties = schema.get("properties").and_then(Json::as_object);
    for (name, _) in tool.fixed.iter() {
        if has_schema_path(schema, std::slice::from_ref(&name.value)) {
            continue;
        }
        let message = format!("tool {} has no argument {}", Quoted(&tool.name), Quoted(name));
        let known_names = properties.into_iter().flatten().map(|(key, _)| key.as_str());
        diagnostics.push(
            Diagnostic::new(DiagnosticCode::ParameterNotInSchema, &name.location, message)
                .with_hint("each key of `fixed` must be a top-level argument of the tool")
                .with_suggestion(suggester.find_closest(name, known_names)),
        );
    }
}
