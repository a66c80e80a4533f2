//! The stages of the pipeline that run under a [`Permit`].

use std::sync::Arc;

use mcpizer_audit::{ActiveSpan, CallStatus};
use mcpizer_mcp_client::{
    CallRequest, Continuation, MemoryReservation, ResponseError, RoundOutcome, UpstreamClient,
    UpstreamError,
};
use mcpizer_protocol::message::RpcOutcome;
use mcpizer_protocol::{ClientCapabilities, InputRequest, Method, RpcError};
use mcpizer_store::{ConflictBackoff, RecordWrite, Storage};
use parking_lot::Mutex;

use super::builtin_client::BuiltinClient;
use super::result_filter::{filter_round, get_hint};
use super::spans::{ClientSpan, set_outcome, set_rpc_error};
use crate::account_connection::{ConnectResponse, build_account_page_url};
use crate::call::Call;
use crate::claim::{ClaimError, ClaimManager, DeliveryOutcome};
use crate::confirmation::{attribute_elicitations, attribute_error_elicitations};
use crate::content_filter::{ContentFilter, redact_for_audit};
use crate::error::CallError;
use crate::notification_relay::NotificationRelay;
use crate::paused_calls::PausedCall;
use crate::permit::Permit;
use crate::public_url::PublicUrl;
use crate::receipts::ReceiptError;
use crate::webhook_events::report_upstream_error;

const MAX_ROUNDS: u32 = 64;
/// A result, its JSON, its sealed record and the store's write are in memory until the commit.
const STORED_RESULT_COPY_COUNT: usize = 4;

/// The response to one round of a call.
pub enum CallResponse {
    Finished {
        outcome: RpcOutcome,
        /// The front end must hold this until it has written the response.
        reservation: MemoryReservation,
        /// The capabilities that the upstream required and the caller's client does not support.
        missing_capabilities: ClientCapabilities,
    },
    /// The upstream needs responses to `requests`. The next round continues `paused_call`.
    InputRequired {
        requests: Vec<(String, InputRequest)>,
        paused_call: Box<PausedCall>,
    },
    Failed(CallError),
    /// The round cannot continue the call that it names.
    InvalidContinuation(RpcError),
}

impl CallResponse {
    /// Gives the call's server span the outcome of this response.
    pub(super) fn finish_span(&self, span: &mut ActiveSpan) {
        match self {
            Self::Finished { outcome, .. } => set_outcome(span, outcome),
            Self::InputRequired { .. } => span.set_error_type(None),
            Self::Failed(error) => span.set_error_type(Some(error.code().as_str())),
            Self::InvalidContinuation(error) => set_rpc_error(span, error),
        }
    }
}

pub(crate) struct CallExecutor {
    claims: Arc<ClaimManager>,
    storage: Storage,
    public_url: Option<PublicUrl>,
}

/// The result of one round, before its receipt is stored.
pub(super) struct ExecutionResult {
    source: ResultSource,
    result: Result<RoundOutcome, ExecutionError>,
    /// A content filter's refusal, which `result` then holds in the form that a receipt stores.
    filter_error: Option<Box<CallError>>,
}

impl ExecutionResult {
    /// Applies `filter` to the result of a request for `method`.
    ///
    /// A rejected result is replaced, which also cancels a call that waits for input.
    pub(super) async fn filter_result(&mut self, filter: &mut ContentFilter, method: Method) {
        let Ok(round) = &mut self.result else { return };
        let Err(rejection) = filter_round(filter, round).await else { return };
        let hint = get_hint(round);
        let outcome = filter.build_error(rejection, hint).into_outcome(method);
        *round = RoundOutcome::from_outcome(outcome, MemoryReservation::default());
        self.filter_error = Some(Box::new(filter.build_error(rejection, hint)));
    }
}

enum ResultSource {
    Replay,
    /// The call has no effect until `writes` are committed.
    Builtin {
        writes: Vec<RecordWrite>,
    },
    Upstream,
}

enum ExecutionError {
    Builtin(ClaimError),
    Upstream(UpstreamError),
}

#[derive(PartialEq, Eq)]
pub(super) enum ReceiptCommit {
    Done,
    /// A built-in tool's writes were not committed, so it must run again. No other source
    /// conflicts.
    BuiltinConflict,
}

impl CallExecutor {
    pub(crate) fn new(
        claims: Arc<ClaimManager>,
        storage: Storage,
        public_url: Option<PublicUrl>,
    ) -> Self {
        Self { claims, storage, public_url }
    }

