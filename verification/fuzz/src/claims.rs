//! Token claims: each value of a claim is a scalar that `serde_json` finds on the claim's path.

use mcpizer_policy_engine::TokenClaims;
use serde_json::Value;

use crate::split_first_line;

/// The first line is a claim's name, and the remainder is a token's payload.
pub(crate) fn check_input(input: &[u8]) {
    let Some((name, payload)) = split_first_line(input) else { return };
    let Some(Ok(values)) = TokenClaims::parse(payload).map(|claims| claims.get_values(name)) else {
        return;
    };
    let Ok(document) = serde_json::from_str::<Value>(payload) else { return };
    // These two are also split at spaces.
    if matches!(name, "scope" | "scp") {
        return assert!(values.iter().all(|scope| !scope.is_empty() && !scope.contains(' ')));
    }
    let claims = list_claims(&document, name);
    let items: Vec<_> = (claims.into_iter())
        .flat_map(|claim| claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice))
        .collect();
    for value in values {
        let literal = serde_json::from_str::<Value>(&value).ok();
        let literal = literal.filter(|literal| literal.is_number() || literal.is_boolean());
        let is_value = |item: &&Value| **item == *value || Some(*item) == literal.as_ref();
        assert!(items.iter().any(is_value), "{value:?} is not among {items:?}");
    }
}

/// Returns each member that `name` can denote, if any of its dots may separate two keys.
fn list_claims<'a>(parent: &'a Value, name: &str) -> Vec<&'a Value> {
    let members = parent.as_object().into_iter().flatten();
    members
        .flat_map(|(key, member)| match name.strip_prefix(key.as_str()) {
            Some("") => vec![member],
            Some(rest) => rest.strip_prefix('.').map_or_default(|rest| list_claims(member, rest)),
            None => Vec::new(),
        })
        .collect()
}
