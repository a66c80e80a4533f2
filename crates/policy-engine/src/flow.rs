//! Linked flow rules, and the labels of a policy.

use std::time::Duration;

use mcpizer_access::{self as access, Id};
use mcpizer_policy::SourceLocation;

use crate::compiled_policy::CompiledPolicy;
use crate::reason::{PolicyLocation, ReasonCode};

/// A linked entry of `flows`.
#[derive(Debug)]
pub struct FlowRule {
    pub id: Box<str>,
    pub location: PolicyLocation,
    /// The labels that make the rule apply, sorted.
    pub after: Box<[String]>,
    /// Each exception in policy syntax.
    pub unless: Box<[String]>,
    pub(crate) handle: Id<access::FlowRule>,
    /// The code of a call that the rule applies to, until the rule is satisfied.
    pub(crate) code: ReasonCode,
    /// The location of `confirm` or `approval`, or else of the rule.
    pub(crate) effect_location: PolicyLocation,
    /// The location of each entry of `unless`.
    pub(crate) exception_sources: Box<[SourceLocation]>,
}

impl CompiledPolicy {
    /// Returns the flow rules in declaration order.
    pub fn list_flow_rules(&self) -> &[FlowRule] {
        self.flow_rules.as_slice()
    }

    /// Returns how long a context keeps its labels after its last call.
    pub fn get_label_ttl(&self) -> Duration {
        self.label_ttl.to_duration()
    }

    /// Returns whether any capability adds a label.
    pub fn has_labels(&self) -> bool {
        !self.labels.is_empty()
    }

    /// Returns whether any capability adds `label`.
    pub fn has_label(&self, label: &str) -> bool {
        self.labels.contains(label)
    }

    /// Returns whether any grant or flow rule requires confirmation.
    pub fn has_confirmations(&self) -> bool {
        self.rules.grants.as_slice().iter().any(|grant| grant.requires_confirmation)
            || self.list_flow_rules().iter().any(|r| r.code == ReasonCode::ConfirmationRequired)
    }

    /// Iterates over the location and the approvers of each `approval`, in grants and then in flow
    /// rules.
    pub(crate) fn iter_approvals(
        &self,
    ) -> impl Iterator<Item = (&PolicyLocation, &[Id<access::Audience>])> {
        let grants = self.grants.iter_entries().filter_map(|(id, grant)| {
            Some((grant.details.approval_location.as_deref()?, &*self.rules.grants[id].approvers))
        });
        grants.chain(self.flow_rules.iter_entries().filter_map(|(id, rule)| {
            Some((&rule.effect_location, self.rules.flow_rules[id].get_approvers()?))
        }))
    }
}
