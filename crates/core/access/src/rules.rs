//! The rules that the decision reads, and their indexes.

use std::num::NonZeroU128;

use foldhash::HashMap;
use jiff::Timestamp;
use smallvec::SmallVec;

use crate::multimap::Multimap;
use crate::selector::{AudienceIndex, to_sorted_set};
use crate::{Attributes, Audience, Condition, FlowRule, Id, IdTable, PrincipalIdentity, Selector};

/// The declared rules of a policy. Every `Id` in the rules indexes one of these tables.
#[derive(Debug, Default)]
pub struct RuleDeclarations {
    pub issuers: IdTable<Issuer>,
    pub audiences: IdTable<Audience>,
    pub capabilities: IdTable<Capability>,
    pub accounts: IdTable<Account>,
    pub grants: IdTable<Grant>,
    pub flow_rules: IdTable<FlowRule>,
    /// The audiences whose members may publish a policy.
    pub publishers: Vec<Id<Audience>>,
    /// The audiences whose members may use the console.
    pub administrators: Vec<Id<Audience>>,
}

#[derive(Debug)]
pub struct Issuer {
    pub name: String,
    /// The attributes that a principal must have.
    pub require: Attributes,
    /// Each suspended subject, with its index in the list.
    pub suspended: HashMap<String, usize>,
    /// The only principal of a static-key or local issuer.
    pub fixed_principal: Option<PrincipalIdentity>,
}

#[derive(Debug, Default)]
pub struct Capability {
    pub is_realized: bool,
    /// Each set of parameters that some tool leaves unbound, so that conditions on them hold.
    pub unbound: Vec<Vec<String>>,
    /// The flow rules that name the capability, in declaration order.
    pub flow_rules: Vec<Id<FlowRule>>,
}

#[derive(Debug)]
pub struct Account {
    pub name: String,
    pub disabled: bool,
    pub limits: Vec<RateLimit>,
}

#[derive(Debug)]
pub struct Grant {
    /// Sorted and unique. The grant selects the members of any of them.
    pub audiences: SmallVec<Id<Audience>, 2>,
    /// Sorted and unique.
    pub capabilities: Box<[Id<Capability>]>,
    /// The account of every capability that is not in `capability_accounts`.
    pub default_account: Id<Account>,
    /// Sorted by capability. Empty unless the account depends on the upstream.
    pub capability_accounts: Box<[(Id<Capability>, Id<Account>)]>,
    pub limits: Box<[RateLimit]>,
    pub counter: CounterIdentity,
    pub conditions: Box<[Condition]>,
    /// The audiences that can approve a call, sorted and unique. Empty if no approval is required.
    pub approvers: Box<[Id<Audience>]>,
    pub requires_confirmation: bool,
    pub period: ValidityPeriod,
    pub supersedes: Box<[Id<Grant>]>,
}

/// Identifies a grant's counters across policy versions. It is the default for a grant without
/// limits.
#[derive(Clone, Copy, Debug, Default)]
pub struct CounterIdentity {
    pub key: u128,
    /// The key whose count these counters start from.
    pub predecessor: Option<NonZeroU128>,
}

impl CounterIdentity {
    /// Returns whether the calls that were counted under `previous` still count under this
    /// identity.
    pub(crate) fn continues_from(self, previous: Self) -> bool {
        self.key == previous.key || self.predecessor.is_some_and(|key| key.get() == previous.key)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RateLimit {
    pub calls: u64,
    pub seconds: u64,
}

impl RateLimit {
    /// Returns whether every call sequence within this limit is also within `other`.
    pub fn implies_limit(self, other: Self) -> bool {
        self.calls.saturating_mul(other.seconds.div_ceil(self.seconds.max(1))) <= other.calls
    }
}

/// A half-open time interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ValidityPeriod {
    pub from: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl ValidityPeriod {
    pub fn contains(self, now: Timestamp) -> bool {
        !self.starts_after(now) && self.until.is_none_or(|until| now < until)
    }

    pub fn starts_after(self, now: Timestamp) -> bool {
        self.from.is_some_and(|from| now < from)
    }

    pub(crate) fn overlaps_period(self, other: Self) -> bool {
        self.from.max(other.from).is_none_or(|start| self.contains(start) && other.contains(start))
    }
}

impl Grant {
    /// Returns the account that calls of `capability` run as.
    pub fn get_account(&self, capability: Id<Capability>) -> Id<Account> {
        let index = self.capability_accounts.binary_search_by_key(&capability, |(id, _)| *id);
        let entry = index.ok().and_then(|index| self.capability_accounts.get(index));
        entry.map_or(self.default_account, |(_, account)| *account)
    }

    pub fn selects_caller(&self, caller: &Caller) -> bool {
        self.audiences.iter().any(|id| caller.is_in(*id))
    }

    /// Returns whether ignoring this grant could widen a caller's access.
    pub fn is_restrictive(&self) -> bool {
        self.has_constraints() || !self.supersedes.is_empty()
    }

    /// Returns whether the grant has a rate limit, or requires an approval or a confirmation.
    pub(crate) fn has_constraints(&self) -> bool {
        !self.limits.is_empty() || self.requires_approval() || self.requires_confirmation
    }

    pub fn requires_approval(&self) -> bool {
        !self.approvers.is_empty()
    }

    pub fn covers_capability(&self, capability: Id<Capability>) -> bool {
        self.capabilities.binary_search(&capability).is_ok()
    }
}

/// An admitted principal, with precomputed audience memberships.
#[derive(Clone, Debug)]
pub struct Caller {
    issuer: Id<Issuer>,
    principal: PrincipalIdentity,
    pub(crate) audiences: Vec<Id<Audience>>,
    pub(crate) suspended: Option<usize>,
    /// The sorted capabilities of the caller's OAuth scope, or `None` if unrestricted.
    scope: Option<Vec<Id<Capability>>>,
}

impl Caller {
    pub fn issuer(&self) -> Id<Issuer> {
        self.issuer
    }

    pub fn principal(&self) -> &PrincipalIdentity {
        &self.principal
    }

    pub fn is_in(&self, audience: Id<Audience>) -> bool {
        self.audiences.binary_search(&audience).is_ok()
    }

    pub fn is_suspended(&self) -> bool {
        self.suspended.is_some()
    }

    /// Restricts the caller to the intersection of its current scope and `scope`.
    pub fn restrict_scope(&mut self, scope: impl IntoIterator<Item = Id<Capability>>) {
        self.scope = Some(to_sorted_set(scope.into_iter().filter(|id| self.has_in_scope(*id))));
    }

    pub(crate) fn has_in_scope(&self, capability: Id<Capability>) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.binary_search(&capability).is_ok())
    }

