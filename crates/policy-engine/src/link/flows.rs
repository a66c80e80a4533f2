//! Links flow rules: their audiences, capabilities and exceptions.

use std::collections::BTreeSet;

use mcpizer_access::{self as access, Condition, FlowEffect, Id};
use mcpizer_policy::{self as document, Label, MemoryError, Spanned};

use super::PolicyLinker;
use super::grants::GrantScope;
use crate::flow::FlowRule;
use crate::reason::ReasonCode;

impl PolicyLinker<'_> {
    pub(super) fn link_flow_rule(
        &mut self,
        rule: &Spanned<document::FlowRule>,
        scope: &mut GrantScope,
    ) -> Result<FlowRule, MemoryError> {
        self.reserve_covered_capabilities(&rule.capabilities)?;
        let (effect, code, effect_source) = match &rule.approval {
            Some(approval) => (
                FlowEffect::Approve(self.link_audiences(&approval.by, scope)),
                ReasonCode::ApprovalRequired,
                &approval.location,
            ),
            None if rule.confirm.value => {
                (FlowEffect::Confirm, ReasonCode::ConfirmationRequired, &rule.confirm.location)
            }
            None => (FlowEffect::Deny, ReasonCode::FlowDenied, &rule.location),
        };
        let exceptions: Vec<_> =
            rule.unless.iter().filter_map(|exception| self.link_conditions(exception)).collect();
        let unless = exceptions.iter().map(|conditions| format_exception(conditions)).collect();
        let (capabilities, labels) = (self.list_guarded_partitions(rule), sort_labels(&rule.after));
        let audiences = (!rule.to.is_empty()).then(|| self.link_audiences(&rule.to, scope));
        let handle = self.declared.flow_rules.push(access::FlowRule {
            audiences,
            capabilities: capabilities.iter().copied().collect(),
            labels: labels.to_vec(),
            exceptions,
            effect,
        });
        for id in capabilities {
            if let Some(capability) = self.declared.capabilities.get_mut(id) {
                capability.flow_rules.push(handle);
            }
        }
        Ok(FlowRule {
            id: rule.id.as_str().into(),
            location: self.build_location(&rule.location),
            after: labels,
            unless,
            handle,
            code,
            exception_sources: rule.unless.iter().map(|entry| entry.location.clone()).collect(),
            effect_location: self.build_location(effect_source),
        })
    }

    /// Returns every partition of each capability that `rule` names.
    fn list_guarded_partitions(
        &self,
        rule: &document::FlowRule,
    ) -> BTreeSet<Id<access::Capability>> {
        let ids = rule.capabilities.iter().filter_map(|name| self.find_capability(name));
        ids.flat_map(|id| self.routes.get_routes(id).iter().map(|r| r.partition).chain([id]))
            .collect()
    }
}

/// Returns `labels` sorted and without duplicates.
pub(super) fn sort_labels(labels: &[Spanned<Label>]) -> Box<[String]> {
    let labels: BTreeSet<_> = labels.iter().map(|label| label.as_str()).collect();
    labels.into_iter().map(str::to_owned).collect()
}

fn format_exception(conditions: &[Condition]) -> String {
    conditions.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
}
