//! Decides a call a second time, under a policy that is not enforced.

use mcpizer_policy_engine::report::{QueryTarget, ShadowDecision, ShadowedCall};
use mcpizer_policy_engine::{CompiledPolicy, DecisionIntent};

use crate::call_target::CallTarget;
use crate::decision_context::DecisionContext;
use crate::labels::LabelStore;

/// Returns the decision of `shadow_policy`, if it differs from the active policy's.
///
/// `context` must have the caller's own arguments, since each policy sets its own fixed ones.
pub(super) async fn find_shadow_difference(
    shadow_policy: &CompiledPolicy,
    label_store: &LabelStore,
    context: &DecisionContext<'_>,
) -> Option<Box<ShadowDecision>> {
    let (caller, name) = (context.caller, context.target.get_name());
    let prefixed_name;
    let exposed_name = match (context.resolved_target, caller.get_upstream_filter_name()) {
        (Some(target), _) => &target.mapping.exposed_name,
        (None, Some(upstream)) => {
            prefixed_name = format!("{upstream}__{name}");
            &prefixed_name
        }
        (None, None) => name,
    };
    let is_view = context.resolved_target.is_some_and(|target| target.is_view());
    let call = ShadowedCall {
        principal: &caller.principal,
        scope: caller.oauth_grant.as_ref().and_then(|grant| grant.scope.as_deref()),
        target: match context.target {
            CallTarget::Prompt(_) => QueryTarget::Prompt(exposed_name),
            CallTarget::Resource(uri) | CallTarget::Template(uri) if !is_view => {
                QueryTarget::Resource(uri)
            }
            _ => QueryTarget::Tool(exposed_name),
        },
        intent: if is_view {
            DecisionIntent::List
        } else {
            DecisionIntent::Call(context.arguments)
        },
        labels: None,
        at: context.decided_at,
    };
    let is_guarded = || {
        context.resolved_target.is_some_and(|target| target.mapping.is_guarded)
            || shadow_policy.is_target_guarded(call.target)
    };
    let labels = if caller.compiled_policy().has_labels() && is_guarded() {
        Box::pin(label_store.read_labels(caller)).await.ok()
    } else {
        None
    };
    let call = ShadowedCall { labels: labels.as_ref().map(|labels| &labels.names[..]), ..call };
    shadow_policy.find_shadow_difference(caller.compiled_policy(), call).map(Box::new)
}
