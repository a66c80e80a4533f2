//! Applies the filters of one capability and direction to the messages of one round of a call.
//!
//! The detectors and patterns of all filters see the same content. The hooks then run in the order
//! of their ids, and each replacement is inspected again.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use mcpizer_audit::{AuditEvent, AuditRecord, AuditSink, DecisionId, FilterEvent, FilterOutcome};
use mcpizer_policy_engine::document::{FilterAction, FilterDirection};
use mcpizer_policy_engine::{CompiledPolicy, Filter, FilterChain, Mapping};
use mcpizer_protocol::{Object, RpcError, TraceContext, json};
use mcpizer_webhooks::{HookVerdict, WebhookService};

use crate::call_target::CallTarget;
use crate::decision_context::DecisionContext;
use crate::error::{CallError, ErrorCode};

/// Replaces a text that could not be inspected.
const UNINSPECTED_TEXT: &str = "[redacted]";

/// The kind of a message, as a hook receives it.
#[derive(Clone, Copy)]
pub(crate) enum ContentKind {
    Request,
    Result,
    Error,
    InputRequest,
    Notification,
}

impl ContentKind {
    fn as_str(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Result => "result",
            Self::Error => "error",
            Self::InputRequest => "inputRequest",
            Self::Notification => "notification",
        }
    }
}

/// Dropping it writes one audit record for each filter and outcome.
pub(crate) struct ContentFilter {
    chain: Arc<FilterChain>,
    direction: FilterDirection,
    decision_id: DecisionId,
    principal: Arc<str>,
    trace: Option<Box<TraceContext>>,
    audit_sink: Arc<dyn AuditSink>,
    /// The hooks' client, and the fields that describe the call to them. `None` without a hook.
    hook_context: Option<(Arc<WebhookService>, Object)>,
    /// Whether a refusal may name its filter.
    is_explained: bool,
    /// The count and the first cause of each outcome, by the index of its filter.
    outcomes: BTreeMap<(usize, FilterOutcome), (usize, Option<String>)>,
    /// The index of the filter that last changed a message.
    last_change_index: usize,
}

/// The reason why a message must not be relayed.
#[derive(Clone, Copy)]
pub(crate) struct FilterRejection {
    filter_index: usize,
    /// Whether the filter gave no verdict.
    is_failure: bool,
}

