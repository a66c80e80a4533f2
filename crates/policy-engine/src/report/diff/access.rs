//! Reports changes in access for each capability.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use mcpizer_access::{
    AccessDifference, BeforeAfter, Capability, DifferenceEffect, ExampleCall, Id, PolicyVersion,
};

use super::{ChangeDirection, ChangeKind, ChangeSide, PolicyChange, PolicyDiffer, Witness};
use crate::arguments::ParameterBindings;
use crate::limit::Limit;
use crate::reason::ReasonCode;
use crate::report::{QueryResult, QueryTarget, SelectorSummary};

const WITNESS_BUDGET_BASE: usize = 1_000_000;
const WITNESS_BUDGET_PER_DIFFERENCE: usize = 50;
const RESET_SUFFIX: &str = ", whose counter is reset";

/// A capability's partition before and after the change, and a set of unbound parameters.
type ComparisonScope = (Id<Capability>, Id<Capability>, Vec<String>);
/// For each capability id and scope, a mapping that is in that scope on both sides.
pub(super) type ComparisonTargets<'a> =
    BTreeMap<&'a str, BTreeMap<ComparisonScope, QueryTarget<'a>>>;

impl<'a> PolicyDiffer<'a> {
    pub(super) fn compare_access(&mut self, targets: &ComparisonTargets<'a>) {
        let policies = self.policies;
        let declared = PolicyVersion::BOTH
            .into_iter()
            .flat_map(|version| policies[version].iter_capability_ids());
        for name in declared.collect::<BTreeSet<_>>() {
            if self.changes.is_budget_exhausted() {
                return;
            }
            let capability = BeforeAfter::from_fn(|version| {
                policies[version].names.capabilities.get(name).copied()
            });
            // A partitioned capability has no single decision, so only its mappings are compared.
            let is_partitioned = PolicyVersion::BOTH.into_iter().any(|version| {
                capability[version]
                    .is_some_and(|id| policies[version].capabilities[id].upstream.is_some())
            });
            let capability_scope =
                (!is_partitioned).then_some((capability, &[][..], QueryTarget::Capability(name)));
            let mapping_scopes = (targets.get(name).into_iter().flatten())
                .filter(|((.., unbound), _)| is_partitioned || !unbound.is_empty())
                .map(|((before, after, unbound), target)| {
                    (
                        BeforeAfter { before: Some(*before), after: Some(*after) },
                        unbound.as_slice(),
                        *target,
                    )
                });
            let (mut seen, mut is_complete) = (HashSet::default(), true);
            for (partition, unbound, target) in capability_scope.into_iter().chain(mapping_scopes) {
                let mut differences = self.comparison.compare_capability(partition, unbound);
                is_complete &= differences.is_complete;
                // A tool with an unbound parameter mostly repeats effects that are already
                // reported.
                differences
                    .found
                    .retain(|difference| !seen.contains(&(partition, difference.effect)));
                seen.extend(
                    differences.found.iter().map(|difference| (partition, difference.effect)),
                );
                self.report_differences(&differences.found, target, name);
            }
            self.changes.extend(
                (!is_complete).then(|| PolicyChange::new_unproven(ChangeKind::Access, name)),
            );
        }
    }

