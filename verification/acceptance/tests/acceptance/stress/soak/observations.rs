//! What the clients, upstreams, audit sinks and webhook receiver of a soak have recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use mcpizer_acceptance::ReceivedMessage;

use crate::harness::*;
use crate::stress::count_occurrences;
use crate::stress::processes::ResourceUsage;

#[derive(Clone)]
pub(super) struct SoakObservations {
    pub(super) calls: Vec<RecordedCall>,
    pub(super) refresh_statuses: Vec<u16>,
    pub(super) deliveries: Vec<ReceivedMessage>,
    pub(super) audit_file: String,
    /// The output of `audit search --format jsonl`.
    pub(super) audit_store: String,
    pub(super) webhook_events: BTreeSet<WebhookEvent>,
    pub(super) exits: Vec<ReplicaExit>,
    /// For each crash of PostgreSQL, the interval that contains it.
    pub(super) postgres_crashes: Vec<Range<Instant>>,
    pub(super) restarts_started_at: Instant,
    /// Each replica's resource usage, after the warm-up and before the restarts.
    pub(super) resource_usage: Vec<[ResourceUsage; 2]>,
}

/// One logical call, including its retries.
#[derive(Clone)]
pub(super) struct RecordedCall {
    pub(super) marker: String,
    pub(super) id: u64,
    pub(super) identity: CallerIdentity,
    pub(super) has_revoked_key: bool,
    pub(super) upstream: &'static str,
    pub(super) tool: &'static str,
    /// From before the first request until the last response or the client's disconnect.
    pub(super) interval: Range<Instant>,
    /// The messages of each response. It is empty if the client has disconnected.
    pub(super) replies: Vec<Vec<Message>>,
}

#[derive(Clone)]
pub(super) struct CallerIdentity {
    pub(super) principal: String,
    /// Identifies the context that holds the caller's labels.
    pub(super) context: String,
    /// The principal's rate limit on `echo`, if a soak can reach it.
    pub(super) call_limit: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WebhookEvent {
    ApprovalRequested { url: String },
    LimitExhausted { principal: String },
}

#[derive(Clone)]
pub(super) struct ReplicaExit {
    pub(super) code: Option<i32>,
    /// Its stdout and stderr.
    pub(super) output: String,
    /// The descendants that have outlived it.
    pub(super) orphan_pids: Vec<u32>,
}

impl SoakObservations {
    /// Returns the calls whose marker is among `markers`.
    pub(super) fn select_calls(&self, markers: &BTreeMap<String, usize>) -> Vec<&RecordedCall> {
        self.calls.iter().filter(|call| markers.contains_key(&call.marker)).collect()
    }

    pub(super) fn print_summary(&self) {
        let responses = self.calls.iter().flat_map(RecordedCall::iter_responses);
        let delivered =
            self.select_calls(&count_occurrences(self.deliveries.iter().map(get_marker)));
        println!("{} calls, {} deliveries", self.calls.len(), self.deliveries.len());
        println!("responses: {:?}", count_occurrences(responses.map(summarize_reply)));
        println!("deliveries: {:?}", count_occurrences(delivered.iter().map(|call| call.tool)));
        let limit_usage = count_limit_usage(&delivered).into_iter();
        println!(
            "principals by (limit, deliveries): {:?}",
            count_occurrences(limit_usage.map(|((_, limit), count)| (limit, count)))
        );
        println!("refreshes: {:?}", count_occurrences(&self.refresh_statuses));
        println!("{} webhook events, {} exits", self.webhook_events.len(), self.exits.len());
        for [baseline, final_usage] in &self.resource_usage {
            println!("after the warm-up:   {baseline:?}\nbefore the restarts: {final_usage:?}");
        }
    }
}

impl RecordedCall {
    /// Iterates over the last message of each reply.
    pub(super) fn iter_responses(&self) -> impl Iterator<Item = &Message> {
        self.replies.iter().filter_map(|reply| reply.last())
    }

    /// Returns whether [`summarize_reply`] gives `summary` for any response.
    pub(super) fn has_reply(&self, summary: &str) -> bool {
        self.iter_responses().any(|response| summarize_reply(response) == summary)
    }
}

pub(super) fn get_marker(delivery: &ReceivedMessage) -> String {
    delivery.parse_json()["params"]["arguments"]["marker"].as_str().unwrap_or_default().to_owned()
}

/// Returns `ok`, a refusal code, or `other`.
pub(super) fn summarize_reply(response: &Message) -> &str {
    let refusal = response.json["result"]["_meta"]["mcpizer/refusal"]["code"].as_str();
    let is_ok = response.json["result"].is_object() && !response.is_failure();
    refusal.or(response.json["error"].as_str()).unwrap_or(if is_ok { "ok" } else { "other" })
}

/// Counts the rate-limited calls in `calls` by their principal and its limit.
pub(super) fn count_limit_usage<'a>(
    calls: &[&'a RecordedCall],
) -> BTreeMap<(&'a str, usize), usize> {
    let identities = calls.iter().filter(|call| call.tool == "echo").map(|call| &call.identity);
    count_occurrences(
        identities.filter_map(|identity| Some((&*identity.principal, identity.call_limit?))),
    )
}
