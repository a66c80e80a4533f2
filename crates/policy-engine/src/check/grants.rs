//! Reports ambiguous and unreachable grants.

use mcpizer_access::{ConflictBudgetExceeded, ConflictKind, GrantConflict, UnreachableReason};
use mcpizer_policy::{Diagnostic, DiagnosticCode, DiagnosticList, Quoted};

use crate::compiled_policy::CompiledPolicy;

pub(crate) fn check_grants(policy: &CompiledPolicy, diagnostics: &mut DiagnosticList) {
    match policy.rules.find_conflicts() {
        Ok(conflicts) => {
            diagnostics.extend(conflicts.iter().map(|c| build_ambiguity_diagnostic(policy, c)));
        }
        Err(ConflictBudgetExceeded(capability)) => {
            let capability = &policy.capabilities[capability];
            let message = format!(
                "too many grants of {} overlap to rule out ambiguity",
                Quoted(&capability.id)
            );
            let hint = "split the capability, or shorten the chains of `supersedes`";
            let diagnostic = Diagnostic::new(
                DiagnosticCode::AmbiguousGrant,
                &capability.location.source,
                message,
            );
            diagnostics.push(diagnostic.with_hint(hint));
        }
    }
    for (id, grant) in policy.grants.iter_entries().filter(|(_, grant)| grant.is_valid) {
        let (location, reason) =
            match policy.rules.find_unreachable_reason(&policy.rules.grants[id]) {
                None => continue,
                Some(UnreachableReason::SelectsNoPrincipal) => {
                    (None, "`to` selects no principal of its issuer")
                }
                Some(UnreachableReason::EmptyPeriod) => {
                    (grant.details.until_location.as_deref(), "`until` is not later than `from`")
                }
                Some(UnreachableReason::Condition(condition_index)) => (
                    grant.condition_locations.get(condition_index),
                    "no value satisfies this condition",
                ),
            };
        let message = format!("{} never matches: {reason}", grant.format_label());
        let source = &location.unwrap_or(&grant.location).source;
        diagnostics.push(Diagnostic::new(DiagnosticCode::GrantNeverMatches, source, message));
    }
}

fn build_ambiguity_diagnostic(policy: &CompiledPolicy, conflict: &GrantConflict) -> Diagnostic {
    let quote_account = |id, capability| {
        Quoted(&policy.accounts[policy.rules.grants[id].get_account(capability)].id)
    };
    let grant = &policy.grants[conflict.grant];
    let (code, callers) = match conflict.kind {
        ConflictKind::SingleValued => (DiagnosticCode::AmbiguousGrant, "the same caller"),
        ConflictKind::MultiValued => {
            (DiagnosticCode::PossiblyAmbiguousGrant, "a caller with several values of an attribute")
        }
    };
    let first_conflict = conflict.conflicting_grants.first();
    let grant_account = first_conflict
        .map_or(Quoted(""), |(_, capability)| quote_account(conflict.grant, *capability));
    let message = format!(
        "{} uses {grant_account}, and a grant with another account can match {callers}",
        grant.format_label()
    );
    let mut diagnostic = Diagnostic::new(code, &grant.location.source, message);
    for &(other_grant, capability) in &conflict.conflicting_grants {
        let account = quote_account(other_grant, capability);
        let message =
            format!("grants {} using {account}", Quoted(&policy.capabilities[capability].id));
        diagnostic = diagnostic.with_related(&policy.grants[other_grant].location.source, message);
    }
    match first_conflict.and_then(|(other_grant, _)| policy.grants[*other_grant].id.as_ref()) {
        Some(other_grant) => diagnostic
            .with_hint(format!("to give this grant precedence, add `supersedes: [{other_grant}]`")),
        None => diagnostic.with_hint(
            "add an `id` to one grant, and list that id in the other grant's `supersedes`",
        ),
    }
}
