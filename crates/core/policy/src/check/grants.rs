//! Validates the references in grants, `publishers` and `administrators`, duplicate limits, and
//! `supersedes` cycles.

use foldhash::{HashMap, HashSet};

use super::PolicyChecker;
use super::principals::collect_unique_issuers;
use crate::diagnostic::{Diagnostic, DiagnosticCode};
use crate::document::{
    Grant, GrantAccounts, Grantee, Issuer, Limit, MAX_EXPANDED_ENTRIES, Name, Upstream,
};
use crate::formatting::Quoted;
use crate::location::Spanned;

impl<'p> PolicyChecker<'p, '_> {
    pub(super) fn check_grants(&mut self) {
        self.check_expanded_size();
        for grant in self.policy.grants.iter() {
            let issuers =
                collect_unique_issuers(grant.to.iter().flat_map(|to| self.check_grantee(to)));
            self.check_condition_attributes(&grant.when, &issuers);
            for name in grant.capabilities.iter() {
                if let Some(capability) = self.capabilities.resolve_id(
                    name,
                    DiagnosticCode::UnknownCapabilityInGrant,
                    self.report,
                ) {
                    self.check_conditions(&grant.when, &grant.when.location, capability);
                }
            }
            self.check_grant_accounts(grant);
            self.check_limits(&grant.limits);
            for approver in grant.approval.iter().flat_map(|approval| approval.by.iter()) {
                self.check_grantee(approver);
            }
            for name in grant.supersedes.iter() {
                self.grants.resolve_id(name, DiagnosticCode::UnknownGrant, self.report);
            }
        }
        self.check_cycles();
    }

    pub(super) fn check_role_members(&mut self) {
        for member in self.policy.publishers.iter().chain(self.policy.administrators.iter()) {
            self.check_grantee(member);
        }
    }

    /// Limits the size of the compiled index, which has an entry for each grantee and capability of
    /// a grant, and for each upstream too if accounts are assigned by upstream.
    fn check_expanded_size(&mut self) {
        let grants = &self.policy.grants;
        let has_account_map =
            grants.iter().any(|grant| matches!(grant.using.value, GrantAccounts::ByUpstream(_)));
        let count_upstreams = |name: &Spanned<Name>| {
            let mappings = self.capability_mappings.get(name.as_str()).filter(|_| has_account_map);
            mappings.map_or(1, |mappings| mappings.upstreams.len())
        };
        let counted_grants = grants.iter().filter(|grant| has_account_map || grant.to.len() > 1);
        let entry_count = counted_grants
            .map(|grant| {
                let capability_count: usize = grant.capabilities.iter().map(count_upstreams).sum();
                capability_count.saturating_mul(grant.to.len().max(1))
            })
            .fold(0, usize::saturating_add);
        if entry_count > MAX_EXPANDED_ENTRIES {
            let message = format!(
                "`grants` expands to {entry_count} combinations of grantee, capability and upstream, and the maximum is {MAX_EXPANDED_ENTRIES}"
            );
            self.report.add_violation(&grants.location, message);
            for name in grants.iter().flat_map(|grant| grant.capabilities.iter()) {
                name.location.mark_invalid();
            }
        }
    }

    /// Validates the references in `using`, and that a mapping covers every upstream of the grant.
    fn check_grant_accounts(&mut self, grant: &'p Grant) {
        const UNKNOWN_ACCOUNT: DiagnosticCode = DiagnosticCode::UnknownAccountInGrant;
        let accounts = match &grant.using.value {
            GrantAccounts::Single(account) => {
                self.accounts.resolve_id(account, UNKNOWN_ACCOUNT, self.report);
                return;
            }
            GrantAccounts::ByUpstream(accounts) => accounts,
        };
        for (upstream, account) in accounts.iter() {
            self.upstreams.resolve_id(upstream, DiagnosticCode::UnknownReference, self.report);
            self.accounts.resolve_id(account, UNKNOWN_ACCOUNT, self.report);
        }
        // A misspelled key may be the upstream that appears to be missing.
        if !accounts.iter().all(|(upstream, _)| upstream.is_valid()) {
            return;
        }
        let missing = self.iter_grant_upstreams(grant).filter(|(_, upstream, _)| {
            upstream.id.is_valid() && accounts.get(&upstream.id).is_none()
        });
        let missing: Vec<_> = missing.collect();
        for (_, upstream, capability) in missing {
            let upstream = Quoted(&upstream.id);
            let message = format!("`using` has no account for the upstream {upstream}");
            let code = DiagnosticCode::UpstreamAccountMissing;
            let reason = format!("{} is mapped in {upstream}", Quoted(capability));
            self.report.add_diagnostic(
                Diagnostic::new(code, &grant.using.location, message)
                    .with_related(&capability.location, reason)
                    .with_hint(
                        "add the upstream to `using`, or remove its capabilities from the grant",
                    ),
            );
        }
    }

    /// Iterates over the upstreams that map each capability of `grant`, with the upstream's index
    /// and the capability.
    pub(super) fn iter_grant_upstreams(
        &self,
        grant: &'p Grant,
    ) -> impl Iterator<Item = (usize, &'p Upstream, &'p Spanned<Name>)> {
        let upstreams = &self.policy.upstreams;
        grant.capabilities.iter().filter(|name| name.is_valid()).flat_map(move |name| {
            let mappings = self.capability_mappings.get(name.as_str());
            let indices = mappings.into_iter().flat_map(|mappings| &mappings.upstreams);
            indices.filter_map(move |&index| Some((index, &upstreams.get(index)?.value, name)))
        })
    }

    /// Validates a grantee, and returns the issuers whose principals it selects.
    pub(super) fn check_grantee(&mut self, grantee: &'p Grantee) -> Vec<&'p Issuer> {
        match grantee {
            Grantee::Selector(selector) => self.check_selector(selector).into_iter().collect(),
            Grantee::Group(name) => {
                let group = self.groups.resolve_id(name, DiagnosticCode::UnknownGroup, self.report);
                if group.is_some_and(|group| !group.members.is_valid()) {
                    name.location.mark_invalid();
                }
                self.group_issuers.get(name.as_str()).cloned().unwrap_or_default()
            }
        }
    }

    /// Reports limits with the same window, because they would share a counter.
    pub(super) fn check_limits(&mut self, limits: &[Spanned<Limit>]) {
        let mut seen = HashMap::default();
        for limit in limits.iter().filter(|limit| limit.is_valid()) {
            if let Some(other) = seen.insert(limit.per.to_duration(), &limit.location) {
                let message = format!("two limits have the window `{}`", limit.per);
                self.report.add_diagnostic(
                    Diagnostic::new(DiagnosticCode::DuplicateLimit, &limit.location, message)
                        .with_related(other, "the duplicate is here")
                        .with_hint("remove the limit with the higher `calls`"),
                );
            }
        }
    }

    /// Reports `supersedes` cycles. The depth-first search is iterative, because a chain may be as
    /// long as the policy.
    fn check_cycles(&mut self) {
        let (mut visited, mut on_path) = (HashSet::default(), HashSet::default());
        let mut path = Vec::new();
        for start in self.policy.grants.iter().filter(|grant| !grant.supersedes.is_empty()) {
            let mut next_grant = Some(&*start.value);
            loop {
                if let Some(grant @ Grant { id: Some(id), .. }) = next_grant.take()
                    && visited.insert(id.as_str())
                {
                    on_path.insert(id.as_str());
                    path.push((id.as_str(), grant.supersedes.iter()));
                }
                let Some((id, names)) = path.last_mut() else { break };
                match names.next() {
                    Some(name) if on_path.contains(name.as_str()) => self.report_cycle(id, name),
                    Some(name) => next_grant = self.grants.get(name).map(Box::as_ref),
                    None => {
                        on_path.remove(id);
                        path.pop();
                    }
                }
            }
        }
    }

    fn report_cycle(&mut self, id: &str, name: &Spanned<Name>) {
        let Some(other) = self.grants.get(name) else { return };
        let diagnostic = if id == name.as_str() {
            Diagnostic::new(
                DiagnosticCode::SupersedesCycle,
                &name.location,
                format!("the grant {} supersedes itself", Quoted(id)),
            )
        } else {
            let message =
                format!("the grants {} and {} supersede each other", Quoted(id), Quoted(name));
            Diagnostic::new(DiagnosticCode::SupersedesCycle, &name.location, message).with_related(
                &other.supersedes.location,
                "this reference completes the cycle, directly or transitively",
            )
        };
        self.report.add_diagnostic(diagnostic);
    }
}
