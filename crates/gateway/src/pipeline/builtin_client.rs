//! The [`UpstreamClient`] of a built-in tool.

use mcpizer_mcp_client::{
    CallPermit, CallRequest, Continuation, NotificationSink, RoundOutcome, UpstreamClient,
};
use mcpizer_policy_engine::Mapping;

use mcpizer_store::{RecordWrite, Storage};
use parking_lot::Mutex;

use crate::builtin::{BuiltinCall, BuiltinOutput, BuiltinUpstream};
use crate::caller::Caller;
use crate::claim::ClaimError;
use crate::public_url::PublicUrl;

/// Runs one call of a built-in tool. The call has no effect until `planned_writes` are committed.
pub(super) struct BuiltinClient<'a> {
    pub(super) builtin: &'a dyn BuiltinUpstream,
    pub(super) storage: &'a Storage,
    pub(super) public_url: Option<&'a PublicUrl>,
    pub(super) caller: &'a Caller,
    pub(super) mapping: &'a Mapping,
    pub(super) planned_writes: Mutex<Vec<RecordWrite>>,
}

impl UpstreamClient for BuiltinClient<'_> {
    type Error = ClaimError;

    async fn call(
        &self,
        permit: &dyn CallPermit,
        request: &CallRequest<'_>,
        _: Option<Continuation>,
        _: &mut dyn NotificationSink,
    ) -> Result<RoundOutcome, ClaimError> {
        let Self { caller, mapping, .. } = *self;
        permit.get_sent_flag().mark_sent();
        let params = (request.build_params)();
        let call = BuiltinCall {
            storage: self.storage,
            public_url: self.public_url,
            principal: &caller.principal,
            oauth_grant: caller.oauth_grant.as_deref(),
            capability: &mapping.capability,
            tool: &mapping.name,
            arguments: params.get("arguments").unwrap_or("{}"),
        };
        let BuiltinOutput { result, writes } = self.builtin.plan_call(&call).await?;
        let mut reservation = permit.reserve_memory();
        reservation.try_grow(result.estimate_len()).map_err(|_| ClaimError::MemoryLimitReached)?;
        *self.planned_writes.lock() = writes;
        Ok(RoundOutcome::from_outcome(Ok(result), reservation))
    }
}
