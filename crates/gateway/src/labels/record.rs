//! The stored form of one context's labels.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mcpizer_store::{Collection, RecordOwner, RecordType, Storage};
use serde::{Deserialize, Serialize};

use crate::rate_limit::Namespace;

const MAX_REFRESH_INTERVAL: Duration = Duration::from_secs(30);

/// The labels of the context that the record's id names: `{owner}-{namespace}:{context}`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LabelRecord {
    /// The name of a connection's client.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) client: Option<String>,
    /// Sorted by name, without duplicates.
    pub(super) labels: Vec<StoredLabel>,
    /// Set by `offboard`, for the replicas that do not have the principal's block yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_tombstone: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredLabel {
    #[serde(rename = "label")]
    pub name: String,
    #[serde(flatten)]
    pub source: LabelSource,
}

/// The call that added a label first.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LabelSource {
    /// `tool`, `prompt` or `resource`.
    #[serde(rename = "kind")]
    pub target_kind: String,
    /// The name in the policy. It is never the caller's URI, which an attacker could choose.
    #[serde(rename = "addedBy")]
    pub target_name: String,
    /// In Unix milliseconds.
    pub added_at: i64,
    pub decision_id: String,
    /// Whether the call was made in another context.
    #[serde(rename = "inherited")]
    pub is_inherited: bool,
}

/// The labels of a context at the time of one read.
#[derive(Debug, Default)]
pub(crate) struct LabelSnapshot {
    /// Sorted.
    pub(crate) names: Vec<String>,
    pub(super) record: LabelRecord,
    pub(super) expires_at: Option<Timestamp>,
}

/// Identifies a context within a namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct ContextKey {
    pub(super) principal: Arc<str>,
    pub(super) connection_id: Option<Box<str>>,
    pub(super) api_key_id: Option<Arc<str>>,
}

/// A policy's `labelTtl`. A record's expiry exceeds it by up to two refresh intervals, so that most
/// calls write nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct LabelTtl(pub(super) Duration);

impl RecordType for LabelRecord {
    const COLLECTION: Collection = Collection("mcp_labels");
}

impl LabelRecord {
    /// Adds the label `name`, and returns `false` if the record already has it.
    pub(super) fn add_label(&mut self, name: &str, source: &LabelSource) -> bool {
        let result = self.labels.binary_search_by(|label| label.name.as_str().cmp(name));
        if let Err(index) = result {
            self.labels.insert(index, StoredLabel { name: name.into(), source: source.clone() });
        }
        result.is_err()
    }
}

impl LabelSnapshot {
    pub(super) fn new(record: LabelRecord, expires_at: Option<Timestamp>) -> Self {
        let names = record.labels.iter().map(|label| label.name.clone()).collect();
        Self { names, record, expires_at }
    }

    pub(crate) fn find_source(&self, name: &str) -> Option<&LabelSource> {
        self.record.labels.iter().find(|label| label.name == name).map(|label| &label.source)
    }

    pub(super) fn contains_all(&self, names: &[String]) -> bool {
        names.iter().all(|name| self.names.contains(name))
    }

    /// Returns whether a call at `now` must extend the record's expiry.
    pub(super) fn needs_refresh(&self, ttl: LabelTtl, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expires_at| expires_at < ttl.add_to(now, 1))
    }
}

impl ContextKey {
    /// Returns `connection:ID`, `key:ID` or `principal`.
    pub(super) fn format_name(&self) -> String {
        match (&self.connection_id, &self.api_key_id) {
            (Some(id), _) => format!("connection:{id}"),
            (None, Some(id)) => format!("key:{id}"),
            (None, None) => "principal".to_owned(),
        }
    }

    pub(super) fn build_record_id(&self, namespace: &str) -> String {
        build_id_prefix(&self.principal, Some(namespace)) + &self.format_name()
    }
}

impl LabelTtl {
    /// Returns the time for which one check of a record's expiry covers the context's later calls.
    pub(super) fn get_refresh_interval(self) -> Duration {
        (self.0 / 32).min(MAX_REFRESH_INTERVAL)
    }

    pub(super) fn compute_expiry(self, now: Timestamp) -> Timestamp {
        self.add_to(now, 2)
    }

    fn add_to(self, now: Timestamp, interval_count: u32) -> Timestamp {
        let duration = self.0.saturating_add(self.get_refresh_interval() * interval_count);
        now.checked_add(duration).unwrap_or(Timestamp::MAX)
    }
}

/// Returns the start of the ids of the records of `principal` in `namespace`, or in every namespace.
pub(super) fn build_id_prefix(principal: &str, namespace: Option<&str>) -> String {
    let owner = RecordOwner::from_principal_id(principal);
    namespace.map_or_else(|| owner.to_key_prefix(), |namespace| format!("{owner}-{namespace}:"))
}

/// Returns the namespace and the context's name in the record id `id`.
pub(super) fn parse_record_id(id: &str) -> (&str, &str) {
    id.split_once('-').and_then(|(_, rest)| rest.split_once(':')).unwrap_or_default()
}

pub(super) fn get_namespace(storage: &Storage) -> String {
    storage.namespace.clone().unwrap_or_else(|| Namespace::default().to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn record_and_id_have_a_stable_format() {
        let label = json!({
            "label": "a", "kind": "tool", "addedBy": "b", "addedAt": 1, "decisionId": "c", "inherited": true,
        });
        let stored = json!({"client": "d", "labels": [label], "isTombstone": true});
        assert_eq!(json!(LabelRecord::deserialize(&stored).unwrap()), stored);

        let key = ContextKey {
            principal: "abc".into(),
            connection_id: None,
            api_key_id: Some("1".into()),
        };
        let id = key.build_record_id("policy-2");
        assert_eq!(id, "ba7816bf8f01cfea414140de5dae2223-policy-2:key:1");
        assert_eq!(parse_record_id(&id), ("policy-2", "key:1"));
    }
}
