//! Runs the rounds of a call. A modern client sends each round itself. For a legacy client the
//! gateway sends the input requests as JSON-RPC requests, and starts the next round with the responses.

use std::time::Duration;

use futures_util::future::join_all;
use mcpizer_gateway::{
    Call, CallError, CallResponse, Caller, ConfirmationPrompt, ConfirmationResponse,
    INPUT_RESPONSE_TIMEOUT, LimitedResource, NotificationRelay, PausedCall,
};
use mcpizer_mcp_client::{InputResponses, MemoryReservation};
use mcpizer_protocol::message::{self, RpcOutcome};
use mcpizer_protocol::{ClientContext, InputRequest, Method, Object, Request, RpcError, bridge};
use mcpizer_tool_search::CallWrapper;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::McpClient;
use super::methods::MethodResult;

/// The delay after a round without input requests, which means that the upstream is not ready.
const EMPTY_ROUND_DELAY: Duration = Duration::from_millis(250);

impl McpClient {
    pub(super) async fn execute_call(
        &self,
        method: Method,
        request: Request,
        context: ClientContext,
        wrapper: Option<CallWrapper>,
    ) -> Result<MethodResult, RpcError> {
        let (gateway, revision) = (&self.server.gateway, context.revision);
        let mut notifications = NotificationRelay::new(&*self.outbox, &request.meta, &context);
        let mut call = Call::new(method, request, context)?;
        call.wrapper = wrapper;
        let (mut previous_rounds, mut renewed_caller) =
            (gateway.paused_calls().take_call(&self.caller, &call)?, None);
        let mut approval_deadline = None;
        let (outcome, reservation, missing_capabilities) = loop {
            let caller = renewed_caller.as_ref().unwrap_or(&self.caller);
            let _input_reservation = reserve_input_responses(caller, &call.input_responses);
            match gateway.run_call(caller, &call, previous_rounds.take(), &mut notifications).await
            {
                CallResponse::Finished { outcome, reservation, missing_capabilities } => {
                    break (outcome, reservation, missing_capabilities);
                }
                CallResponse::Failed(call_error) => {
                    if let Some(prompt) = call_error.get_confirmation_prompt() {
                        if revision.is_modern() {
                            return Ok(MethodResult::from_input_required(
                                prompt.to_input_required(),
                            ));
                        }
                        let confirming = Box::pin(self.request_confirmation(caller, prompt));
                        if let Some((response, caller)) = confirming.await? {
                            call.confirmation_response = Some(Box::new(response));
                            renewed_caller = Some(caller);
                            continue;
                        }
                    }
                    if call_error.approval_link().is_some() && !self.server.approval_wait.is_zero()
                    {
                        let deadline = *approval_deadline
                            .get_or_insert_with(|| Instant::now() + self.server.approval_wait);
                        let waiting = self.wait_for_approval(
                            caller,
                            &call_error,
                            deadline,
                            &mut notifications,
                        );
                        if let Some(caller) = Box::pin(waiting).await {
                            renewed_caller = Some(caller);
                            continue;
                        }
                    }
                    let missing_scope = call_error.get_missing_scope().map(Into::into);
                    return Ok(match call.build_connect_elicitation(&call_error) {
                        Some(outcome) => MethodResult {
                            outcome,
                            reservation: MemoryReservation::default(),
                            missing_scope,
                        },
                        None => MethodResult {
                            missing_scope,
                            ..MethodResult::new(call_error.into_outcome(method), method, revision)
                        },
                    });
                }
                CallResponse::InvalidContinuation(error) => return Err(error),
                CallResponse::InputRequired { requests: input_requests, paused_call: paused }
                    if revision.is_modern() =>
                {
                    let result = bridge::build_input_required(
                        &input_requests,
                        &gateway.paused_calls().store_call(caller, &call, paused),
                    );
                    return Ok(MethodResult::from_input_required(result));
                }
                CallResponse::InputRequired { requests: input_requests, paused_call: paused } => {
                    let input = self.request_all_inputs(
                        &input_requests,
                        previous_rounds.insert(paused),
                        &mut notifications,
                    );
                    let (responses, caller) = Box::pin(input).await?;
                    (call.input_responses, renewed_caller) = (responses, Some(caller));
                }
            }
        };
        let outcome = match outcome {
            // The gateway declares completions for every upstream, and this one has none.
            Err(error)
                if method == Method::Complete
                    && error.get_code() == Some(RpcError::METHOD_NOT_FOUND) =>
            {
                Ok(Object::default().with("completion", r#"{"values":[]}"#))
            }
            outcome
                if revision.is_modern()
                    && !missing_capabilities.is_empty()
                    && is_error_outcome(&outcome) =>
            {
                Err(RpcError::missing_capability(missing_capabilities))
            }
            outcome => outcome,
        };
        Ok(MethodResult { reservation, ..MethodResult::new(outcome, method, revision) })
    }

    /// Returns the caller with which to repeat the call, or `None` if `error` is its response.
    async fn wait_for_approval(
        &self,
        caller: &Caller,
        error: &CallError,
        deadline: Instant,
        notifications: &mut NotificationRelay<'_>,
    ) -> Option<Caller> {
        let waiting = self.server.gateway.wait_for_approval(caller, error, notifications);
        self.server.shutdown_token.run_until_cancelled(timeout_at(deadline, waiting)).await?.ok()?
    }

    /// Asks a legacy client to confirm a call. Returns the response and the caller with which to repeat
    /// the call, or `None` if the caller is at `--max-open-calls` or the gateway is shutting down.
    async fn request_confirmation(
        &self,
        caller: &Caller,
        prompt: &ConfirmationPrompt,
    ) -> Result<Option<(ConfirmationResponse, Caller)>, RpcError> {
        let Ok(_permit) = caller.limiter.try_acquire(LimitedResource::Call) else {
            return Ok(None);
        };
        let input_request = prompt.to_input_request();
        let outcome = timeout(INPUT_RESPONSE_TIMEOUT, self.request_input(&input_request)).await;
        if self.server.shutdown_token.is_cancelled() {
            return Ok(None);
        }
        let response = prompt.parse_response(outcome.ok().flatten().as_ref());
        Ok(Some((response, self.renew_caller().await?)))
    }

    /// User input may take minutes, during which the key can be revoked or the policy reloaded.
    async fn renew_caller(&self) -> Result<Caller, RpcError> {
        self.server.gateway.renew_caller(&self.caller).await.ok_or_else(|| {
            RpcError::new(RpcError::REFUSED, "The caller's credential is no longer accepted")
        })
    }

    async fn request_all_inputs(
        &self,
        input_requests: &[(String, InputRequest)],
        paused: &mut PausedCall,
        notifications: &mut NotificationRelay<'_>,
    ) -> Result<(InputResponses, Caller), RpcError> {
        if input_requests.is_empty() {
            sleep(EMPTY_ROUND_DELAY).await;
        }
        let requests = input_requests.iter().map(|(key, input_request)| async {
            Some((key.clone(), self.request_input(input_request).await?))
        });
        let responses = tokio::select! {
            biased;
            responses = timeout(INPUT_RESPONSE_TIMEOUT, join_all(requests)) => responses.ok().and_then(|responses| responses.into_iter().collect()),
            () = paused.wait_until_upstream_finishes(notifications) => Some(Vec::new()),
        };
        let build_timeout_error = || {
            RpcError::new(
                RpcError::INTERNAL,
                "The client did not respond to the upstream's input request",
            )
        };
        let responses = InputResponses(responses.ok_or_else(build_timeout_error)?);
        Ok((responses, self.renew_caller().await?))
    }

    async fn request_input(&self, input_request: &InputRequest) -> Option<RpcOutcome> {
        let mut pending = self.session.as_ref()?.register_request(&*self.outbox);
        let params =
            bridge::build_legacy_params(input_request, pending.id.as_json().trim_matches('"'));
        self.outbox
            .send_message(message::encode_request(&pending.id, input_request.method, &params))
            .await
            .then_some(())?;
        self.server.shutdown_token.run_until_cancelled(pending.wait_for_response()).await?
    }
}

impl MethodResult {
    fn from_input_required(result: Object) -> Self {
        Self { outcome: Ok(result), reservation: MemoryReservation::default(), missing_scope: None }
    }
}

/// Covers the copies of `responses` for one round. They have arrived, and the call may have run, so
/// they are never refused.
fn reserve_input_responses(
    caller: &Caller,
    responses: &InputResponses,
) -> Option<MemoryReservation> {
    let sizes = responses.0.iter().map(|(_, response)| message::count_retained_bytes(response));
    let size = sizes.reduce(usize::saturating_add)?;
    let mut reservation = caller.limiter.reserve_memory();
    reservation.resize(size * caller.request_copy_count());
    Some(reservation)
}

fn is_error_outcome(outcome: &RpcOutcome) -> bool {
    !outcome.as_ref().is_ok_and(|result| !result.is_true("isError"))
}
