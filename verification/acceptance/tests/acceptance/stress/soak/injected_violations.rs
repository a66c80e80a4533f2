//! The checker accepts a short real run, and reports each violation injected into its observations.

use std::time::Duration;

use mcpizer_acceptance::ReceivedMessage;

use super::checker::SoakViolation::{self, *};
use super::checker::{AUDIT_SYNC_TOLERANCE, iter_findings};
use super::dependencies::CounterBackend;
use super::observations::{RecordedCall, SoakObservations, WebhookEvent, get_marker};
use super::policy::{LARGE_LIMIT, SMALL_LIMIT, UNLISTED_CONTENT, UNLISTED_FILE};
use crate::harness::*;

const ANA_PRINCIPAL: &str = "ana-key:ana";

type InjectedViolation = fn(&mut SoakObservations);

const INJECTIONS: &[(SoakViolation, InjectedViolation)] = &[
    (DeliveredUnrecorded, |observations| {
        let marker = find_served_call(observations).marker.clone();
        observations.audit_file = observations.audit_file.replace(&marker, "another");
    }),
    (DeliveredUnrecorded, |observations| {
        observations.audit_file = observations.audit_file.replace(r#":"allow""#, r#":"deny""#);
    }),
    (DeliveredUnrecorded, |observations| {
        observations.audit_file = observations.audit_file.replace(ANA_PRINCIPAL, "bo-key:bo");
    }),
    (DeliveredUnrecorded, |observations| {
        let RecordedCall { marker, interval, .. } = find_served_call(observations).clone();
        observations.audit_store = observations.audit_store.replace(&marker, "another");
        let later = interval.end + AUDIT_SYNC_TOLERANCE;
        observations.postgres_crashes = vec![interval.start..interval.start, later..later];
    }),
    (RecordedTwice, |observations| observations.audit_store = observations.audit_store.repeat(2)),
    (DeliveredForbidden, |observations| find_served_call(observations).tool = "wipe"),
    (DeliveredForbidden, |observations| find_served_call(observations).has_revoked_key = true),
    (DeliveredForbidden, |observations| deliver_refused_call(observations, "approval_required")),
    (DeliveredForbidden, |observations| observations.deliveries.push(ReceivedMessage::default())),
    (DeliveredTwice, |observations| {
        observations.deliveries.push(observations.deliveries[0].clone());
    }),
    (LimitOverrun, |observations| exceed_limit(observations, SMALL_LIMIT)),
    (LimitOverrun, |observations| exceed_limit(observations, LARGE_LIMIT)),
    (FlowRuleBypassed, |observations| deliver_refused_call(observations, "flow_denied")),
    (CredentialCrossed, |observations| copy_credential(observations, "user-a", "user-b")),
    (CredentialCrossed, |observations| {
        let delivery = find_delivery(observations, SECRET);
        delivery.headers.insert("authorization".into(), "Bearer for.user-a0.0".into());
    }),
    (WebhookLost, |observations| drop(observations.webhook_events.pop_first())),
    (WebhookLost, |observations| {
        let refusal = json!({"mcpizer/refusal": {"code": "limit_exhausted"}});
        find_response(observations).json["result"]["_meta"] = refusal;
        observations.restarts_started_at += Duration::from_hours(1);
        (observations.webhook_events)
            .retain(|event| matches!(event, WebhookEvent::ApprovalRequested { .. }));
    }),
    (BadGateway, |observations| {
        let raw = "<html><head><title>502 Bad Gateway</title></head></html>".to_owned();
        *find_response(observations) = Message { raw, json: Value::Null };
    }),
    (BadGateway, |observations| observations.refresh_statuses.push(502)),
    (WrongResponse, |observations| {
        find_response(observations).json["result"]["content"][0]["text"] = json!("another's");
    }),
    (WrongResponse, |observations| find_response(observations).json["id"] = json!(-1)),
    (WrongResponse, |observations| {
        let mut notification = find_response(observations).clone();
        notification.json =
            json!({"method": "notifications/progress", "params": {"message": "another's"}});
        find_served_call(observations).replies[0].insert(0, notification);
    }),
    (WrongResponse, |observations| {
        let marker = find_served_call(observations).marker.clone();
        observations.deliveries.retain(|delivery| get_marker(delivery) != marker);
    }),
    (MissingResponse, |observations| find_response(observations).json = Value::Null),
    (MissingResponse, |observations| find_served_call(observations).replies[0].clear()),
    (CredentialRejected, |observations| {
        find_response(observations).json = json!({"error": "credential_invalid"});
    }),
    (CredentialRejected, |observations| observations.refresh_statuses.push(400)),
    (SandboxEscaped, |observations| {
        // The error message of `cat` names the file.
        let mut messages =
            observations.calls.iter_mut().flat_map(|call| call.replies.iter_mut().flatten());
        let probe = messages.find(|message| message.raw.contains(UNLISTED_FILE)).unwrap();
        probe.json = probe.raw.replace(UNLISTED_FILE, UNLISTED_CONTENT).parse().unwrap();
    }),
    (SecretLeaked, |observations| find_response(observations).raw.push_str(SECRET)),
    (SecretLeaked, |observations| observations.audit_file.push_str(ANA.key)),
    (SecretLeaked, |observations| observations.audit_store.push_str("for.user-a0.0")),
    (SecretLeaked, |observations| observations.exits[0].output.push_str(redis::PASSWORD_IN_URL)),
    (SecretLeaked, |observations| {
        observations.deliveries[0].headers.insert("x-key".into(), "mcpz_ak_0".into());
    }),
    (UncleanExit, |observations| observations.exits[0].code = None),
    (UncleanExit, |observations| observations.exits[0].orphan_pids.push(1)),
    (ResourceGrowth, |observations| {
        observations.resource_usage[0][1].resident_kibibytes += 64 * 1024;
    }),
    (ResourceGrowth, |observations| observations.resource_usage[1][1].descriptor_count += 100),
    (ResourceGrowth, |observations| observations.resource_usage[1][1].child_count += 1),
];

#[test]
fn checker_reports_each_injected_violation_needs_postgres_needs_nginx() {
    let observations = super::run_soak(CounterBackend::Store, None, Duration::from_secs(1));
    assert_eq!(Vec::from_iter(iter_findings(&observations)), []);
    for (index, (violation, inject_violation)) in INJECTIONS.iter().enumerate() {
        let mut modified = observations.clone();
        inject_violation(&mut modified);
        assert!(
            iter_findings(&modified).any(|(found, _)| found == *violation),
            "injection {index} did not cause {violation:?}: {:?}",
            Vec::from_iter(iter_findings(&modified))
        );
    }
}

/// Returns a call of `echo` by [`ANA`] whose only reply is a result.
fn find_served_call(observations: &mut SoakObservations) -> &mut RecordedCall {
    let is_served = |call: &&mut RecordedCall| {
        (call.identity.principal.as_str(), call.tool, call.replies.len())
            == (ANA_PRINCIPAL, "echo", 1)
            && call.has_reply("ok")
    };
    observations.calls.iter_mut().find(is_served).unwrap()
}

fn find_response(observations: &mut SoakObservations) -> &mut Message {
    find_served_call(observations).replies[0].last_mut().unwrap()
}

/// Returns a delivery whose `Authorization` header contains `text`.
fn find_delivery<'a>(
    observations: &'a mut SoakObservations,
    text: &str,
) -> &'a mut ReceivedMessage {
    let mut deliveries = observations.deliveries.iter_mut();
    deliveries
        .find(|delivery| {
            delivery.get_header("authorization").is_some_and(|value| value.contains(text))
        })
        .unwrap()
}

