//! Reports likely destination arguments that an entry of `unless` does not test.

use std::collections::VecDeque;

use mcpizer_access::Condition;
use mcpizer_policy::{Catalog, CatalogSection, Diagnostic, DiagnosticCode, DiagnosticList, Quoted};
use serde_json::Value as Json;

use crate::compiled_policy::CompiledPolicy;
use crate::mapping::Mapping;

/// The words that suggest a destination at the start of an argument's name.
const FIRST_WORDS: &str = "bcc cc recipient recipients";
/// The words that suggest a destination at the end of an argument's name.
const LAST_WORDS: &str = "address addresses attendees bcc cc destination email emails endpoint \
    host hostname participants recipient recipients uri uris url urls webhook";
/// The number of nested objects, references and alternatives that are searched in a schema.
const MAX_SCHEMA_DEPTH: usize = 6;
/// The number of subschemas that are searched for one tool.
const MAX_SCHEMA_COUNT: usize = 10_000;

pub(crate) fn check_destinations(
    policy: &CompiledPolicy,
    catalog: &Catalog,
    diagnostics: &mut DiagnosticList,
) {
    for mapping in policy.iter_tools().filter(|mapping| mapping.is_guarded) {
        let upstream = &policy.get_upstream(mapping.upstream).id;
        let Some(definition) = catalog.get(CatalogSection::Tools, upstream, &mapping.name) else {
            continue;
        };
        let definition: Json = serde_json::from_str(definition.json().get()).unwrap_or_default();
        let destinations = definition.get("inputSchema").map_or_default(list_destinations);
        for &id in &policy.rules.capabilities[mapping.capability_id].flow_rules {
            let exceptions = policy.rules.flow_rules[id].exceptions.iter();
            for (conditions, source) in exceptions.zip(&policy.flow_rules[id].exception_sources) {
                let untested: Vec<_> = (destinations.iter())
                    .filter(|path| !is_restricted(mapping, conditions, path))
                    .map(|path| Quoted(&path.join(".")).to_string())
                    .collect();
                if untested.is_empty() {
                    continue;
                }
                let message = format!(
                    "this exception does not test {} of tool {}, which may name a destination",
                    untested.join(", "),
                    Quoted(&mapping.exposed_name)
                );
                let hint = "declare a parameter for each argument and test it here, with `optional: true` if a call may omit it";
                let code = DiagnosticCode::DestinationNotTested;
                diagnostics.push(Diagnostic::new(code, source, message).with_hint(hint));
            }
        }
    }
}

/// Returns whether the argument at `path` is fixed, or one of `conditions` reads it or a part of it.
fn is_restricted(mapping: &Mapping, conditions: &[Condition], path: &[&str]) -> bool {
    let is_fixed = (mapping.get_fixed_arguments().zip(path.first()))
        .is_some_and(|(fixed, name)| fixed.matches_name(name));
    let mut pointers =
        conditions.iter().filter_map(|c| mapping.bindings.get_pointers(&c.parameter)).flatten();
    is_fixed || pointers.any(|pointer| pointer.as_keys().iter().zip(path).all(|(a, b)| a == b))
}

/// Returns the sorted path of each property of `root` that could be a destination.
fn list_destinations(root: &Json) -> Vec<Vec<&str>> {
    let (mut pending, mut paths) = (VecDeque::from([(root, Vec::new(), 0)]), Vec::new());
    for _ in 0..MAX_SCHEMA_COUNT {
        let Some((schema, path, depth)) = pending.pop_front() else { break };
        let mut children = Vec::new();
        for (name, property) in
            schema.get("properties").and_then(Json::as_object).into_iter().flatten()
        {
            let path = [path.as_slice(), &[name.as_str()]].concat();
            if is_destination(name, property) {
                paths.push(path);
            } else {
                children.push((property, path));
            }
        }
        let reference =
            schema.get("$ref").and_then(|target| root.pointer(target.as_str()?.strip_prefix('#')?));
        let branches =
            ["allOf", "anyOf", "oneOf"].map(|keyword| schema.get(keyword).and_then(Json::as_array));
        let subschemas = branches.into_iter().flatten().flatten().chain(reference);
        children.extend(subschemas.map(|subschema| (subschema, path.clone())));
        if depth < MAX_SCHEMA_DEPTH {
            pending.extend(children.into_iter().map(|(schema, path)| (schema, path, depth + 1)));
        }
    }
    paths.sort_unstable();
    paths.dedup();
    paths
}

/// Returns whether `name`, in snake, kebab or camel case, suggests a destination.
fn is_destination(name: &str, schema: &Json) -> bool {
    let type_name = schema.get("type").and_then(Json::as_str);
    if matches!(type_name, Some("boolean" | "integer" | "number")) {
        return false;
    }
    let (mut snake_case, mut follows_lowercase) = (String::new(), false);
    for character in name.chars() {
        if character.is_uppercase() && follows_lowercase {
            snake_case.push('_');
        }
        follows_lowercase = character.is_lowercase();
        snake_case.extend(character.to_lowercase());
    }
    let words: Vec<_> = snake_case.split(['_', '-']).collect();
    let is_listed = |list: &str, word: Option<&&str>| {
        word.is_some_and(|word| list.split(' ').any(|entry| entry == *word))
    };
    // In a longer name, `to` mostly ends a range, as in `date_to`.
    snake_case == "to"
        || is_listed(FIRST_WORDS, words.first())
        || is_listed(LAST_WORDS, words.last())
}
