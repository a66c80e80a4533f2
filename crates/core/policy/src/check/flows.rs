//! Validates the references in `flows`, and the labels that rules and tests name.

use foldhash::HashSet;

use super::PolicyChecker;
use super::audit::collect_declared_keys;
use super::principals::collect_unique_issuers;
use super::registry::{IdRegistry, is_readable};
use crate::diagnostic::{Diagnostic, DiagnosticCode};
use crate::document::{FlowRule, Grantee, Issuer};
use crate::formatting::Quoted;

impl<'p> PolicyChecker<'p, '_> {
    pub(super) fn check_flows(&mut self) {
        let policy = self.policy;
        // Building the registry reports duplicate ids.
        IdRegistry::new("flow rule", &policy.flows, self.report);
        for rule in policy.flows.iter() {
            self.check_flow_rule(rule);
        }
        // A rule without `to` spans all issuers, and its exception fails where one lacks the
        // attribute.
        let unscoped_rules = policy.flows.iter().filter(|rule| rule.to.is_empty());
        let exceptions = unscoped_rules.flat_map(|rule| rule.unless.iter());
        let conditions = exceptions.flat_map(|exception| exception.iter());
        self.check_declared_names(
            conditions.filter_map(|(_, condition)| condition.attribute.as_deref()),
            collect_declared_keys(&policy.principals.issuers, |issuer| &issuer.attributes),
            (DiagnosticCode::AttributeNotDeclared, "issuer", "attribute"),
        );
        self.check_labels();
    }

    fn check_flow_rule(&mut self, rule: &'p FlowRule) {
        let issuers =
            collect_unique_issuers(rule.to.iter().flat_map(|to| self.check_rule_target(to)));
        for exception in rule.unless.iter() {
            self.check_condition_attributes(exception, &issuers);
        }
        for name in rule.capabilities.iter() {
            let code = DiagnosticCode::UnknownReference;
            let Some(capability) = self.capabilities.resolve_id(name, code, self.report) else {
                continue;
            };
            for exception in rule.unless.iter() {
                self.check_conditions(exception, &rule.unless.location, capability);
            }
        }
        for approver in rule.approval.iter().flat_map(|approval| approval.by.iter()) {
            self.check_grantee(approver);
        }
    }

    /// Validates an entry of a rule's `to`, and returns the issuers whose principals it selects.
    fn check_rule_target(&mut self, target: &'p Grantee) -> Vec<&'p Issuer> {
        match target {
            Grantee::Selector(selector) => Vec::from_iter(self.check_selector_references(selector)),
            Grantee::Group(_) => self.check_grantee(target),
        }
    }

    /// Reports the labels that no capability adds. A rule with a misspelled label would never apply.
    fn check_labels(&mut self) {
        let policy = self.policy;
        let capabilities = &policy.capabilities;
        let is_parsed = is_readable(capabilities)
            && capabilities.iter().all(|entry| entry.id.is_valid() && entry.labels.is_valid());
        if !is_parsed {
            return;
        }
        let added_labels = capabilities.iter().flat_map(|capability| capability.labels.iter());
        let added_labels: HashSet<_> = added_labels.map(|label| label.as_str()).collect();
        let used_labels = (policy.flows.iter().flat_map(|rule| rule.after.iter()))
            .chain(policy.tests.iter().flat_map(|test| test.labels.iter()));
        for label in
            used_labels.filter(|label| label.is_valid() && !added_labels.contains(label.as_str()))
        {
            let suggestion =
                self.report.suggester.find_closest(label, added_labels.iter().copied());
            let message = format!("no capability adds the label {}", Quoted(label));
            self.report.add_diagnostic(
                Diagnostic::new(DiagnosticCode::UnknownLabel, &label.location, message)
                    .with_hint("add the label to the `labels` of a capability")
                    .with_suggestion(suggestion),
            );
        }
    }
}