    /// Returns whether the caller may approve, publish or administer as a member of `audiences`. A
    /// scoped caller may not.
    pub fn can_act_for(&self, audiences: &[Id<Audience>]) -> bool {
        !self.is_suspended() && self.scope.is_none() && audiences.iter().any(|id| self.is_in(*id))
    }
}

/// Grant ids in declaration order. A caller rarely has more than four for one capability.
pub type GrantIds = SmallVec<Id<Grant>, 4>;

/// The declarations, with the indexes that the decision uses.
#[derive(Debug)]
pub struct AccessRules {
    declared: RuleDeclarations,
    audience_index: AudienceIndex,
    by_capability: IdTable<Capability, Vec<Id<Grant>>>,
    by_audience: Multimap<(Id<Capability>, Id<Audience>), Id<Grant>>,
    dates: Vec<Timestamp>,
}

impl AccessRules {
    pub fn new(declared: RuleDeclarations) -> Self {
        let mut by_capability: IdTable<_, _> =
            declared.capabilities.as_slice().iter().map(|_| Vec::new()).collect();
        let mut pairs = Vec::new();
        for (id, grant) in declared.grants.iter_entries() {
            for &capability in &grant.capabilities {
                for &audience in &grant.audiences {
                    pairs.push(((capability, audience), id));
                }
                if let Some(grants) = by_capability.get_mut(capability) {
                    grants.push(id);
                }
            }
        }
        let by_audience = Multimap::from_pairs(pairs);
        let periods = declared.grants.as_slice().iter().map(|grant| grant.period);
        let dates = to_sorted_set(periods.flat_map(|period| [period.from, period.until]).flatten());
        let audience_index = AudienceIndex::new(&declared.audiences);
        Self { declared, audience_index, by_capability, by_audience, dates }
    }

    /// Returns the caller for `principal`, or `None` if an attribute that the issuer requires is
    /// missing.
    pub fn admit_caller(&self, issuer: Id<Issuer>, principal: PrincipalIdentity) -> Option<Caller> {
        let Issuer { require, suspended, .. } = &self.issuers[issuer];
        let is_admitted = require.iter_unmet(&principal.attributes).next().is_none();
        is_admitted.then(|| Caller {
            issuer,
            audiences: self.audience_index.find_audiences(&self.audiences, issuer, &principal),
            suspended: suspended.get(&principal.subject).copied(),
            scope: None,
            principal,
        })
    }

    pub fn get_grants(&self, capability: Id<Capability>) -> &[Id<Grant>] {
        &self.by_capability[capability]
    }

    /// Returns the grants of `capability` that select `caller`, ignoring dates and conditions.
    pub fn select_grants(&self, caller: &Caller, capability: Id<Capability>) -> GrantIds {
        let capability_grants = self.get_grants(capability);
        // Iterate over the shorter list, so that neither many grants nor many groups slow down a
        // call.
        if capability_grants.len() <= caller.audiences.len() {
            return capability_grants
                .iter()
                .copied()
                .filter(|id| self.grants[*id].selects_caller(caller))
                .collect();
        }
        let mut selected_grants = GrantIds::new();
        for &audience in &caller.audiences {
            let grants = self.by_audience.get_values((capability, audience));
            if !grants.is_empty() {
                selected_grants.extend(grants);
            }
        }
        selected_grants.sort_unstable();
        selected_grants.dedup();
        selected_grants
    }

    /// Iterates over the selectors of every audience of `grant`.
    pub fn iter_selectors<'a>(&'a self, grant: &'a Grant) -> impl Iterator<Item = &'a Selector> {
        grant.audiences.iter().flat_map(|id| &self.audiences[*id].0)
    }

    pub(crate) fn count_selected_grants(
        &self,
        caller: &Caller,
        capability: Id<Capability>,
    ) -> usize {
        caller.audiences.iter().map(|id| self.by_audience.get_values((capability, *id)).len()).sum()
    }

    /// Returns the first instant after `now` at which a grant starts or ends.
    pub fn find_next_date(&self, now: Timestamp) -> Option<Timestamp> {
        self.dates.get(self.dates.partition_point(|date| *date <= now)).copied()
    }
}

impl std::ops::Deref for AccessRules {
    type Target = RuleDeclarations;

    fn deref(&self) -> &RuleDeclarations {
        &self.declared
    }
}
