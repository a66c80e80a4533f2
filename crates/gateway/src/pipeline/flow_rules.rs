//! Applies flow rules by the labels of the caller's context, and records the labels that a call adds.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use mcpizer_policy_engine::document::Quoted;
use mcpizer_policy_engine::{CandidateDecision, FlowRule, Mapping};

use crate::caller::Caller;
use crate::decision_context::{DecisionContext, FlowFacts};
use crate::error::{CallError, ErrorCode};
use crate::labels::{LabelError, LabelSnapshot, LabelStore};
use crate::permit::AdmittedCall;
use crate::public_url::PublicUrl;
use crate::rate_limit::RateLimitReservation;

/// The labels of a longer round are recorded again before its response, because a user may have
/// cleared them meanwhile. A user cannot order a clearing and a result within a shorter time.
const RESTORE_THRESHOLD: SignedDuration = SignedDuration::from_millis(20);

pub(crate) struct FlowEnforcer {
    labels: LabelStore,
    public_url: Option<PublicUrl>,
}

/// Releases the rate-limit units of a call that fails or is cancelled before it has a permit.
struct ReservationGuard<'a>(Option<RateLimitReservation<'a>>);

impl Drop for ReservationGuard<'_> {
    fn drop(&mut self) {
        if let Some(reservation) = self.0.take() {
            reservation.release();
        }
    }
}

impl FlowEnforcer {
    pub(crate) fn new(labels: LabelStore, public_url: Option<PublicUrl>) -> Self {
        Self { labels, public_url }
    }

    pub(crate) fn label_store(&self) -> &LabelStore {
        &self.labels
    }

    /// Reads the labels and applies them to `candidate`, if its outcome depends on them.
    pub(super) async fn apply_rules(
        &self,
        context: &DecisionContext<'_>,
        candidate: &mut CandidateDecision<'_>,
    ) -> Result<(), CallError> {
        let Some(unknown_reason) = candidate.get_labels_reason() else { return Ok(()) };
        let snapshot = match self.labels.read_labels(context.caller).await {
            Ok(snapshot) => snapshot,
            Err(error @ LabelError::CredentialEnded) => return Err(convert_error(context, &error)),
            Err(_) => return Err(CallError::from_denial(context.id, &unknown_reason, None)),
        };
        *candidate = match candidate.clone().apply_labels(&snapshot.names) {
            Ok(applied) => applied,
            Err(reason) => {
                let advice = (reason.flow_rule)
                    .map_or_default(|rule| self.describe_denial(context.caller, rule, &snapshot));
                context.set_flow_facts(FlowFacts::new(snapshot, reason.flow_rule));
                return Err(CallError::from_denial(context.id, &reason, None).with_advice(advice));
            }
        };
        context.set_flow_facts(FlowFacts::new(snapshot, candidate.iter_flow_rules()));

        // The approval or confirmation of a call's first round covers only the rules that applied then.
        let Some(rounds) = context.previous_rounds.as_ref().filter(|rounds| rounds.was_sent) else {
            return Ok(());
        };
        let earlier_ids =
            rounds.flow_facts.as_ref().map_or_default(|facts| facts.rule_ids.as_slice());
        let is_covered = |rule: &FlowRule| earlier_ids.iter().any(|id| **id == *rule.id);
        match candidate.get_confirmation_reason().or_else(|| candidate.get_approval_reason()) {
            Some(reason) if !candidate.iter_flow_rules().all(is_covered) => {
                Err(CallError::from_denial(context.id, &reason, None))
            }
            _ => Ok(()),
        }
    }