impl ContentFilter {
    /// Returns `None` if the target of `context` has no filter in `direction`.
    #[inline]
    pub(crate) fn find_chain<'a>(
        context: &DecisionContext<'a>,
        direction: FilterDirection,
    ) -> Option<&'a Arc<FilterChain>> {
        let mapping = context.resolved_target?.mapping;
        context.caller.compiled_policy().find_filter_chain(mapping, direction)
    }

    pub(crate) fn new(
        context: &DecisionContext<'_>,
        chain: &Arc<FilterChain>,
        direction: FilterDirection,
        audit_sink: Arc<dyn AuditSink>,
        is_explained: bool,
    ) -> Box<Self> {
        let has_hook = chain.filters.iter().any(|filter| filter.hook.is_some());
        let service = has_hook.then(|| context.caller.snapshot().extensions.get()).flatten();
        Box::new(Self {
            chain: Arc::clone(chain),
            direction,
            decision_id: context.id,
            principal: Arc::clone(context.caller.principal.id()),
            trace: context.client.trace.clone(),
            audit_sink,
            hook_context: service.map(|service| (service, describe_call(context, direction))),
            is_explained,
            outcomes: BTreeMap::new(),
            last_change_index: 0,
        })
    }

    /// Applies all filters to `content`, and returns whether it has changed.
    pub(crate) async fn filter_content(
        &mut self,
        kind: ContentKind,
        content: &mut Object,
    ) -> Result<bool, FilterRejection> {
        let is_redacted = self.inspect_content(content)?;
        if !self.has_hooks() {
            return Ok(is_redacted);
        }
        Ok(Box::pin(self.run_hooks(kind, content)).await? || is_redacted)
    }

    /// Returns whether `error` has changed. It retains its code, on which receipts and clients act.
    pub(crate) async fn filter_error(
        &mut self,
        error: &mut RpcError,
    ) -> Result<bool, FilterRejection> {
        let code = error.get_code().unwrap_or(RpcError::INTERNAL);
        let is_changed = self.filter_content(ContentKind::Error, &mut error.0).await?;
        if is_changed {
            error.0.set("code", code.to_string());
            if error.0.get_string("message").is_none() {
                return Err(self.reject_last_change("the replacement's `message` is not a string"));
            }
        }
        Ok(is_changed)
    }

    pub(crate) fn has_hooks(&self) -> bool {
        self.chain.filters.iter().any(|filter| filter.hook.is_some())
    }

    /// Applies the detectors and patterns, and returns whether `content` has changed.
    ///
    /// After a rejection too, `content` contains no match, so that it can be audited.
    pub(crate) fn inspect_content(
        &mut self,
        content: &mut Object,
    ) -> Result<bool, FilterRejection> {
        let inspection = match self.chain.inspector.inspect_object(content) {
            Ok(None) => return Ok(false),
            Ok(Some(inspection)) => inspection,
            Err(error) => {
                *content = Object::default();
                return Err(self.record_rejection(error.get_rule_index(), Some(error.to_string())));
            }
        };
        *content = inspection.redacted;
        let (chain, mut rejection) = (Arc::clone(&self.chain), None);
        let counts = chain.filters.iter().zip(inspection.match_counts).enumerate();
        for (filter_index, (filter, count)) in counts.filter(|(_, (_, count))| *count > 0) {
            if filter.action == FilterAction::Deny {
                self.record_outcome(filter_index, FilterOutcome::Denied, count, None);
                rejection.get_or_insert(FilterRejection { filter_index, is_failure: false });
            } else {
                self.record_outcome(filter_index, FilterOutcome::Redacted, count, None);
                self.last_change_index = filter_index;
            }
        }
        rejection.map_or(Ok(true), Err)
    }

    /// Lets each hook decide on `content`, and returns whether one has replaced it.
    pub(crate) async fn run_hooks(
        &mut self,
        kind: ContentKind,
        content: &mut Object,
    ) -> Result<bool, FilterRejection> {
        let (chain, mut is_replaced) = (Arc::clone(&self.chain), false);
        for (index, filter) in chain.filters.iter().enumerate() {
            if filter.hook.is_none() {
                continue;
            }
            // Otherwise each notification of a call would wait for the timeout again.
            if self.outcomes.contains_key(&(index, FilterOutcome::Failed)) {
                return Err(self.record_failure(index, None));
            }
            // The hook would see one of the values, and the recipient could use the other.
            if json::has_duplicate_key(&content.to_json()) {
                let cause = "an object has a duplicate key".to_owned();
                return Err(self.record_rejection(index, Some(cause)));
            }
            match self.request_verdict(filter, kind, content).await {
                Ok(HookVerdict::Allow) => {}
                Ok(HookVerdict::Deny) => return Err(self.record_rejection(index, None)),
                Ok(HookVerdict::Replace(replacement)) => {
                    self.record_outcome(index, FilterOutcome::Replaced, 1, None);
                    (*content, is_replaced, self.last_change_index) = (replacement, true, index);
                    self.inspect_content(content)?;
                }
                Err(cause) => return Err(self.record_failure(index, Some(cause))),
            }
        }
        Ok(is_replaced)
    }

    /// Rejects a message that the last change has made unusable, for the reason `cause`.
    pub(crate) fn reject_last_change(&mut self, cause: &str) -> FilterRejection {
        self.record_rejection(self.last_change_index, Some(cause.to_owned()))
    }

    /// Returns the error for the caller. `hint` says whether the call ran.
    pub(crate) fn build_error(&self, rejection: FilterRejection, hint: &str) -> CallError {
        let filter = self.chain.filters.get(rejection.filter_index);
        let name = match filter.filter(|_| self.is_explained) {
            Some(filter) => {
                format!("The filter `{}` at {}", filter.id.as_str(), filter.location.label)
            }
            None => "A content filter".to_owned(),
        };
        let subject = match self.direction {
            FilterDirection::Arguments => "arguments",
            FilterDirection::Results => "result",
        };
        let (code, message) = if rejection.is_failure {
            let summary = format!("{name} could not check the {subject}");
            (
                ErrorCode::FilterUnavailable,
                format!("{summary}. This is not a policy denial; {hint}."),
            )
        } else {
            (ErrorCode::ContentBlocked, format!("{name} blocked the {subject}; {hint}."))
        };
        let error = CallError::new(self.decision_id, code, message);
        match filter.filter(|_| self.is_explained) {
            Some(filter) => error.with_location(&filter.location, &filter.id),
            None => error,
        }
    }

    async fn request_verdict(
        &self,
        filter: &Filter,
        kind: ContentKind,
        content: &Object,
    ) -> Result<HookVerdict, String> {
        let (service, fields) = self.hook_context.as_ref().ok_or("no HTTP client is configured")?;
        let data = (fields.clone().with_text("filter", &filter.id))
            .with_text("kind", kind.as_str())
            .with("content", content.to_json());
        service.request_verdict(filter, data).await.map_err(|error| error.to_string())
    }

    fn record_rejection(&mut self, filter_index: usize, cause: Option<String>) -> FilterRejection {
        self.record_outcome(filter_index, FilterOutcome::Denied, 1, cause);
        FilterRejection { filter_index, is_failure: false }
    }

    fn record_failure(&mut self, filter_index: usize, cause: Option<String>) -> FilterRejection {
        self.record_outcome(filter_index, FilterOutcome::Failed, 1, cause);
        FilterRejection { filter_index, is_failure: true }
    }

    fn record_outcome(
        &mut self,
        filter_index: usize,
        outcome: FilterOutcome,
        count: usize,
        cause: Option<String>,
    ) {
        self.outcomes.entry((filter_index, outcome)).or_insert((0, cause)).0 += count;
    }
}