    /// Reports `differences`, verifying each witness with the real decision, whose cost is linear
    /// in the caller's grants. Once the budget is exhausted, further differences with an already
    /// reported effect are only counted.
    fn report_differences(
        &mut self,
        differences: &[AccessDifference],
        target: QueryTarget<'a>,
        capability: &'a str,
    ) {
        let bindings = self.merge_bindings(target);
        let mut remaining_budget =
            WITNESS_BUDGET_BASE + WITNESS_BUDGET_PER_DIFFERENCE * differences.len();
        let (mut reported_effects, mut omitted_counts) =
            (HashSet::default(), BTreeMap::<_, usize>::new());
        for difference in differences {
            if reported_effects.insert(difference.effect) || remaining_budget > 0 {
                let witness = self.build_witness(&difference.example, target, &bindings);
                remaining_budget = remaining_budget.saturating_sub(difference.grant_count);
                let change = self.build_witnessed_change(difference, witness, capability);
                if difference.effect == DifferenceEffect::DifferentAccount
                    && self.resets_counter(&change)
                {
                    let witness = self.build_witness(&difference.example, target, &bindings);
                    self.changes.push(PolicyChange {
                        direction: ChangeDirection::Widens,
                        kind: ChangeKind::Limit,
                        subject: format!("{}{RESET_SUFFIX}", change.subject),
                        ..self.build_witnessed_change(difference, witness, capability)
                    });
                }
                self.changes.push(change);
            } else {
                *omitted_counts.entry(classify_effect(difference.effect)).or_default() += 1;
            }
        }
        for ((direction, kind), count) in omitted_counts {
            let subject = format!("{count} more of this kind, too many to show");
            let change =
                PolicyChange::from_setting(direction, kind, subject, BeforeAfter::default());
            self.changes.push(PolicyChange { capability: Some(capability), ..change });
        }
    }

    /// Returns the bindings of `target` on both sides.
    pub(super) fn merge_bindings(&self, target: QueryTarget<'_>) -> ParameterBindings {
        let sides = PolicyVersion::BOTH.into_iter().filter_map(|version| {
            let (capability, mapping) = self.policies[version].find_target(target)?;
            Some(
                mapping.map_or(&self.policies[version].capabilities[capability].bindings, |m| {
                    &m.bindings
                }),
            )
        });
        ParameterBindings(sides.flat_map(|bindings| bindings.0.iter().cloned()).collect(), None)
    }

    pub(super) fn build_witness(
        &self,
        example: &ExampleCall,
        target: QueryTarget<'a>,
        bindings: &ParameterBindings,
    ) -> Witness<'a> {
        let unnamed_subject =
            || (!example.is_fixed_principal).then(|| self.comparison.unnamed_subject().to_owned());
        Witness::new(example, example.subject.clone().or_else(unnamed_subject), target, bindings)
    }

    /// Builds the change, which is proven if the real decisions on `witness` confirm it.
    pub(super) fn build_witnessed_change(
        &self,
        difference: &AccessDifference,
        witness: Witness<'a>,
        capability: &'a str,
    ) -> PolicyChange<'a> {
        let states =
            BeforeAfter::from_fn(|version| witness.evaluate_against(self.policies[version]));
        let allowed = BeforeAfter::from_fn(|version| states[version].as_listed_decision());
        let (direction, kind) = classify_effect(difference.effect);
        let (kind, proven) = match difference.effect {
            DifferenceEffect::AllowedOnly(version) => (
                states[!version].classify_denial(),
                allowed[version].is_some() && allowed[!version].is_none(),
            ),
            DifferenceEffect::DifferentAccount | DifferenceEffect::LimitedOnly(_) => {
                (kind, allowed.before.and(allowed.after).is_some())
            }
            DifferenceEffect::ApprovalOnly(version) => {
                let requires_approval =
                    allowed[version].is_some_and(|result| !result.approvals.is_empty());
                (kind, requires_approval && allowed[!version].is_some())
            }
            DifferenceEffect::ConfirmationOnly(version) => {
                let is_required = |side: PolicyVersion| {
                    allowed[side].map(|result| !result.confirmations.is_empty())
                };
                (kind, (is_required(version), is_required(!version)) == (Some(true), Some(false)))
            }
        };
        let subject = format_principal(&difference.example)
            + &format_approver_suffix(difference.approver.as_ref(), direction);
        let BeforeAfter { before, after } = states;
        let (capability, witness) = (Some(capability), Some(witness));
        let mut change =
            PolicyChange { direction, kind, capability, subject, before, after, witness, proven };
        if difference.effect == DifferenceEffect::LimitedOnly(PolicyVersion::Before)
            && self.resets_counter(&change)
        {
            change.subject.push_str(RESET_SUFFIX);
        }
        change
    }

    /// Returns whether the witness of `change` has a counter that is replaced by one that starts at
    /// zero.
    fn resets_counter(&self, change: &PolicyChange<'_>) -> bool {
        let Some((before, after)) =
            change.before.as_listed_decision().zip(change.after.as_listed_decision())
        else {
            return false;
        };
        let is_discontinued =
            |old: &Limit<'_>| !after.limits.iter().any(|new| new.continues_from(old));
        let is_new = |new: &Limit<'_>| {
            let mut account_limits =
                self.policies.before.accounts().iter().flat_map(|a| &a.declared_limits);
            !before.limits.iter().any(|old| new.continues_from(old))
                && (new.per_principal
                    || !account_limits.any(|declaration| declaration.key == new.key))
        };
        before.limits.iter().any(is_discontinued) && after.limits.iter().any(is_new)
    }
}

