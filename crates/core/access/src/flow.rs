//! Flow rules, which restrict the calls that grants allow by the labels of the caller's context.

use crate::{
    AccessRules, ArgumentSource, Audience, Caller, Capability, Condition, ConditionResult, Grant,
    Id,
};

#[derive(Debug)]
pub struct FlowRule {
    /// Sorted and unique. `None` selects every principal.
    pub audiences: Option<Vec<Id<Audience>>>,
    /// Sorted and unique.
    pub capabilities: Vec<Id<Capability>>,
    /// The labels that the context must all hold. Sorted and unique.
    pub labels: Vec<String>,
    /// The rule does not apply to a call that satisfies all conditions of one exception.
    pub exceptions: Vec<Vec<Condition>>,
    pub effect: FlowEffect,
}

/// What a flow rule requires of a call that it applies to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FlowEffect {
    Deny,
    Confirm,
    /// Contains the audiences that can approve the call, sorted and unique.
    Approve(Vec<Id<Audience>>),
}

impl FlowRule {
    pub fn selects_caller(&self, caller: &Caller) -> bool {
        self.audiences.as_ref().is_none_or(|ids| ids.iter().any(|id| caller.is_in(*id)))
    }

    /// Returns whether an exception holds. An indeterminate or ambiguous condition exempts nothing.
    pub fn exempts_call(&self, caller: &Caller, arguments: &dyn ArgumentSource) -> bool {
        let attributes = &caller.principal().attributes;
        self.exceptions.iter().any(|conditions| {
            conditions.iter().all(|condition| {
                condition.evaluate_arguments(arguments, attributes) == ConditionResult::Holds
            })
        })
    }

    /// Returns whether an exception tests only parameters in `unbound`, and so holds for every call.
    pub fn exempts_every_call(&self, unbound: &[String]) -> bool {
        (self.exceptions.iter())
            .any(|conditions| conditions.iter().all(|c| unbound.contains(&c.parameter)))
    }

    /// Iterates over the conditions of all exceptions.
    pub fn iter_conditions(&self) -> impl Iterator<Item = &Condition> {
        self.exceptions.iter().flatten()
    }

    /// Returns the audiences that can approve a call, or `None` if the rule requires no approval.
    pub fn get_approvers(&self) -> Option<&[Id<Audience>]> {
        if let FlowEffect::Approve(approvers) = &self.effect { Some(approvers) } else { None }
    }
}

/// Returns whether `context_labels` contains every one of `required_labels`.
pub fn contains_labels(context_labels: &[impl AsRef<str>], required_labels: &[String]) -> bool {
    required_labels.iter().all(|label| context_labels.iter().any(|other| other.as_ref() == label))
}

impl AccessRules {
    /// Iterates over the approvers of each of `grants` and `flow_rules` that requires approval.
    pub fn iter_approvers(
        &self,
        grants: &[Id<Grant>],
        flow_rules: &[Id<FlowRule>],
    ) -> impl Iterator<Item = &[Id<Audience>]> {
        let grants = grants.iter().map(|id| &*self.grants[*id].approvers);
        (grants.filter(|approvers| !approvers.is_empty()))
            .chain(flow_rules.iter().filter_map(|id| self.flow_rules[*id].get_approvers()))
    }

    /// Iterates over the flow rules of `capability` that select `caller`, in declaration order.
    pub fn select_flow_rules(
        &self,
        caller: &Caller,
        capability: Id<Capability>,
    ) -> impl Iterator<Item = Id<FlowRule>> {
        let ids = self.capabilities[capability].flow_rules.iter().copied();
        ids.filter(move |id| self.flow_rules[*id].selects_caller(caller))
    }

    /// Iterates over the flow rules that apply to a call if its context holds their labels.
    pub fn match_flow_rules(
        &self,
        caller: &Caller,
        capability: Id<Capability>,
        arguments: &dyn ArgumentSource,
    ) -> impl Iterator<Item = Id<FlowRule>> {
        self.select_flow_rules(caller, capability)
            .filter(move |id| !self.flow_rules[*id].exempts_call(caller, arguments))
    }
}
