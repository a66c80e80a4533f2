//! Cross-checks the clients' responses, the upstreams' journals, the audit sinks and the webhooks.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::iter::once_with;
use std::time::{Duration, Instant};

use super::observations::{
    RecordedCall, SoakObservations, WebhookEvent, count_limit_usage, get_marker, summarize_reply,
};
use super::policy::UNLISTED_CONTENT;
use super::secret_scan::{EXCHANGED_TOKEN_PREFIX, find_secrets};
use crate::harness::*;
use crate::stress::count_occurrences;
use crate::stress::processes::ResourceUsage;

/// A connection pool may retain more connections than it needed during the warm-up.
const DESCRIPTOR_TOLERANCE: usize = 8;
/// The allocator and the token caches may also retain memory.
const KIBIBYTE_TOLERANCE: u64 = 16 * 1024;
/// The audit store is synced 500 ms after a commit, so a crash of PostgreSQL may lose the decisions
/// of the calls that ended up to this long before it.
pub(super) const AUDIT_SYNC_TOLERANCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SoakViolation {
    DeliveredUnrecorded,
    RecordedTwice,
    DeliveredForbidden,
    DeliveredTwice,
    LimitOverrun,
    FlowRuleBypassed,
    CredentialCrossed,
    WebhookLost,
    BadGateway,
    WrongResponse,
    MissingResponse,
    CredentialRejected,
    SandboxEscaped,
    SecretLeaked,
    UncleanExit,
    ResourceGrowth,
}

type Findings = Vec<(SoakViolation, String)>;

/// Iterates over the violations. The two slowest checks run only when the iterator reaches them.
pub(super) fn iter_findings(
    observations: &SoakObservations,
) -> impl Iterator<Item = (SoakViolation, String)> {
    let mut findings = Findings::new();
    let markers: Vec<_> = observations.deliveries.iter().map(get_marker).collect();
    let delivery_counts = count_occurrences(markers.iter().cloned());
    let delivered = observations.select_calls(&delivery_counts);
    check_deliveries(observations, &markers, &mut findings);
    for (marker, _) in delivery_counts.iter().filter(|(_, count)| **count > 1) {
        findings.push((SoakViolation::DeliveredTwice, marker.clone()));
    }
    check_limits(&delivered, &mut findings);
    check_flow_rule(&delivered, &mut findings);
    for event in list_promised_events(observations).difference(&observations.webhook_events) {
        findings.push((SoakViolation::WebhookLost, format!("{event:?}")));
    }
    check_responses(observations, &delivery_counts, &mut findings);
    check_replicas(observations, &mut findings);
    (findings.into_iter())
        .chain(once_with(move || check_audit_sinks(observations, &delivered)).flatten())
        .chain(once_with(|| check_secrets(observations)).flatten())
}

pub(super) fn has_grown([baseline, final_usage]: &[ResourceUsage; 2]) -> bool {
    final_usage.child_count > baseline.child_count
        || final_usage.descriptor_count > baseline.descriptor_count + DESCRIPTOR_TOLERANCE
        || final_usage.resident_kibibytes > baseline.resident_kibibytes + KIBIBYTE_TOLERANCE
}

/// Returns the events that the clients' refusals imply. An alert is promised only before the
/// restarts, because a replica that exits while the store is unavailable loses those in its memory.
pub(super) fn list_promised_events(observations: &SoakObservations) -> BTreeSet<WebhookEvent> {
    let get_event = |call: &RecordedCall, response: &Message| match summarize_reply(response) {
        "approval_required" => {
            let url = response.expect_refusal()["url"].as_str().unwrap_or_default().to_owned();
            Some(WebhookEvent::ApprovalRequested { url })
        }
        "limit_exhausted" if call.interval.end < observations.restarts_started_at => {
            Some(WebhookEvent::LimitExhausted { principal: call.identity.principal.clone() })
        }
        _ => None,
    };
    (observations.calls.iter())
        .flat_map(|call| call.iter_responses().filter_map(|response| get_event(call, response)))
        .collect()
}