pub(super) fn format_principal(
    ExampleCall { issuer, subject, attributes, .. }: &ExampleCall,
) -> String {
    SelectorSummary { issuer, attributes, subjects: subject.as_ref().map(std::slice::from_ref) }
        .format_as_principal()
}

/// Returns the end of a subject whose approval `approver` can give on only one side.
pub(super) fn format_approver_suffix(
    approver: Option<&ExampleCall>,
    direction: ChangeDirection,
) -> String {
    let verb = if direction == ChangeDirection::Widens { "now" } else { "no longer" };
    approver.map_or_default(|approver| {
        format!(", which {} can {verb} give", format_principal(approver))
    })
}

fn classify_effect(effect: DifferenceEffect) -> (ChangeDirection, ChangeKind) {
    match effect {
        DifferenceEffect::AllowedOnly(PolicyVersion::After) => {
            (ChangeDirection::Widens, ChangeKind::Access)
        }
        DifferenceEffect::AllowedOnly(PolicyVersion::Before) => {
            (ChangeDirection::Narrows, ChangeKind::Access)
        }
        DifferenceEffect::DifferentAccount => (ChangeDirection::Changes, ChangeKind::Account),
        DifferenceEffect::LimitedOnly(PolicyVersion::After) => {
            (ChangeDirection::Narrows, ChangeKind::Limit)
        }
        DifferenceEffect::LimitedOnly(PolicyVersion::Before) => {
            (ChangeDirection::Widens, ChangeKind::Limit)
        }
        DifferenceEffect::ApprovalOnly(PolicyVersion::After) => {
            (ChangeDirection::Narrows, ChangeKind::Approval)
        }
        DifferenceEffect::ApprovalOnly(PolicyVersion::Before) => {
            (ChangeDirection::Widens, ChangeKind::Approval)
        }
        DifferenceEffect::ConfirmationOnly(PolicyVersion::After) => {
            (ChangeDirection::Narrows, ChangeKind::Confirmation)
        }
        DifferenceEffect::ConfirmationOnly(PolicyVersion::Before) => {
            (ChangeDirection::Widens, ChangeKind::Confirmation)
        }
    }
}

impl<'a> ChangeSide<'a> {
    /// Returns the decision, if a grant allows the witness.
    pub(super) fn as_listed_decision(&self) -> Option<&QueryResult<'a>> {
        if let Self::Decision(result) = self { result.is_listed().then_some(result) } else { None }
    }

    /// Returns the kind of change that denies the witness.
    fn classify_denial(&self) -> ChangeKind {
        match self {
            Self::Decision(result) if result.reason.code == ReasonCode::GrantNotActive => {
                ChangeKind::Date
            }
            Self::Decision(result) if result.reason.code == ReasonCode::ArgumentNotAllowed => {
                ChangeKind::Condition
            }
            _ => ChangeKind::Access,
        }
    }
}
