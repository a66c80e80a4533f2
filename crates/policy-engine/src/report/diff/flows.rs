//! Reports changes to flow rules, labels, `egress` and `labelTtl`.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use foldhash::HashSet;
use mcpizer_access::{
    BeforeAfter, ComparisonBudgetExceeded, ExampleCall, FlowDifference, FlowScope, PolicyVersion,
};

use super::access::{format_approver_suffix, format_principal};
use super::mappings::{build_probe, find_counterpart};
use super::{ChangeDirection, ChangeKind, ChangeSide, PolicyChange, PolicyDiffer, Witness};
use crate::arguments::ParameterBindings;
use crate::reason::ReasonCode;
use crate::report::QueryTarget;

/// A set of calls that exists on both sides, and a target through which a witness makes them.
struct FlowTarget<'a> {
    scope: FlowScope,
    /// The capability after the change.
    capability: &'a str,
    target: QueryTarget<'a>,
    /// A generated URI under a mapped prefix.
    uri: Option<String>,
    bindings: BeforeAfter<&'a ParameterBindings>,
}

impl<'a> PolicyDiffer<'a> {
    pub(super) fn compare_flows(&mut self) {
        self.compare_label_ttl();
        self.compare_egress();
        // A policy with rules has labels.
        if !self.policies.before.has_labels() && !self.policies.after.has_labels() {
            return;
        }
        let (mut reported_rules, mut reported_labels) = (HashSet::default(), HashSet::default());
        for target in self.list_flow_targets() {
            let capabilities = target.scope.capability;
            let comparison = self.comparison.compare_flow_rules(&target.scope);
            for difference in &comparison.found {
                // A tool with an unbound parameter mostly repeats its capability's differences.
                if reported_rules.insert((capabilities, difference.version, difference.rule)) {
                    let change = self.build_rule_change(difference, &target);
                    self.changes.push(change);
                }
            }
            if !comparison.is_complete {
                self.changes.push(PolicyChange::new_unproven(ChangeKind::Flow, target.capability));
            }
            if !reported_labels.contains(&capabilities) && self.compare_labels(&target) {
                reported_labels.insert(capabilities);
            }
        }
    }

    fn compare_label_ttl(&mut self) {
        let ttl = BeforeAfter::from_fn(|version| self.policies[version].label_ttl);
        let direction = match ttl.after.to_duration().cmp(&ttl.before.to_duration()) {
            Ordering::Less => ChangeDirection::Widens,
            Ordering::Equal => return,
            Ordering::Greater => ChangeDirection::Narrows,
        };
        let text = BeforeAfter::from_fn(|version| Some(ttl[version].to_string()));
        let subject = "labelTtl, after which a context's labels expire".to_owned();
        self.changes.push(PolicyChange::from_setting(direction, ChangeKind::Label, subject, text));
    }

    /// Compares `egress`, which affects only a warning of `validate`.
    fn compare_egress(&mut self) {
        let BeforeAfter { before, after } = self.policies;
        for capability in after.iter_declared_capabilities() {
            let Some(id) = before.names.capabilities.get(capability.id.as_str()) else { continue };
            let egress = BeforeAfter { before: &before.capabilities[*id], after: capability };
            if egress.before.egress.value != egress.after.egress.value {
                let text = BeforeAfter::from_fn(|side| Some(egress[side].egress.value.to_string()));
                let (direction, subject) = (ChangeDirection::Changes, "egress".to_owned());
                let change =
                    PolicyChange::from_setting(direction, ChangeKind::Label, subject, text);
                self.changes
                    .push(PolicyChange { capability: Some(capability.id.as_str()), ..change });
            }
        }
    }

