//! Reports each `egress` capability through which a principal can send private data unguarded.

use mcpizer_access::{
    FlowAnalysis, FlowBudgetExceeded, PRIVATE_LABEL, UNTRUSTED_LABEL, UnguardedFlow,
};
use mcpizer_policy::{Diagnostic, DiagnosticCode, DiagnosticList, Quoted};

use crate::compiled_policy::{Capability, CompiledPolicy};
use crate::report::SelectorSummary;

pub(crate) fn check_unguarded_flows(policy: &CompiledPolicy, diagnostics: &mut DiagnosticList) {
    if !policy.has_label(UNTRUSTED_LABEL) || !policy.has_label(PRIVATE_LABEL) {
        return;
    }
    let mut analysis = FlowAnalysis::new(&policy.rules, |id| &policy.capabilities[id].added_labels);
    for egress in policy.iter_declared_capabilities().filter(|capability| capability.egress.value) {
        let result = egress.partitions.iter().find_map(|partition| match &mut analysis {
            Ok(analysis) => {
                analysis.find_unguarded_flow(*partition, &egress.added_labels).transpose()
            }
            Err(FlowBudgetExceeded) => Some(Err(FlowBudgetExceeded)),
        });
        diagnostics.extend(result.map(|result| {
            result.map_or_else(
                |FlowBudgetExceeded| build_budget_diagnostic(egress),
                |flow| build_flow_diagnostic(policy, egress, &flow),
            )
        }));
    }
}

fn build_budget_diagnostic(egress: &Capability) -> Diagnostic {
    let message = format!(
        "too many grants overlap to rule out an unguarded flow into {}",
        Quoted(&egress.id)
    );
    Diagnostic::new(DiagnosticCode::UnguardedFlow, &egress.egress.location, message)
        .with_hint("guard the capability with a flow rule that has no `to`")
}

fn build_flow_diagnostic(
    policy: &CompiledPolicy,
    egress: &Capability,
    flow: &UnguardedFlow,
) -> Diagnostic {
    let (untrusted, private) =
        (&policy.capabilities[flow.untrusted], &policy.capabilities[flow.private]);
    let principal = SelectorSummary {
        issuer: &policy.issuers[flow.issuer].id,
        attributes: &flow.attributes,
        subjects: flow.subject.as_ref().map(std::slice::from_ref),
    };
    let message = format!(
        "{} can read untrusted data with {} and private data with {}, and no flow rule guards {}",
        principal.format_as_principal(),
        Quoted(&untrusted.id),
        Quoted(&private.id),
        Quoted(&egress.id),
    );
    Diagnostic::new(DiagnosticCode::UnguardedFlow, &egress.egress.location, message).with_hint(
        format!(
            "add a rule to `flows` with `after: [{UNTRUSTED_LABEL}]` and `capabilities: [{}]`",
            egress.id
        ),
    )
}
