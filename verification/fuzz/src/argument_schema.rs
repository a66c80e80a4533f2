//! Pinned input schemas: the verdict does not depend on how the arguments are serialized, and a
//! closed schema accepts only its own properties.

#[path = "../../../crates/gateway/src"]
#[expect(dead_code, reason = "the gateway uses the rest")]
mod gateway {
    pub(super) mod argument_schema;
}

use mcpizer_protocol::json;
use serde_json::{Map, Value};

use crate::redaction::escape_all;
use crate::split_first_line;
use gateway::argument_schema::{ArgumentError, ArgumentSchema};

/// The first line is a schema, and the remainder is the arguments of a call.
pub(crate) fn check_input(input: &[u8]) {
    let Some((schema_json, arguments)) = split_first_line(input) else { return };
    let parse_object = |text| serde_json::from_str::<Map<String, Value>>(text).ok();
    let Some((schema, members)) = parse_object(schema_json).zip(parse_object(arguments)) else {
        return;
    };
    let canonical = json::to_canonical(arguments).unwrap();
    let escaped: String = json::iter_tokens(&canonical)
        .map(|token| {
            json::unquote_string(&token).map_or(token.to_string(), |text| escape_all(&text))
        })
        .collect();
    let is_closed = schema.get("additionalProperties") == Some(&Value::Bool(false))
        && !["$ref", "patternProperties"].iter().any(|keyword| schema.contains_key(*keyword));
    let is_declared = |name: &String| {
        schema.get("properties").is_some_and(|properties| properties.get(name).is_some())
    };
    let must_reject = is_closed && !members.keys().all(is_declared);

    let Ok(compiled) = ArgumentSchema::compile(schema_json) else { return };
    assert!(compiled.is_some() || !must_reject, "a closed schema was compiled to no check");
    for compiled in compiled.into_iter().chain(ArgumentSchema::compile_validator(schema_json)) {
        let results = [arguments, &escaped].map(|text| compiled.check_arguments(text, None));
        assert!(results[0].is_err() || !must_reject, "an undeclared property was accepted");
        if !results.contains(&Err(ArgumentError::BudgetExceeded)) {
            assert_eq!(results[0].is_ok(), results[1].is_ok(), "{results:?}");
        }
    }
}
