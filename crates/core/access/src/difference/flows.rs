//! Finds the calls that grants allow on both sides, and that a flow rule restricts on only one.
//!
//! A context with exactly a rule's labels triggers the fewest rules of the other side, so no other
//! context is tested. For each grant of the rule's side, the search starts from the minimal
//! principals that both select. It extends one only with properties that could make both sides
//! allow a call, or remove a requirement of the other side.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::mem::discriminant;

use foldhash::{HashMap, HashSet};

use super::interner::GrantInterner;
use super::membership::find_exclusive_member;
use super::overlap_index::{GrantKey, OverlapIndex};
use super::profile::PrincipalProfile;
use super::scenario::{CallerView, SampleCall, ScenarioSpace};
use super::side::{GrantMember, PolicySide};
use super::{
    BeforeAfter, BudgetExceeded, ComparisonBudgetExceeded, ExampleCall, PolicyVersion,
    RuleComparison, STEPS_PER_CAPABILITY, STEPS_PER_GRANT, WorkBudget,
};
use crate::selector::{iter_intersection, to_sorted_set};
use crate::{
    AccessOperation, Audience, Capability, Condition, DenialReason, FlowEffect, FlowRule, Grant,
    Id, ValidityPeriod, contains_labels,
};

/// The calls to compare: those of a capability, or of a tool that moved between two.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FlowScope {
    pub capability: BeforeAfter<Id<Capability>>,
    /// The parameters that are unbound on each side, sorted.
    pub unbound: BeforeAfter<Vec<String>>,
}

/// A call that `rule` of the side `version` restricts, while the other side neither denies it nor
/// requires the same. Its context holds the rule's labels.
#[derive(Debug)]
pub struct FlowDifference {
    pub version: PolicyVersion,
    pub rule: Id<FlowRule>,
    pub example: ExampleCall,
    /// If both sides require approval, a principal who can approve only on the other side.
    pub approver: Option<ExampleCall>,
}

#[derive(Debug)]
pub struct FlowComparison {
    /// At most one for each rule.
    pub found: Vec<FlowDifference>,
    /// False if the budget was exceeded.
    pub is_complete: bool,
}

impl<'a> RuleComparison<'a> {
    pub fn compare_flow_rules(&mut self, scope: &FlowScope) -> FlowComparison {
        let (changed_rules, mut found) = (self.list_changed_rules(scope), Vec::new());
        if changed_rules.is_empty() {
            return FlowComparison { found, is_complete: true };
        }
        self.budget.allowed += STEPS_PER_CAPABILITY * changed_rules.len();
        let rules = self.interner.rules;
        let result = self.run_flow_search(scope, |search| {
            for (version, rule) in changed_rules {
                let goal = SearchGoal { version, rule: Some(&rules[version].flow_rules[rule]) };
                // Most changed rules are implied by the other side's, which needs no grant to show.
                if search.find_example_without_grants(goal)?.is_some()
                    && let Some((example, approver)) = search.find_example(goal)?
                {
                    found.push(FlowDifference { version, rule, example, approver });
                }
            }
            Ok(())
        });
        FlowComparison { found, is_complete: result.is_ok() }
    }

    /// Returns a call in `scope` that grants allow on both sides.
    pub fn find_allowed_call(
        &mut self,
        scope: &FlowScope,
    ) -> Result<Option<ExampleCall>, ComparisonBudgetExceeded> {
        let goal = SearchGoal { version: PolicyVersion::After, rule: None };
        let found = self.run_flow_search(scope, |search| search.find_example(goal))?;
        Ok(found.map(|(example, _)| example))
    }

    /// Returns the rules in `scope` that have no identical rule on the other side.
    fn list_changed_rules(&self, scope: &FlowScope) -> Vec<(PolicyVersion, Id<FlowRule>)> {
        let interner = &self.interner;
        let fingerprints = BeforeAfter::from_fn(|version| {
            let rules = interner.rules[version];
            let ids = &rules.capabilities[scope.capability[version]].flow_rules;
            Vec::from_iter(ids.iter().map(|&id| {
                let rule = &rules.flow_rules[id];
                let intern_audiences = |ids| interner.get_audience_ids(version, ids);
                // A fixed principal's attributes are part of its issuer.
                let reads_changed_attributes = interner.has_changed_issuers()
                    && rule.iter_conditions().any(|c| c.iter_attribute_names().next().is_some());
                let fingerprint = (
                    (rule.audiences.as_deref().map(intern_audiences), &rule.labels),
                    (&rule.exceptions, &scope.unbound[version]),
                    (discriminant(&rule.effect), rule.get_approvers().map(intern_audiences)),
                    reads_changed_attributes.then_some(version),
                );
                (id, fingerprint)
            }))
        });
        let mut changed_rules = Vec::new();
        for version in PolicyVersion::BOTH {
            let others: HashSet<_> = fingerprints[!version].iter().map(|(_, key)| key).collect();
            let changed = fingerprints[version].iter().filter(|(_, key)| !others.contains(key));
            changed_rules.extend(changed.map(|(id, _)| (version, *id)));
        }
        changed_rules
    }