    /// Stores the labels of `call`. On failure, it releases the call's claim and its rate-limit units.
    pub(super) async fn record_labels(
        &self,
        context: &DecisionContext<'_>,
        call: &mut AdmittedCall<'_>,
    ) -> Result<(), CallError> {
        let (caller, mapping) = (context.caller, call.target.mapping);
        let has_labels =
            |facts: Arc<FlowFacts>| LabelStore::is_recorded(&facts.labels, caller, mapping);
        if context.get_flow_facts().is_some_and(has_labels) && !has_reached_threshold(context) {
            return Ok(());
        }
        let mut guard = ReservationGuard(call.rate_limit_reservation.take());
        if let Err(error) = self.labels.add_labels(caller, mapping, context.id).await {
            if let Some(claim) = &mut call.claim {
                claim.abort_claim().await;
            }
            return Err(convert_error(context, &error));
        }
        call.rate_limit_reservation = guard.0.take();
        Ok(())
    }

    /// Stores the labels of `mapping` again, in case they were cleared or have expired during the
    /// round. A failure does not withhold the result, since the call has run.
    pub(super) async fn restore_labels(&self, context: &DecisionContext<'_>, mapping: &Mapping) {
        if !mapping.labels.is_empty() && has_reached_threshold(context) {
            drop(Box::pin(self.labels.add_labels(context.caller, mapping, context.id)).await);
        }
    }

    /// Returns the sentences that say why `rule` applies, and what would let the call pass.
    fn describe_denial(
        &self,
        caller: &Caller,
        rule: &FlowRule,
        snapshot: &LabelSnapshot,
    ) -> Vec<String> {
        let mut sentences = vec![describe_rule(rule, snapshot)];
        if !rule.unless.is_empty() {
            let conditions = rule.unless.join("` or `");
            sentences.push(format!("It does not apply if the arguments satisfy `{conditions}`."));
        }
        let (policy, principal) = (caller.compiled_policy(), &caller.principal);
        let can_sign_in = (policy.find_issuer(principal.get_issuer()))
            .is_some_and(|issuer| issuer.get_login().is_some());
        let method = match self.public_url.as_ref().filter(|_| can_sign_in) {
            Some(public_url) => format!("at {}", public_url.join("/connections#labels")),
            None => {
                format!("with `mcpizer labels clear PRINCIPAL`, for {}", Quoted(principal.id()))
            }
        };
        sentences.push(format!(
            "Tell the user, who can start a new conversation and then clear the labels {method}. Otherwise they expire {} after the last call.",
            format_ttl(policy.get_label_ttl())
        ));
        sentences
    }
}

/// Returns a sentence that names `rule`, and the call that added each of its labels to `snapshot`.
pub(super) fn describe_rule(rule: &FlowRule, snapshot: &LabelSnapshot) -> String {
    let describe_label = |name: &String| {
        let source = snapshot.find_source(name)?;
        let (kind, target) = (&source.target_kind, Quoted(&source.target_name));
        let origin = if source.is_inherited { " before this connection was made" } else { "" };
        Some(format!("{}, added by the {kind} {target}{origin}", Quoted(name)))
    };
    let labels: Vec<_> = rule.after.iter().filter_map(describe_label).collect();
    format!(
        "The rule {} applies because of the label{} {}.",
        Quoted(&rule.id),
        if labels.len() == 1 { "" } else { "s" },
        labels.join("; ")
    )
}

fn has_reached_threshold(context: &DecisionContext<'_>) -> bool {
    Timestamp::now().duration_since(context.decided_at) >= RESTORE_THRESHOLD
}

fn format_ttl(ttl: Duration) -> String {
    format!("{:#}", SignedDuration::try_from(ttl).unwrap_or(SignedDuration::MAX))
}

fn convert_error(context: &DecisionContext<'_>, error: &LabelError) -> CallError {
    let (code, summary) = match error {
        LabelError::CredentialEnded => {
            (ErrorCode::CredentialInvalid, "The caller's credential is no longer accepted")
        }
        _ => (ErrorCode::StoreUnavailable, "The gateway cannot store this call's labels"),
    };
    CallError::from_failure(context.id, code, summary, context.was_sent_earlier())
        .with_audit_cause(error.to_string())
}
