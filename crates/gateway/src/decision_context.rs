//! The input of one policy decision.

use std::sync::Arc;

use jiff::Timestamp;
use mcpizer_audit::{ActiveSpan, DecisionId};
use mcpizer_mcp_client::SentFlag;
use mcpizer_policy_engine::FlowRule;
use mcpizer_policy_engine::report::ShadowDecision;
use mcpizer_protocol::{ClientContext, Method};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::account_connection::ConnectResponse;
use crate::call::Call;
use crate::call_target::CallTarget;
use crate::caller::Caller;
use crate::catalog::ResolvedTarget;
use crate::confirmation::{ConfirmationChannel, ConfirmationResponse};
use crate::labels::LabelSnapshot;

/// One round of a call, or one attempt to subscribe.
pub(crate) struct DecisionContext<'a> {
    pub(crate) id: DecisionId,
    pub(crate) decided_at: Timestamp,
    pub(crate) caller: &'a Caller,
    pub(crate) client: &'a ClientContext,
    pub(crate) method: Method,
    pub(crate) target: &'a CallTarget,
    /// `None` if the caller's endpoint does not expose `target`.
    pub(crate) resolved_target: Option<ResolvedTarget<'a>>,
    pub(crate) arguments: Option<&'a str>,
    /// The idempotency key in the request's `_meta`, as JSON.
    pub(crate) idempotency_key: Option<&'a str>,
    pub(crate) previous_rounds: Option<PreviousRounds>,
    /// The shadow policy's decision, if it differs from the active policy's.
    pub(crate) shadow: Option<&'a ShadowDecision>,
    /// The server span, if the call is traced.
    pub(crate) span: Option<&'a ActiveSpan>,
    /// Whether the caller has just agreed to open the page that connects their personal account.
    pub(crate) is_connecting_account: bool,
    pub(crate) confirmation_response: Option<&'a ConfirmationResponse>,
    /// Set by the stage that applies flow rules.
    pub(crate) flow_facts: Mutex<Option<Arc<FlowFacts>>>,
}

/// The labels by which a guarded call was decided.
pub(crate) struct FlowFacts {
    pub(crate) labels: Arc<LabelSnapshot>,
    /// The ids of the rules that apply. A denial has only the rule that caused it.
    pub(crate) rule_ids: Vec<String>,
}

impl FlowFacts {
    pub(crate) fn new<'a>(
        labels: Arc<LabelSnapshot>,
        rules: impl IntoIterator<Item = &'a FlowRule>,
    ) -> Self {
        Self { labels, rule_ids: rules.into_iter().map(|rule| rule.id.to_string()).collect() }
    }
}

/// The state that a round inherits from the earlier rounds of its call.
#[derive(Clone)]
pub(crate) struct PreviousRounds {
    pub(crate) started_at: Instant,
    pub(crate) was_sent: bool,
    pub(crate) sent_flag: SentFlag,
    pub(crate) approved_by: Option<Arc<str>>,
    pub(crate) confirmed_via: Option<ConfirmationChannel>,
    pub(crate) flow_facts: Option<Arc<FlowFacts>>,
}

impl<'a> DecisionContext<'a> {
    /// Returns the context of a first request that has no arguments.
    pub(crate) fn new(
        caller: &'a Caller,
        client: &'a ClientContext,
        method: Method,
        target: &'a CallTarget,
    ) -> Self {
        let decided_at = Timestamp::now();
        Self {
            id: DecisionId::from_timestamp(decided_at),
            decided_at,
            caller,
            client,
            method,
            target,
            resolved_target: caller.resolve_target(target),
            arguments: None,
            idempotency_key: None,
            previous_rounds: None,
            shadow: None,
            span: None,
            is_connecting_account: false,
            confirmation_response: None,
            flow_facts: Mutex::default(),
        }
    }

    pub(crate) fn from_call(
        caller: &'a Caller,
        call: &'a Call,
        previous_rounds: Option<PreviousRounds>,
    ) -> Self {
        Self {
            arguments: call.get_arguments(),
            idempotency_key: call.idempotency_key.as_deref(),
            previous_rounds,
            is_connecting_account: call.connect_response == ConnectResponse::Accepted,
            confirmation_response: call.confirmation_response.as_deref(),
            ..Self::new(caller, &call.context, call.method, &call.target)
        }
    }

    /// Returns `None` unless the decision has read the labels of the caller's context.
    pub(crate) fn get_flow_facts(&self) -> Option<Arc<FlowFacts>> {
        self.resolved_target.filter(|target| target.mapping.is_guarded)?;
        self.flow_facts.lock().clone()
    }

    pub(crate) fn set_flow_facts(&self, facts: FlowFacts) {
        *self.flow_facts.lock() = Some(Arc::new(facts));
    }

    /// Returns whether an earlier round may have reached the upstream.
    pub(crate) fn was_sent_earlier(&self) -> bool {
        self.previous_rounds.as_ref().is_some_and(|rounds| rounds.was_sent)
    }
}
