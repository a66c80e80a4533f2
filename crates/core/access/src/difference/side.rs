//! One side's grants for one capability, expanded into the minimal principals that each selects.

use foldhash::{HashMap, HashSet};

use super::interner::{GrantFingerprint, GrantInterner};
use super::profile::PrincipalProfile;
use super::symmetry::{MemberClass, compute_classes, select_representatives};
use super::{BeforeAfter, BudgetExceeded, PolicyVersion, WorkBudget};
use crate::{AccessRules, Capability, Grant, Id, RateLimit, ValidityPeriod};

/// A grant, and one minimal principal that it selects.
pub(super) struct GrantMember<'a> {
    pub(super) version: PolicyVersion,
    pub(super) id: Id<Grant>,
    pub(super) grant: &'a Grant,
    pub(super) account: &'a str,
    pub(super) account_limits: &'a [RateLimit],
    pub(super) profile: PrincipalProfile<'a>,
    counterpart: CounterpartMatch,
    /// The only account that the other side could allow for any extension of this principal.
    pub(super) pinned_account: Option<&'a str>,
    pub(super) class: Option<MemberClass>,
    pub(super) is_fixed_principal: bool,
    pub(super) fingerprint: GrantFingerprint,
}

/// Whether the other side has an equivalent grant for a member's principal.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CounterpartMatch {
    None,
    ExceptConstraints,
    Exact,
}

impl GrantMember<'_> {
    pub(super) fn is_changed(&self) -> bool {
        self.counterpart != CounterpartMatch::Exact
    }

    pub(super) fn has_changed_terms(&self) -> bool {
        self.counterpart == CounterpartMatch::None
    }

    /// Returns whether the other side could allow `account` for a principal that this member
    /// selects.
    pub(super) fn permits_account(&self, account: &str) -> bool {
        self.pinned_account.is_none_or(|pinned| pinned == account)
    }
}

pub(super) struct PolicySide<'a> {
    pub(super) rules: &'a AccessRules,
    pub(super) capability: Option<Id<Capability>>,
    pub(super) members: Vec<GrantMember<'a>>,
    /// The direct superseders of each grant.
    superseders: HashMap<Id<Grant>, Vec<Id<Grant>>>,
}

impl<'a> PolicySide<'a> {
    pub(super) fn build_pair(
        interner: &GrantInterner<'a>,
        capability: BeforeAfter<Option<Id<Capability>>>,
        fingerprints: &BeforeAfter<Vec<GrantFingerprint>>,
        budget: &mut WorkBudget,
    ) -> Result<BeforeAfter<Self>, BudgetExceeded> {
        let mut build_side = |version| {
            Self::new(
                interner.rules[version],
                version,
                capability[version],
                &fingerprints[version],
                budget,
            )
        };
        let (mut before, mut after) =
            (build_side(PolicyVersion::Before)?, build_side(PolicyVersion::After)?);
        before.find_counterparts(&after);
        after.find_counterparts(&before);
        let mut sides = BeforeAfter { before, after };
        for (version, member_index, class) in compute_classes(interner, &sides) {
            if let Some(member) = sides.get_mut(version).members.get_mut(member_index) {
                member.class = Some(class);
            }
        }
        Ok(sides)
    }

    fn new(
        rules: &'a AccessRules,
        version: PolicyVersion,
        capability: Option<Id<Capability>>,
        fingerprints: &[GrantFingerprint],
        budget: &mut WorkBudget,
    ) -> Result<Self, BudgetExceeded> {
        let mut side =
            Self { rules, capability, members: Vec::new(), superseders: HashMap::default() };
        let Some(capability) = capability else { return Ok(side) };
        for &fingerprint in fingerprints {
            let (id, grant) = (fingerprint.grant, &rules.grants[fingerprint.grant]);
            let account = &rules.accounts[grant.get_account(capability)];
            for superseded_id in &grant.supersedes {
                side.superseders.entry(*superseded_id).or_default().push(id);
            }
            for selector in rules.iter_selectors(grant).filter(|s| rules.is_satisfiable(s)) {
                let issuer = &rules.issuers[selector.issuer()];
                let profiles = match &issuer.fixed_principal {
                    Some(fixed_principal) => {
                        vec![PrincipalProfile::from_fixed_principal(&issuer.name, fixed_principal)]
                    }
                    None => PrincipalProfile::from_issuer(&issuer.name)
                        .expand_for_selector(selector, budget)?,
                };
                side.members.extend(profiles.into_iter().map(|profile| GrantMember {
                    version,
                    id,
                    grant,
                    account: &account.name,
                    account_limits: &account.limits,
                    profile,
                    counterpart: CounterpartMatch::None,
                    pinned_account: None,
                    class: None,
                    is_fixed_principal: issuer.fixed_principal.is_some(),
                    fingerprint,
                }));
            }
        }
        Ok(side)
    }

    fn find_counterparts(&mut self, other: &Self) {
        let (mut counterparts, mut pinned_accounts) = (HashSet::default(), HashMap::default());
        for member in &other.members {
            let (principal_key, GrantFingerprint { terms, constraints, .. }) =
                ((&member.profile, member.is_fixed_principal), member.fingerprint);
            counterparts
                .extend([(principal_key, terms, None), (principal_key, terms, Some(constraints))]);
            if member.grant.conditions.is_empty() && other.is_always_effective(member.id) {
                pinned_accounts.insert(principal_key, member.account);
            }
        }
        for member in &mut self.members {
            let (principal_key, GrantFingerprint { terms, constraints, .. }) =
                ((&member.profile, member.is_fixed_principal), member.fingerprint);
            if counterparts.contains(&(principal_key, terms, Some(constraints))) {
                member.counterpart = CounterpartMatch::Exact;
            } else if counterparts.contains(&(principal_key, terms, None)) {
                member.counterpart = CounterpartMatch::ExceptConstraints;
            }
            member.pinned_account = pinned_accounts.get(&principal_key).copied();
        }
    }

    /// Returns whether the grant has no validity period and no superseder.
    pub(super) fn is_always_effective(&self, id: Id<Grant>) -> bool {
        self.rules.grants[id].period == ValidityPeriod::default() && !self.is_supersedable(id)
    }

    pub(super) fn is_supersedable(&self, id: Id<Grant>) -> bool {
        self.superseders.contains_key(&id)
    }

    /// Returns representative members of the grants that supersede `id`, directly or transitively.
    pub(super) fn find_superseders(&self, id: Id<Grant>) -> Vec<&GrantMember<'a>> {
        let members = self.find_all_superseders(id).into_iter();
        select_representatives(members, |_, class| class.effect_index).collect()
    }

    /// Iterates over the members of the grant `id`.
    pub(super) fn iter_members(&self, id: Id<Grant>) -> impl Iterator<Item = &GrantMember<'a>> {
        let first_index = self.members.partition_point(|member| member.id < id);
        self.members.iter().skip(first_index).take_while(move |member| member.id == id)
    }

    /// Returns every member of the grants that supersede `id`, directly or transitively.
    pub(super) fn find_all_superseders(&self, id: Id<Grant>) -> Vec<&GrantMember<'a>> {
        let (mut seen, mut pending, mut members) = (HashSet::default(), vec![id], Vec::new());
        while let Some(superseded_id) = pending.pop() {
            for &superseder_id in self
                .superseders
                .get(&superseded_id)
                .into_iter()
                .flatten()
                .filter(|id| seen.insert(**id))
            {
                members.extend(self.iter_members(superseder_id));
                pending.push(superseder_id);
            }
        }
        members
    }
}