    /// Returns one target for each distinct scope of the mappings that exist on both sides.
    fn list_flow_targets(&self) -> Vec<FlowTarget<'a>> {
        let (policies, mut targets) = (self.policies, Vec::new());
        for version in [PolicyVersion::After, PolicyVersion::Before] {
            for mapping in policies[version].list_mappings() {
                let Some(other) = find_counterpart(mapping, policies[!version]) else { continue };
                let pair =
                    BeforeAfter::from_fn(|side| if side == version { mapping } else { other });
                let scope = FlowScope {
                    capability: BeforeAfter::from_fn(|side| pair[side].capability_id),
                    unbound: BeforeAfter::from_fn(|side| pair[side].bindings.list_unbound()),
                };
                let declared = BeforeAfter::from_fn(|side| {
                    &policies[side].capabilities[scope.capability[side]]
                });
                let is_like_capability = pair.before.capability == pair.after.capability
                    && PolicyVersion::BOTH.into_iter().all(|side| {
                        declared[side].upstream.is_none() && scope.unbound[side].is_empty()
                    });
                // A query of the capability has no fixed arguments that could hide the witness's.
                let (target, uri) = if is_like_capability {
                    (QueryTarget::Capability(&mapping.capability), None)
                } else {
                    build_probe(mapping)
                };
                let bindings = BeforeAfter::from_fn(|side| {
                    if is_like_capability { &declared[side].bindings } else { &pair[side].bindings }
                });
                let capability = pair.after.capability.as_str();
                targets.push(FlowTarget { scope, capability, target, uri, bindings });
            }
        }
        let mut seen = HashSet::default();
        targets.retain(|target| seen.insert(target.scope.clone()));
        targets.sort_by_key(|target| !matches!(target.target, QueryTarget::Capability(_)));
        targets
    }

    /// Reports the labels that calls of `target` add on only one side. Returns whether it did.
    fn compare_labels(&mut self, target: &FlowTarget<'a>) -> bool {
        let labels = BeforeAfter::from_fn(|version| {
            &self.policies[version].capabilities[target.scope.capability[version]].added_labels
        });
        if labels.before == labels.after {
            return false;
        }
        let example = match self.comparison.find_allowed_call(&target.scope) {
            Ok(Some(example)) => example,
            Ok(None) => return false,
            Err(ComparisonBudgetExceeded) => {
                self.changes.push(PolicyChange::new_unproven(ChangeKind::Label, target.capability));
                return true;
            }
        };
        for version in PolicyVersion::BOTH {
            if labels[version].iter().any(|label| !labels[!version].contains(label)) {
                let witness = self.build_flow_witness(&example, target);
                let subject = format_principal(&example);
                let change =
                    self.build_flow_change(ChangeKind::Label, version, subject, witness, target);
                self.changes.push(change);
            }
        }
        true
    }

    /// Builds the change, which is proven if the real decisions on its witness confirm it.
    fn build_rule_change(
        &self,
        difference: &FlowDifference,
        target: &FlowTarget<'a>,
    ) -> PolicyChange<'a> {
        let FlowDifference { version, rule, example, approver } = difference;
        let labels = self.policies[*version].flow_rules[*rule].after.to_vec();
        let subject = format!(
            "{}, after {}{}",
            format_principal(example),
            labels.join(" and "),
            format_approver_suffix(approver.as_ref(), get_direction(*version)),
        );
        let witness = Witness { labels, ..self.build_flow_witness(example, target) };
        let change = self.build_flow_change(ChangeKind::Flow, *version, subject, witness, target);
        let states = BeforeAfter { before: &change.before, after: &change.after };
        let get_decision = |side: PolicyVersion| ChangeSide::as_listed_decision(states[side]);
        let proven = get_decision(*version).is_some_and(|own| own.flow_rules.contains(rule))
            && get_decision(!*version)
                .is_some_and(|other| other.reason.code != ReasonCode::FlowDenied);
        PolicyChange { proven, ..change }
    }

    /// Builds a change in which `restricting_version` is the stricter side.
    fn build_flow_change(
        &self,
        kind: ChangeKind,
        restricting_version: PolicyVersion,
        subject: String,
        witness: Witness<'a>,
        target: &FlowTarget<'a>,
    ) -> PolicyChange<'a> {
        let BeforeAfter { before, after } =
            BeforeAfter::from_fn(|version| witness.evaluate_against(self.policies[version]));
        PolicyChange {
            direction: get_direction(restricting_version),
            kind,
            capability: Some(target.capability),
            subject,
            proven: before.as_listed_decision().and(after.as_listed_decision()).is_some(),
            before,
            after,
            witness: Some(witness),
        }
    }

    /// Returns a witness that sets each parameter at its pointers of both sides.
    fn build_flow_witness(&self, example: &ExampleCall, target: &FlowTarget<'a>) -> Witness<'a> {
        let mut pointers = BTreeMap::<_, Vec<_>>::new();
        for (name, side_pointers) in
            target.bindings.before.0.iter().chain(target.bindings.after.0.iter())
        {
            pointers.entry(name.clone()).or_default().extend_from_slice(side_pointers);
        }
        let bindings = ParameterBindings(pointers.into_iter().collect(), None);
        Witness { uri: target.uri.clone(), ..self.build_witness(example, target.target, &bindings) }
    }
}

/// Returns the direction of a change in which only `version` has a restriction.
fn get_direction(version: PolicyVersion) -> ChangeDirection {
    match version {
        PolicyVersion::Before => ChangeDirection::Widens,
        PolicyVersion::After => ChangeDirection::Narrows,
    }
}