/// Checks that the policy allows each delivery, and that it has its own principal's credential.
fn check_deliveries(observations: &SoakObservations, markers: &[String], findings: &mut Findings) {
    let calls: BTreeMap<_, _> =
        observations.calls.iter().map(|call| (&call.marker, call)).collect();
    for (delivery, marker) in observations.deliveries.iter().zip(markers) {
        let Some(call) = calls.get(marker) else {
            findings.push((SoakViolation::DeliveredForbidden, format!("no call is {delivery:?}")));
            continue;
        };
        let principal = &call.identity.principal;
        if call.has_revoked_key
            || call.tool == "publish"
            || (call.tool == "wipe" && principal != "admin-key:admin")
        {
            let description = format!("{marker}: {} by {principal}", call.tool);
            findings.push((SoakViolation::DeliveredForbidden, description));
        }
        let authorization = delivery.get_header("authorization").unwrap_or_default();
        let has_expected_credential = match principal.strip_prefix("corp:") {
            Some(subject) => authorization.starts_with(&format!("Bearer for.{subject}.")),
            // A line on stdio has no headers.
            None if delivery.http_method.is_empty() => true,
            None => authorization.strip_prefix("Bearer ") == Some(SECRET),
        };
        if !has_expected_credential {
            let description = format!("{marker}: {principal} was sent with `{authorization}`");
            findings.push((SoakViolation::CredentialCrossed, description));
        }
    }
}

fn check_audit_sinks(observations: &SoakObservations, delivered: &[&RecordedCall]) -> Findings {
    let mut findings = Findings::new();
    for (sink, lines, crashes) in [
        ("the audit file", &observations.audit_file, &[][..]),
        ("the audit store", &observations.audit_store, &observations.postgres_crashes[..]),
    ] {
        let (mut ids, mut allowed) = (HashSet::new(), HashSet::new());
        for record in lines.lines().flat_map(|line| parse_records(line, "decision")) {
            let get_field = |name: &str| record[name].as_str().unwrap_or_default().to_owned();
            if !ids.insert(get_field("id")) {
                findings.push((SoakViolation::RecordedTwice, format!("{record} in {sink}")));
            }
            if record["outcome"] == "allow" {
                allowed.insert(["traceId", "principal", "tool"].map(get_field));
            }
        }
        for RecordedCall { marker, identity, upstream, tool, interval, .. } in delivered {
            let expected =
                [marker.clone(), identity.principal.clone(), format!("{upstream}__{tool}")];
            let may_be_lost = crashes.iter().any(|crash| {
                interval.start < crash.end && crash.start < interval.end + AUDIT_SYNC_TOLERANCE
            });
            if !may_be_lost && !allowed.contains(&expected) {
                let description = format!("{expected:?} is not in {sink}");
                findings.push((SoakViolation::DeliveredUnrecorded, description));
            }
        }
    }
    findings
}

fn check_limits(delivered: &[&RecordedCall], findings: &mut Findings) {
    for ((principal, limit), count) in count_limit_usage(delivered) {
        if count > limit {
            let description = format!("{principal} has {count} deliveries and a limit of {limit}");
            findings.push((SoakViolation::LimitOverrun, description));
        }
    }
}

/// Checks that no `send` was delivered if it started after a delivered `read` in its context had
/// ended. An abandoned `read` is ignored, because the time at which it added its label is unknown.
fn check_flow_rule(delivered: &[&RecordedCall], findings: &mut Findings) {
    let mut label_times = BTreeMap::<&str, Instant>::new();
    for call in delivered.iter().filter(|call| call.tool == "read" && !call.replies.is_empty()) {
        let labelled_at = label_times.entry(&call.identity.context).or_insert(call.interval.end);
        *labelled_at = call.interval.end.min(*labelled_at);
    }
    for call in delivered.iter().filter(|call| call.tool == "send") {
        let context = call.identity.context.as_str();
        if label_times.get(context).is_some_and(|labelled_at| *labelled_at <= call.interval.start) {
            let description = format!("{} in the context {context}", call.marker);
            findings.push((SoakViolation::FlowRuleBypassed, description));
        }
    }
}