    /// Gets the round's result from its receipt, from a built-in tool, or from the upstream.
    ///
    /// The upstream's client resolves the account's credential, and redacts it from the result.
    pub(super) async fn execute_call(
        &self,
        permit: &mut Permit<'_>,
        call: &Call,
        continuation: Option<Continuation>,
        relay: &mut NotificationRelay<'_>,
        server_span: Option<&ActiveSpan>,
    ) -> ExecutionResult {
        if let Some((outcome, reservation)) =
            permit.claim_mut().and_then(|claim| claim.replay.take())
        {
            let result = Ok(RoundOutcome::from_outcome(outcome, reservation));
            return ExecutionResult { source: ResultSource::Replay, result, filter_error: None };
        }
        let (permit, target, snapshot) = (&*permit, permit.target(), permit.caller().snapshot());
        let span = (server_span.filter(|_| target.get_builtin().is_none()))
            .map(|server_span| ClientSpan::start(server_span, permit, call));
        let request = CallRequest {
            method: call.method,
            build_params: &|| call.build_upstream_params(target, permit.is_reviewed()),
            meta: span.as_ref().map_or(&call.meta, |span| &span.upstream_meta),
            context: &call.context,
            input_responses: &call.input_responses,
            mirrored_arguments: target.tool.map(|tool| &tool.mirrored_arguments),
            http_operation: target.tool.and_then(|tool| tool.http_operation.as_deref()),
            requires_task: target.tool.is_some_and(|tool| tool.requires_task),
            has_idempotency_key: call.idempotency_key.is_some()
                || target.mapping.requires_idempotency_key,
            is_connecting_account: call.connect_response == ConnectResponse::Accepted,
            pinned_catalog: snapshot.pinned_catalog.as_ref(),
        };
        if let Some(builtin) = target.get_builtin() {
            let client = BuiltinClient {
                builtin,
                storage: &self.storage,
                public_url: self.public_url.as_ref(),
                caller: permit.caller(),
                mapping: target.mapping,
                planned_writes: Mutex::default(),
            };
            let result = Box::pin(client.call(permit, &request, continuation, relay)).await;
            let source = ResultSource::Builtin { writes: client.planned_writes.into_inner() };
            return ExecutionResult {
                source,
                result: result.map_err(ExecutionError::Builtin),
                filter_error: None,
            };
        }
        let result = snapshot.upstreams.call(permit, &request, continuation, relay).await;
        if let Some(span) = span {
            span.finish(permit, &result);
        }
        ExecutionResult {
            source: ResultSource::Upstream,
            result: result.map_err(ExecutionError::Upstream),
            filter_error: None,
        }
    }

    /// Stores the result with the call's receipt, if it has one. A built-in tool's writes go into
    /// the same commit, whose failure replaces the result.
    pub(super) async fn store_receipt(
        &self,
        permit: &mut Permit<'_>,
        execution: &mut ExecutionResult,
        backoff: &mut Option<ConflictBackoff>,
    ) -> ReceiptCommit {
        if let ResultSource::Builtin { writes } = &mut execution.source
            && let Ok(RoundOutcome::Finished { outcome, .. }) = &execution.result
        {
            let commit = self.commit_builtin(permit, std::mem::take(writes), outcome, backoff);
            match Box::pin(commit).await {
                Ok(ReceiptCommit::Done) => {}
                Ok(conflict) => return conflict,
                Err(error) => execution.result = Err(ExecutionError::Builtin(error)),
            }
        }
        let Some(guard) = permit.get_claim_guard_mut() else { return ReceiptCommit::Done };
        let delivery_outcome = match (&execution.source, &execution.result) {
            (ResultSource::Builtin { .. }, Ok(_)) => Some(DeliveryOutcome::AlreadyStored),
            (_, Ok(round)) => guard.classify_round(Ok(round)),
            (_, Err(ExecutionError::Upstream(error))) => guard.classify_round(Err(error)),
            (_, Err(ExecutionError::Builtin(ClaimError::Store(_)))) => Some(guard.classify_abort()),
            (_, Err(ExecutionError::Builtin(_))) => Some(DeliveryOutcome::NotSent),
        };
        if let Some(DeliveryOutcome::Completed(Some(json))) = &delivery_outcome
            && let Ok(RoundOutcome::Finished { reservation, .. }) = &mut execution.result
            && !reservation.is_empty()
        {
            reservation.resize(STORED_RESULT_COPY_COUNT * json.len());
        }
        if let Some(delivery_outcome) = delivery_outcome {
            Box::pin(guard.store_outcome(delivery_outcome)).await;
        }
        ReceiptCommit::Done
    }

