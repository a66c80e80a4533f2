//! Integration tests of the policy and catalog parsers.

#![cfg(test)]

mod catalog;
mod diagnostics;
mod document;
mod memory;
mod schema;
mod yaml;

use mcpizer_policy::{Diagnostic, Policy};

/// A valid policy that uses every key.
const COMPLETE_POLICY: &str = include_str!("everything.json");

/// Formats each diagnostic as its code and pointer.
fn summarize_diagnostics(diagnostics: &[Diagnostic]) -> Vec<String> {
    diagnostics
        .iter()
        .map(|diagnostic| format!("{} {}", diagnostic.code, diagnostic.location.to_pointer()))
        .collect()
}

fn parse_valid_policy(source: &str) -> Policy {
    let parsed = Policy::parse(source);
    assert!(parsed.diagnostics.is_empty(), "{:#?}", parsed.diagnostics);
    parsed.document
}

/// Returns [`COMPLETE_POLICY`] with the value at each pointer set, or removed for `None`.
fn apply_edits(edits: &[(&str, Option<serde_json::Value>)]) -> serde_json::Value {
    use serde_json::Value::{Array, Object};

    let mut policy: serde_json::Value = serde_json::from_str(COMPLETE_POLICY).unwrap();
    for (pointer, value) in edits {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        match policy.pointer_mut(parent).unwrap() {
            Object(entries) => {
                entries.remove(key);
                entries.extend(value.clone().map(|value| (key.to_owned(), value)));
            }
            Array(items) => {
                let index = key.parse().unwrap();
                items.splice(index..items.len().min(index + 1), value.clone());
            }
            other => panic!("{parent} is {other}"),
        }
    }
    policy
}