/// Gives a delivery of the subject `to` the headers of one of the subject `from`.
fn copy_credential(observations: &mut SoakObservations, from: &str, to: &str) {
    let headers = find_delivery(observations, from).headers.clone();
    find_delivery(observations, to).headers = headers;
}

/// Adds a delivery of the last call with the static key of [`ANA`] that was refused with `code`.
fn deliver_refused_call(observations: &mut SoakObservations, code: &str) {
    let mut calls = observations.calls.iter().filter(|call| call.identity.context == ANA_PRINCIPAL);
    let marker = &calls.rfind(|call| call.has_reply(code)).unwrap().marker;
    let body = json!({"params": {"arguments": {"marker": marker}}}).to_string();
    observations.deliveries.push(ReceivedMessage { body, ..ReceivedMessage::default() });
}

/// Gives a principal with `limit` one delivered call more than that.
fn exceed_limit(observations: &mut SoakObservations, limit: usize) {
    let is_limited = |call: &&RecordedCall| {
        call.identity.call_limit == Some(limit) && call.tool == "echo" && call.has_reply("ok")
    };
    let call = observations.calls.iter().find(is_limited).unwrap().clone();
    observations.calls.retain(|other| other.identity.principal != call.identity.principal);
    observations.calls.extend(vec![RecordedCall { replies: Vec::new(), ..call }; limit + 1]);
}