    /// Records the result of round number `round_count`, and returns the response.
    pub(super) fn build_response(
        &self,
        permit: Permit<'_>,
        execution: ExecutionResult,
        round_count: u32,
    ) -> CallResponse {
        if let (Some(error), Ok(_)) = (execution.filter_error, &execution.result) {
            return CallResponse::Failed(permit.fail_round(*error, None));
        }
        match execution.result {
            Ok(RoundOutcome::Finished { mut outcome, reservation, missing_capabilities }) => {
                if let Err(error) = &mut outcome
                    && permit.caller().compiled_policy().has_confirmations()
                {
                    attribute_error_elicitations(error, permit.target().upstream);
                }
                permit.finish_round(match (execution.source, &outcome) {
                    (ResultSource::Replay, _) => CallStatus::Replayed,
                    (_, Ok(result)) if result.is_true("isError") => CallStatus::ToolError,
                    (_, Ok(_)) => CallStatus::Ok,
                    (_, Err(_)) => CallStatus::RpcError,
                });
                CallResponse::Finished { outcome, reservation, missing_capabilities }
            }
            Ok(RoundOutcome::InputRequired(..)) if round_count >= MAX_ROUNDS => {
                let error = ResponseError::TooManyRounds { limit: MAX_ROUNDS }.into();
                CallResponse::Failed(self.record_upstream_error(permit, &error))
            }
            Ok(RoundOutcome::InputRequired(mut requests, continuation)) => {
                if permit.caller().compiled_policy().has_confirmations() {
                    attribute_elicitations(&mut requests, permit.target().upstream);
                }
                let paused_call = PausedCall::new(permit, continuation, round_count);
                CallResponse::InputRequired { requests, paused_call }
            }
            Err(ExecutionError::Upstream(error)) => {
                CallResponse::Failed(self.record_upstream_error(permit, &error))
            }
            Err(ExecutionError::Builtin(error)) => {
                let error = error.into_call_error(permit.decision_id());
                let audit_cause = error.get_audit_cause().map(String::from);
                CallResponse::Failed(permit.fail_round(error, audit_cause))
            }
        }
    }

    /// Records `error` as the result of the round, and returns the error for the caller.
    pub(super) fn record_upstream_error(
        &self,
        mut permit: Permit<'_>,
        error: &UpstreamError,
    ) -> CallError {
        let (id, upstream, account) =
            (permit.decision_id(), permit.target().upstream, permit.get_account());
        let was_sent = permit.was_sent();
        let has_receipt =
            permit.get_claim_guard_mut().is_some_and(|guard| guard.get_receipt().is_some());
        let call_error = match error {
            // This is the error that every retry with the same key gets.
            _ if was_sent && has_receipt && !matches!(error, UpstreamError::ResultTooLarge) => {
                ClaimError::from(ReceiptError::OutcomeUnknown).into_call_error(id)
            }
            UpstreamError::Unauthorized(status) if account.personal.is_some() => {
                let page_url =
                    build_account_page_url(self.public_url.as_ref(), permit.caller(), &account.id);
                CallError::from_rejected_account(id, upstream, account, *status, page_url, was_sent)
            }
            UpstreamError::NotConnected | UpstreamError::InsufficientScope(_)
                if account.personal.is_some() =>
            {
                let page_url =
                    build_account_page_url(self.public_url.as_ref(), permit.caller(), &account.id);
                CallError::from_unconnected_account(id, upstream, &account.id, page_url, was_sent)
            }
            _ => CallError::from_upstream_error(id, upstream, error, was_sent),
        };
        report_upstream_error(permit.caller().snapshot(), upstream, call_error.code(), Some(id));
        let audit_cause = permit.caller().snapshot().upstreams.describe_error(&permit, error);
        let (compiled_policy, mapping) =
            (permit.caller().compiled_policy(), permit.target().mapping);
        let audit_cause = redact_for_audit(compiled_policy, mapping, &audit_cause).into_owned();
        permit.fail_round(call_error, Some(audit_cause))
    }

    async fn commit_builtin(
        &self,
        permit: &mut Permit<'_>,
        writes: Vec<RecordWrite>,
        outcome: &RpcOutcome,
        backoff: &mut Option<ConflictBackoff>,
    ) -> Result<ReceiptCommit, ClaimError> {
        let principal_id = permit.caller().principal.id();
        let receipt = permit.get_claim_guard_mut().and_then(|guard| guard.get_receipt());
        if self.claims.commit_builtin_writes(principal_id, receipt, writes, outcome).await? {
            return Ok(ReceiptCommit::Done);
        }
        backoff.get_or_insert_default().wait_after_conflict().await?;
        Ok(ReceiptCommit::BuiltinConflict)
    }
}