impl FilterRejection {
    pub(crate) fn is_failure(self) -> bool {
        self.is_failure
    }
}

impl Drop for ContentFilter {
    fn drop(&mut self) {
        for ((filter_index, outcome), (count, cause)) in &self.outcomes {
            let Some(filter) = self.chain.filters.get(*filter_index) else { continue };
            let event = FilterEvent {
                decision_id: self.decision_id,
                principal: &self.principal,
                filter: &filter.id,
                direction: self.direction.as_str(),
                outcome: *outcome,
                count: *count,
                cause: cause.as_deref(),
            };
            let (timestamp, trace) = (Timestamp::now(), self.trace.as_deref());
            let (id, event) = (DecisionId::from_timestamp(timestamp), AuditEvent::Filter(&event));
            self.audit_sink.enqueue(&AuditRecord { timestamp, id, event, trace });
        }
    }
}

/// Returns `text` for an audit record or a span, without the matches of any filter of `mapping`.
pub(crate) fn redact_for_audit<'t>(
    compiled_policy: &CompiledPolicy,
    mapping: &Mapping,
    text: &'t str,
) -> Cow<'t, str> {
    let chains = [FilterDirection::Arguments, FilterDirection::Results]
        .map(|direction| compiled_policy.find_filter_chain(mapping, direction));
    chains.into_iter().flatten().fold(text.into(), |text: Cow<'t, str>, chain| {
        match chain.inspector.redact_text(&text) {
            Ok(Cow::Borrowed(_)) => text,
            Ok(Cow::Owned(redacted)) => redacted.into(),
            Err(_) => UNINSPECTED_TEXT.into(),
        }
    })
}

/// Returns the fields of a hook's request that are the same for every message of a round.
fn describe_call(context: &DecisionContext<'_>, direction: FilterDirection) -> Object {
    let fields = Object::default()
        .with_text("decisionId", &context.id.to_string())
        .with_text("principal", context.caller.principal.id())
        .with_text("method", context.method.as_str())
        .with_text("on", direction.as_str());
    let Some(target) = context.resolved_target else { return fields };
    let name = match context.target {
        CallTarget::Tool(_) | CallTarget::Prompt(_) => target.mapping.exposed_name.as_str().into(),
        CallTarget::Resource(uri) | CallTarget::Template(uri) => {
            redact_for_audit(context.caller.compiled_policy(), target.mapping, uri)
        }
    };
    (fields.with_text("capability", &target.mapping.capability))
        .with_text("upstream", target.upstream)
        .with_text(context.target.get_kind_name(), &name)
}
