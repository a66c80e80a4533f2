//! Reports `approval` and `publishers` selectors that match no principal who can sign in.

use foldhash::HashMap;
use mcpizer_access::{Audience, Id, Selector};
use mcpizer_policy::{Diagnostic, DiagnosticCode, DiagnosticList};

use crate::compiled_policy::CompiledPolicy;

const LOGIN_HINT: &str = "select principals of an issuer that has `login`";

pub(crate) fn check_approvers_and_publishers(
    policy: &CompiledPolicy,
    diagnostics: &mut DiagnosticList,
) {
    let mut cache = HashMap::default();
    let mut has_sign_in_member = |id: &Id<Audience>| {
        let selectors = &policy.rules.audiences[*id].0;
        *cache
            .entry(*id)
            .or_insert_with(|| selectors.iter().any(|selector| can_sign_in(policy, selector)))
    };
    for (location, approvers) in policy.iter_approvals() {
        if location.source.is_valid() && !approvers.iter().any(&mut has_sign_in_member) {
            let message = "`approval.by` selects no principal who can sign in";
            let diagnostic =
                Diagnostic::new(DiagnosticCode::NobodyCanApprove, &location.source, message);
            diagnostics.push(diagnostic.with_hint(LOGIN_HINT));
        }
    }
    let (publishers, source) = (&policy.rules.publishers, &policy.publishers_location.source);
    if !publishers.is_empty() && source.is_valid() && !publishers.iter().any(has_sign_in_member) {
        let message = "`publishers` selects no principal who can sign in";
        diagnostics.push(
            Diagnostic::new(DiagnosticCode::NobodyCanPublish, source, message)
                .with_hint(LOGIN_HINT),
        );
    }
}

fn can_sign_in(policy: &CompiledPolicy, selector: &Selector) -> bool {
    let issuer = &policy.issuers[selector.issuer()];
    (issuer.get_login().is_some() || !issuer.sign_in.is_valid())
        && policy.rules.is_satisfiable(selector)
        && !policy.selects_only_suspended(selector)
}