    fn run_flow_search<T>(
        &mut self,
        scope: &FlowScope,
        run_search: impl FnOnce(&mut FlowSearch<'_, 'a>) -> Result<T, BudgetExceeded>,
    ) -> Result<T, ComparisonBudgetExceeded> {
        let capability = BeforeAfter::from_fn(|version| Some(scope.capability[version]));
        let fingerprints = BeforeAfter::from_fn(|version| {
            self.interner.compute_fingerprints(version, capability[version])
        });
        let grant_count = fingerprints.before.len() + fingerprints.after.len();
        let (interner, budget) = (&self.interner, &mut self.budget);
        budget.allowed += STEPS_PER_CAPABILITY + STEPS_PER_GRANT * grant_count;
        let sides = PolicySide::build_pair(interner, capability, &fingerprints, budget);
        let result = sides.and_then(|sides| {
            let BeforeAfter { before, after } = &scope.unbound;
            let unbound_on_either_side = to_sorted_set(before.iter().chain(after).cloned());
            run_search(&mut FlowSearch {
                interner,
                scope,
                overlap_index: OverlapIndex::new(&sides, &unbound_on_either_side),
                sides: &sides,
                unbound_on_both_sides: iter_intersection(before, after).cloned().collect(),
                approver_cache: HashMap::default(),
                budget,
            })
        });
        result.map_err(|BudgetExceeded| ComparisonBudgetExceeded)
    }
}

/// What a search looks for: a call that both sides allow, and that only `rule` restricts.
#[derive(Clone, Copy)]
struct SearchGoal<'a> {
    version: PolicyVersion,
    /// `None` if any call that both sides allow will do.
    rule: Option<&'a FlowRule>,
}

/// A call, and a principal who can approve it on only one side.
type FoundExample = (ExampleCall, Option<ExampleCall>);
/// The side that requires an approval, its approvers, and the other side's lists of approvers.
type ApproverKey<'a> = (PolicyVersion, &'a [Id<Audience>], Vec<&'a [Id<Audience>]>);

/// A way to extend a principal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ExtensionStep {
    /// Any grant of the other side.
    AddGrant,
    /// A grant that supersedes this one.
    Supersede(GrantKey),
}

/// The result of comparing one call.
enum CallOutcome {
    /// Contains a principal who can approve the call on only one side, if that is the difference.
    Differs(Option<ExampleCall>),
    /// Contains the steps after which it could differ.
    Same(Vec<ExtensionStep>),
}

/// A principal, and whether it has taken [`ExtensionStep::AddGrant`], which is needed at most once.
type SearchState<'a> = (PrincipalProfile<'a>, bool);

struct FlowSearch<'s, 'a> {
    interner: &'s GrantInterner<'a>,
    scope: &'s FlowScope,
    sides: &'s BeforeAfter<PolicySide<'a>>,
    overlap_index: OverlapIndex,
    unbound_on_both_sides: Vec<String>,
    approver_cache: HashMap<ApproverKey<'a>, Option<ExampleCall>>,
    budget: &'s mut WorkBudget,
}