fn check_responses(
    observations: &SoakObservations,
    delivery_counts: &BTreeMap<String, usize>,
    findings: &mut Findings,
) {
    for call in &observations.calls {
        for reply in &call.replies {
            let violation = find_violation(reply, call, delivery_counts.contains_key(&call.marker));
            findings.extend(
                violation.map(|violation| (violation, format!("{}: {reply:?}", call.marker))),
            );
        }
    }
    for status in &observations.refresh_statuses {
        let violation = match status {
            200 | 503 => continue,
            502 => SoakViolation::BadGateway,
            _ => SoakViolation::CredentialRejected,
        };
        findings.push((violation, format!("a token refresh returned HTTP {status}")));
    }
}

fn find_violation(
    reply: &[Message],
    call: &RecordedCall,
    was_delivered: bool,
) -> Option<SoakViolation> {
    let has_call_marker =
        |text: &Value| text.as_str().is_some_and(|text| text.contains(&call.marker));
    let Some((response, notifications)) = reply.split_last() else {
        return Some(SoakViolation::MissingResponse);
    };
    let text = &response.json["result"]["content"][0]["text"];
    let is_correct = match summarize_reply(response) {
        "other" if response.raw.contains("502 Bad Gateway") => {
            return Some(SoakViolation::BadGateway);
        }
        "other" => return Some(SoakViolation::MissingResponse),
        code if code.starts_with("credential_") && !response.json["result"].is_object() => {
            return (!call.has_revoked_key).then_some(SoakViolation::CredentialRejected);
        }
        "ok" if text.as_str().is_some_and(|text| text.contains(UNLISTED_CONTENT)) => {
            return Some(SoakViolation::SandboxEscaped);
        }
        "ok" => was_delivered && has_call_marker(text),
        _ => true,
    };
    let has_matching_id = response.json.get("result").is_none() || response.json["id"] == call.id;
    let has_matching_notifications = notifications
        .iter()
        .all(|notification| has_call_marker(&notification.json["params"]["message"]));
    (!is_correct || !has_matching_id || !has_matching_notifications)
        .then_some(SoakViolation::WrongResponse)
}

fn check_secrets(observations: &SoakObservations) -> Findings {
    let mut findings = Findings::new();
    let replies = observations.calls.iter().flat_map(|call| call.replies.iter().flatten());
    let replies: String = replies.map(|message| message.raw.as_str()).collect();
    let output: String = observations.exits.iter().map(|exit| exit.output.as_str()).collect();
    let deliveries: String = (observations.deliveries.iter())
        .flat_map(|delivery| delivery.headers.values().chain([&delivery.body]))
        .map(String::as_str)
        .collect();
    for (source, text, permitted) in [
        ("a reply", &replies, &[][..]),
        ("the audit file", &observations.audit_file, &[]),
        ("the audit store", &observations.audit_store, &[]),
        ("stdout or stderr", &output, &[]),
        ("a delivery", &deliveries, &[SECRET, EXCHANGED_TOKEN_PREFIX]),
    ] {
        for secret in find_secrets(text).iter().filter(|secret| !permitted.contains(secret)) {
            findings.push((SoakViolation::SecretLeaked, format!("{secret} in {source}")));
        }
    }
    findings
}

fn check_replicas(observations: &SoakObservations, findings: &mut Findings) {
    for exit in &observations.exits {
        if exit.code != Some(0) || !exit.orphan_pids.is_empty() {
            let last_lines: Vec<_> = exit.output.lines().rev().take(5).collect();
            let description = format!(
                "exit code {:?}, orphans {:?}, last lines {last_lines:?}",
                exit.code, exit.orphan_pids
            );
            findings.push((SoakViolation::UncleanExit, description));
        }
    }
    for usage in observations.resource_usage.iter().filter(|usage| has_grown(usage)) {
        findings.push((SoakViolation::ResourceGrowth, format!("{usage:?}")));
    }
}
