//! The scope that a client requests or a user consents to (RFC 6749 §3.3).

use mcpizer_policy_engine::CompiledPolicy;
use serde::{Deserialize, Serialize};

use crate::FULL_ACCESS_SCOPE;

/// A list of capability ids, or `None` for every capability that the policy grants.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Scope(pub(crate) Option<Vec<String>>);

impl Scope {
    /// Parses a `scope` parameter. Names that are no capability of `compiled_policy` are ignored,
    /// because clients send other servers' scopes. If none remains, the scope is unrestricted.
    pub(crate) fn from_parameter(
        parameter: Option<&str>,
        compiled_policy: &CompiledPolicy,
    ) -> Self {
        let is_capability =
            |name: &&str| compiled_policy.iter_capability_ids().any(|id| id == *name);
        let mut names = parameter.unwrap_or_default().split_ascii_whitespace();
        let mut ids: Vec<_> = names.clone().filter(is_capability).map(str::to_owned).collect();
        ids.sort_unstable();
        ids.dedup();
        Self((!ids.is_empty() && names.all(|name| name != FULL_ACCESS_SCOPE)).then_some(ids))
    }

    pub(crate) fn contains(&self, capability: &str) -> bool {
        self.0.as_ref().is_none_or(|ids| ids.iter().any(|id| id == capability))
    }

    pub(crate) fn is_superset(&self, other: &Self) -> bool {
        other.intersection(self) == *other
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        match &self.0 {
            Some(ids) => Self(Some(ids.iter().filter(|id| other.contains(id)).cloned().collect())),
            None => other.clone(),
        }
    }

    pub(crate) fn to_parameter(&self) -> String {
        self.0.as_ref().map_or(FULL_ACCESS_SCOPE.to_owned(), |ids| ids.join(" "))
    }
}