impl<'s, 'a> FlowSearch<'s, 'a> {
    fn find_example(
        &mut self,
        goal: SearchGoal<'a>,
    ) -> Result<Option<FoundExample>, BudgetExceeded> {
        let sides = self.sides;
        for anchor in &sides[goal.version].members {
            if let Some(found) = self.search_from(goal, Some(anchor), &anchor.profile)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Searches as if both sides allowed every call, with no requirement of a grant.
    fn find_example_without_grants(
        &mut self,
        goal: SearchGoal<'a>,
    ) -> Result<Option<FoundExample>, BudgetExceeded> {
        let rules = self.interner.rules[goal.version];
        for issuer in rules.issuers.as_slice() {
            let profile = match &issuer.fixed_principal {
                Some(principal) => PrincipalProfile::from_fixed_principal(&issuer.name, principal),
                None => PrincipalProfile::from_issuer(&issuer.name),
            };
            if let Some(found) = self.search_from(goal, None, &profile)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Searches the extensions of `start` breadth first, on the calls that `anchor` matches.
    fn search_from(
        &mut self,
        goal: SearchGoal<'a>,
        anchor: Option<&'s GrantMember<'a>>,
        start: &PrincipalProfile<'a>,
    ) -> Result<Option<FoundExample>, BudgetExceeded> {
        let profiles = self.expand_start(goal, start)?.into_iter();
        let mut pending: VecDeque<_> = profiles.map(|profile| (profile, false)).collect();
        let mut visited = HashSet::default();
        while let Some(state) = pending.pop_front() {
            if visited.insert(state.clone())
                && let Some(found) = self.evaluate_state(goal, anchor, &state, &mut pending)?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Returns the minimal extensions of `start` that the goal's rule selects and both sides admit.
    fn expand_start(
        &mut self,
        goal: SearchGoal<'a>,
        start: &PrincipalProfile<'a>,
    ) -> Result<Vec<PrincipalProfile<'a>>, BudgetExceeded> {
        let (interner, mut profiles) = (self.interner, vec![start.clone()]);
        self.budget.consume_steps(10)?;
        if start.is_fixed_principal(interner) {
            return Ok(profiles);
        }
        if let Some(audiences) = goal.rule.and_then(|rule| rule.audiences.as_ref()) {
            let rules = interner.rules[goal.version];
            profiles.clear();
            for selector in audiences.iter().flat_map(|id| &rules.audiences[*id].0) {
                self.budget.consume_steps(1)?;
                if rules.issuers[selector.issuer()].name == start.issuer {
                    profiles.extend(start.expand_for_selector(selector, self.budget)?);
                }
            }
        }
        for version in PolicyVersion::BOTH {
            let Some((_, issuer)) = interner.find_issuer(start.issuer, version) else {
                return Ok(Vec::new());
            };
            let fixed_subject = issuer.fixed_principal.as_ref().map(|fixed| fixed.subject.as_str());
            for mut profile in std::mem::take(&mut profiles) {
                profile.subject = profile.subject.or(fixed_subject);
                profiles.extend(profile.expand_for_requirements(&issuer.require, self.budget)?);
            }
        }
        Ok(profiles)
    }

    /// Compares each class of call by one principal. If none differs, queues its extensions.
    fn evaluate_state(
        &mut self,
        goal: SearchGoal<'a>,
        anchor: Option<&'s GrantMember<'a>>,
        (profile, has_added_grant): &SearchState<'a>,
        pending: &mut VecDeque<SearchState<'a>>,
    ) -> Result<Option<FoundExample>, BudgetExceeded> {
        let (interner, sides, version) = (self.interner, self.sides, goal.version);
        let neighbours = match anchor {
            Some(anchor) => self.overlap_index.find_neighbours((version, anchor.id)),
            None => Some(Vec::new()),
        };
        let views = CallerView::build_pair(interner, sides, profile, neighbours.as_deref());
        let (Some(own_view), Some(other_view)) = (&views[version], &views[!version]) else {
            return Ok(None);
        };
        if goal.rule.is_some_and(|rule| !rule.selects_caller(&own_view.caller)) {
            return Ok(None);
        }
        let other_rules = self.select_other_rules(goal, other_view)?;
        let mut space = ScenarioSpace::new(sides, &views, &self.unbound_on_both_sides);
        let own_rules = goal.rule.iter().map(|rule| (version, *rule, own_view));
        for (side, rule, view) in
            own_rules.chain(other_rules.iter().map(|rule| (!version, *rule, other_view)))
        {
            for condition in rule.iter_conditions().filter(|c| self.is_bound(side, c)) {
                space.add_exception_condition(side, condition, &view.caller);
            }
        }
        let anchor_conditions = anchor.iter().flat_map(|anchor| &anchor.grant.conditions);
        let anchor_conditions: Vec<_> =
            anchor_conditions.filter(|c| self.is_bound(version, c)).cloned().collect();
        let attributes = &own_view.caller.principal().attributes;
        let calls = space.sample_calls(&anchor_conditions, attributes, self.budget)?;

        let period = anchor.map_or(ValidityPeriod::default(), |anchor| anchor.grant.period);
        let mut steps = Vec::new();
        for at in space.sample_instants(period) {
            for call in &calls {
                self.budget.consume_steps(50 + 15 * (space.grant_count + other_rules.len()))?;
                let scenario = CallScenario {
                    views: BeforeAfter::from_fn(|side| {
                        if side == version { own_view } else { other_view }
                    }),
                    calls: BeforeAfter::from_fn(|side| self.remove_unbound(side, call)),
                    other_rules: &other_rules,
                    at: anchor.map(|_| at.unwrap_or_default()),
                };
                match self.compare_call(goal, &scenario)? {
                    CallOutcome::Same(new_steps) => steps.extend(new_steps),
                    CallOutcome::Differs(approver) => {
                        let arguments = Some(call.to_owned());
                        let example = ExampleCall { at, arguments, ..profile.to_example(interner) };
                        return Ok(Some((example, approver)));
                    }
                }
            }
        }
        if profile.is_fixed_principal(interner) {
            return Ok(None);
        }
        for (name, value) in space.list_relevant_attributes(interner, attributes, self.budget)? {
            pending.push_back((profile.with_attribute(name, &value), *has_added_grant));
        }
        for step in to_sorted_set(steps) {
            let other_side = &sides[!version];
            let members = match (step, &neighbours) {
                // The anchor stands for a grant that is effective in the example.
                (ExtensionStep::Supersede(key), _)
                    if anchor.is_some_and(|a| (version, a.id) == key) =>
                {
                    continue;
                }
                (ExtensionStep::Supersede((side, id)), _) => sides[side].find_all_superseders(id),
                (ExtensionStep::AddGrant, _) if *has_added_grant => continue,
                (ExtensionStep::AddGrant, None) => other_side.members.iter().collect(),
                (ExtensionStep::AddGrant, Some(keys)) => (keys.iter())
                    .filter(|(side, _)| *side != version)
                    .flat_map(|(_, id)| other_side.iter_members(*id))
                    .collect(),
            };
            let has_added_grant = *has_added_grant || step == ExtensionStep::AddGrant;
            self.budget.consume_steps(members.len())?;
            for member in members.into_iter().filter(|m| profile.is_compatible(&m.profile)) {
                self.budget.consume_steps(30)?;
                pending.push_back((profile.merge_with(&member.profile), has_added_grant));
            }
        }
        Ok(None)
    }

    /// Returns the other side's rules that select the caller, and that the goal's labels trigger.
    fn select_other_rules(
        &mut self,
        goal: SearchGoal<'a>,
        view: &CallerView,
    ) -> Result<Vec<&'a FlowRule>, BudgetExceeded> {
        let (rules, capability) =
            (self.interner.rules[!goal.version], self.scope.capability[!goal.version]);
        self.budget.consume_steps(300 + rules.capabilities[capability].flow_rules.len())?;
        let labels = goal.rule.map_or_default(|rule| rule.labels.as_slice());
        let selected =
            rules.select_flow_rules(&view.caller, capability).map(|id| &rules.flow_rules[id]);
        Ok(selected.filter(|rule| contains_labels(labels, &rule.labels)).collect())
    }

    fn is_bound(&self, version: PolicyVersion, condition: &Condition) -> bool {
        !self.scope.unbound[version].contains(&condition.parameter)
    }

    fn remove_unbound<'c>(&self, version: PolicyVersion, call: &SampleCall<'c>) -> SampleCall<'c> {
        let unbound = &self.scope.unbound[version];
        let bound = call.0.iter().filter(|(name, _)| !unbound.iter().any(|other| other == name));
        SampleCall(bound.cloned().collect())
    }

    fn compare_call(
        &mut self,
        goal: SearchGoal<'a>,
        scenario: &CallScenario<'_, 'a>,
    ) -> Result<CallOutcome, BudgetExceeded> {
        let (CallScenario { views, calls, .. }, version) = (scenario, goal.version);
        let applies = |rule: &FlowRule, side: PolicyVersion| {
            !rule.exempts_call(&views[side].caller, &calls[side])
        };
        if goal.rule.is_some_and(|rule| !applies(rule, version)) {
            return Ok(CallOutcome::Same(Vec::new()));
        }
        let other_rules = scenario.other_rules.iter().copied();
        let other_rules: Vec<_> = other_rules.filter(|rule| applies(rule, !version)).collect();
        let outcome = self.compare_requirements(goal, &other_rules, &[])?;
        let (CallOutcome::Differs(_), Some(at)) = (&outcome, scenario.at) else {
            return Ok(outcome);
        };
        let decide = |side: PolicyVersion| {
            let (CallerView { caller, grants }, call) =
                (views[side], AccessOperation::Call(&calls[side]));
            let decision = self.sides[side].rules.decide_with_grants(
                grants.clone(),
                caller,
                self.scope.capability[side],
                call,
                at,
            );
            decision.map_err(|denial| plan_steps(side, denial))
        };
        match decide(version).and_then(|_| decide(!version)) {
            Ok(decision) => self.compare_requirements(goal, &other_rules, &decision.grants),
            Err(steps) => Ok(CallOutcome::Same(steps)),
        }
    }

    /// Compares what the goal's rule requires with what the other side's rules and grants require.
    fn compare_requirements(
        &mut self,
        goal: SearchGoal<'a>,
        other_rules: &[&'a FlowRule],
        other_grants: &[Id<Grant>],
    ) -> Result<CallOutcome, BudgetExceeded> {
        let (interner, other_version) = (self.interner, !goal.version);
        let grants = &interner.rules[other_version].grants;
        let has_effect = |effect: FlowEffect| other_rules.iter().any(|rule| rule.effect == effect);
        let supersede_grants = |is_preserving: fn(&Grant) -> bool| {
            let ids = other_grants.iter().filter(|id| is_preserving(&grants[**id]));
            Vec::from_iter(ids.map(|id| ExtensionStep::Supersede((other_version, *id))))
        };
        let approvers = match goal.rule.map(|rule| &rule.effect) {
            _ if has_effect(FlowEffect::Deny) => return Ok(CallOutcome::Same(Vec::new())),
            None | Some(FlowEffect::Deny) => return Ok(CallOutcome::Differs(None)),
            Some(FlowEffect::Confirm) => {
                let steps = supersede_grants(|grant| grant.requires_confirmation);
                let is_preserved = has_effect(FlowEffect::Confirm) || !steps.is_empty();
                return Ok(if is_preserved {
                    CallOutcome::Same(steps)
                } else {
                    CallOutcome::Differs(None)
                });
            }
            Some(FlowEffect::Approve(approvers)) => approvers.as_slice(),
        };
        let required = (other_grants.iter().map(|id| &*grants[*id].approvers))
            .filter(|approvers| !approvers.is_empty())
            .chain(other_rules.iter().copied().filter_map(FlowRule::get_approvers));
        let required = to_sorted_set(required);
        if required.is_empty() {
            return Ok(CallOutcome::Differs(None));
        }
        let approver = match self.approver_cache.entry((goal.version, approvers, required)) {
            Entry::Occupied(occupied) => occupied.into_mut(),
            Entry::Vacant(vacant) => {
                let required = &vacant.key().2;
                let found = find_exclusive_member(
                    interner,
                    other_version,
                    required,
                    approvers,
                    self.budget,
                )?;
                vacant.insert(found.map(|profile| profile.to_example(interner)))
            }
        };
        Ok(match approver.clone() {
            None => CallOutcome::Same(supersede_grants(Grant::requires_approval)),
            approver => CallOutcome::Differs(approver),
        })
    }
}

/// One call by one principal, as each side reads it.
struct CallScenario<'c, 'a> {
    views: BeforeAfter<&'c CallerView>,
    calls: BeforeAfter<SampleCall<'c>>,
    /// The other side's rules that apply unless an exception holds.
    other_rules: &'c [&'a FlowRule],
    /// The time at which grants decide the call. `None` if grants are ignored.
    at: Option<jiff::Timestamp>,
}

/// Returns the steps that could remove `denial` of the side `version`.
fn plan_steps(version: PolicyVersion, denial: DenialReason) -> Vec<ExtensionStep> {
    match denial {
        DenialReason::NoGrant
        | DenialReason::NotYetActive(_)
        | DenialReason::NoLongerActive(_)
        | DenialReason::ConditionFails(..) => vec![ExtensionStep::AddGrant],
        _ => denial
            .iter_blocking_grants()
            .map(|id| ExtensionStep::Supersede((version, id)))
            .collect(),
    }
}
