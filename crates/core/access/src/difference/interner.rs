//! Computes grant fingerprints, which are equal across the two sides only for equivalent grants.

use std::cell::OnceCell;
use std::hash::Hash;

use foldhash::{HashMap, HashSet};

use super::{BeforeAfter, PolicyVersion};
use crate::selector::to_sorted_set;
use crate::{
    AccessRules, Attributes, Audience, Capability, Condition, Grant, Id, IdTable, Issuer,
    RateLimit, ValidityPeriod,
};

/// The interned effect of a grant on a matching call, excluding its limits and approval.
pub(super) type TermsId = usize;

#[derive(Clone, Copy)]
pub(super) struct GrantFingerprint {
    pub(super) grant: Id<Grant>,
    audience: usize,
    pub(super) terms: TermsId,
    /// The interned limits, counter key, account limits, approvers and confirmation of the grant.
    pub(super) constraints: usize,
}

pub(super) fn has_equal_fingerprints(fingerprints: &BeforeAfter<Vec<GrantFingerprint>>) -> bool {
    let to_key_set =
        |version: PolicyVersion| {
            to_sorted_set(fingerprints[version].iter().map(|fingerprint| {
                (fingerprint.audience, fingerprint.terms, fingerprint.constraints)
            }))
        };
    to_key_set(PolicyVersion::Before) == to_key_set(PolicyVersion::After)
}

/// A value to intern. Equal ids imply equal keys, so hash collisions cannot affect the result.
#[derive(PartialEq, Eq, Hash)]
enum InternKey<'a> {
    /// The side is part of the key if the issuer changed.
    Selector(&'a str, Option<PolicyVersion>, Option<&'a [String]>, &'a Attributes),
    Set(Vec<usize>),
    MatchCriteria(&'a [Condition], ValidityPeriod),
    Superseder {
        audience: usize,
        match_criteria: usize,
        superseder_ids: usize,
    },
    Terms {
        match_criteria: usize,
        superseder_ids: usize,
        account: &'a str,
        disabled: bool,
        may_deny: bool,
    },
    Constraints(&'a [RateLimit], u128, &'a [RateLimit], Vec<usize>, bool),
}

pub(super) struct KeyInterner<K>(HashMap<K, usize>);

impl<K> Default for KeyInterner<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Eq + Hash> KeyInterner<K> {
    pub(super) fn intern_key(&mut self, key: K) -> usize {
        let next_id = self.0.len();
        *self.0.entry(key).or_insert(next_id)
    }
}

pub(super) struct GrantInterner<'a> {
    pub(super) rules: BeforeAfter<&'a AccessRules>,
    pub(super) unnamed_subject: String,
    issuers: HashMap<&'a str, BeforeAfter<Option<Id<Issuer>>>>,
    changed_issuers: HashSet<&'a str>,
    account_limits: BeforeAfter<HashMap<&'a str, &'a [RateLimit]>>,
    keys: KeyInterner<InternKey<'a>>,
    audiences: BeforeAfter<IdTable<Audience, usize>>,
    selected_values: OnceCell<HashSet<(&'a str, &'a str)>>,
}

impl<'a> GrantInterner<'a> {
    pub(super) fn new(rules: BeforeAfter<&'a AccessRules>) -> Self {
        let mut issuers = HashMap::<_, BeforeAfter<Option<Id<Issuer>>>>::default();
        for version in PolicyVersion::BOTH {
            for (id, issuer) in rules[version].issuers.iter_entries() {
                *issuers.entry(issuer.name.as_str()).or_default().get_mut(version) = Some(id);
            }
        }
        let changed_entries = issuers.iter().filter(|(_, ids)| {
            let get_admission_rules = |version: PolicyVersion| {
                let issuer = &rules[version].issuers[ids[version]?];
                Some((
                    &issuer.require,
                    to_sorted_set(issuer.suspended.keys()),
                    &issuer.fixed_principal,
                ))
            };
            get_admission_rules(PolicyVersion::Before) != get_admission_rules(PolicyVersion::After)
        });
        let changed_issuers: HashSet<_> = changed_entries.map(|(name, _)| *name).collect();

        let mut keys = KeyInterner::default();
        let audiences = BeforeAfter::from_fn(|version| {
            let intern_audience = |audience: &'a Audience| {
                let members = to_sorted_set(audience.0.iter().map(|selector| {
                    let issuer = rules[version].issuers[selector.issuer()].name.as_str();
                    let side = changed_issuers.contains(issuer).then_some(version);
                    keys.intern_key(InternKey::Selector(
                        issuer,
                        side,
                        selector.subjects(),
                        selector.attributes(),
                    ))
                }));
                keys.intern_key(InternKey::Set(members))
            };
            rules[version].audiences.as_slice().iter().map(intern_audience).collect()
        });
        let account_limits = BeforeAfter::from_fn(|version| {
            rules[version]
                .accounts
                .as_slice()
                .iter()
                .map(|account| (&*account.name, &*account.limits))
                .collect()
        });
        let (unnamed_subject, selected_values) = (generate_unnamed_subject(rules), OnceCell::new());
        Self {
            rules,
            unnamed_subject,
            issuers,
            changed_issuers,
            account_limits,
            keys,
            audiences,
            selected_values,
        }
    }

    pub(super) fn find_issuer(
        &self,
        name: &str,
        version: PolicyVersion,
    ) -> Option<(Id<Issuer>, &'a Issuer)> {
        let id = self.issuers.get(name)?[version]?;
        Some((id, &self.rules[version].issuers[id]))
    }

    pub(super) fn get_account_limits(
        &self,
        account: &str,
        version: PolicyVersion,
    ) -> &'a [RateLimit] {
        self.account_limits[version].get(account).copied().unwrap_or_default()
    }

    /// Returns whether the issuer's `require`, `suspended` or fixed principal differs between the
    /// sides.
    pub(super) fn is_issuer_changed(&self, issuer: &str) -> bool {
        self.changed_issuers.contains(issuer)
    }

    /// Returns whether any selector requires `value` for `attribute`.
    pub(super) fn is_selected(&self, attribute: &str, value: &str) -> bool {
        let selected_pairs = self.selected_values.get_or_init(|| {
            let audiences = PolicyVersion::BOTH
                .into_iter()
                .flat_map(|version| self.rules[version].audiences.as_slice());
            let sets = audiences
                .flat_map(|audience| &audience.0)
                .flat_map(|selector| selector.attributes().iter_sets());
            sets.flat_map(|(name, values)| values.iter().map(move |value| (name, &**value)))
                .collect()
        });
        selected_pairs.contains(&(attribute, value))
    }

    /// Returns the interned approvers of `grant`. They are equal across the sides only if the same
    /// principals may approve.
    pub(super) fn get_approver_ids(&self, version: PolicyVersion, grant: &Grant) -> Vec<usize> {
        self.get_audience_ids(version, &grant.approvers)
    }

    /// Returns the interned `audiences`. They are equal across the sides only if they contain the
    /// same principals.
    pub(super) fn get_audience_ids(
        &self,
        version: PolicyVersion,
        audiences: &[Id<Audience>],
    ) -> Vec<usize> {
        to_sorted_set(audiences.iter().map(|id| self.audiences[version][*id]))
    }

    pub(super) fn has_changed_issuers(&self) -> bool {
        !self.changed_issuers.is_empty()
    }

    /// Returns a fingerprint for each grant of `capability`, in declaration order.
    pub(super) fn compute_fingerprints(
        &mut self,
        version: PolicyVersion,
        capability: Option<Id<Capability>>,
    ) -> Vec<GrantFingerprint> {
        let Some(capability) = capability else { return Vec::new() };
        let rules = self.rules[version];
        let grants = rules.get_grants(capability);
        let iter_superseded = |id: Id<Grant>| {
            rules.grants[id]
                .supersedes
                .iter()
                .filter(move |id| rules.grants[**id].covers_capability(capability))
        };
        // Process grants in topological order, because a fingerprint depends on those of the
        // superseding grants.
        let mut superseder_ids = HashMap::<Id<Grant>, (usize, Vec<usize>)>::default();
        for id in grants.iter().flat_map(|id| iter_superseded(*id)) {
            superseder_ids.entry(*id).or_default().0 += 1;
        }
        let mut ready_grants: Vec<_> =
            grants.iter().copied().filter(|id| !superseder_ids.contains_key(id)).collect();
        let mut fingerprints = Vec::with_capacity(grants.len());
        while let Some(id) = ready_grants.pop() {
            let superseders = superseder_ids
                .remove(&id)
                .map_or_default(|(_, fingerprints)| to_sorted_set(fingerprints));
            let (fingerprint, as_superseder) =
                self.compute_fingerprint(version, capability, id, superseders);
            fingerprints.push(fingerprint);
            for id in iter_superseded(id) {
                let (superseder_count, superseders) = superseder_ids.entry(*id).or_default();
                superseders.extend(as_superseder);
                ready_grants.extend((superseders.len() == *superseder_count).then_some(id));
            }
        }
        fingerprints.sort_unstable_by_key(|fingerprint| fingerprint.grant);
        fingerprints
    }

    fn compute_fingerprint(
        &mut self,
        version: PolicyVersion,
        capability: Id<Capability>,
        id: Id<Grant>,
        superseder_ids: Vec<usize>,
    ) -> (GrantFingerprint, Option<usize>) {
        let grant = &self.rules[version].grants[id];
        let account = &self.rules[version].accounts[grant.get_account(capability)];
        let audience = match grant.audiences.as_slice() {
            [audience] => self.audiences[version][*audience],
            audiences => {
                let members =
                    to_sorted_set(audiences.iter().map(|id| self.audiences[version][*id]));
                self.keys.intern_key(InternKey::Set(members))
            }
        };
        let match_criteria =
            self.keys.intern_key(InternKey::MatchCriteria(&grant.conditions, grant.period));
        let superseder_ids = self.keys.intern_key(InternKey::Set(superseder_ids));
        let terms = self.keys.intern_key(InternKey::Terms {
            match_criteria,
            superseder_ids,
            account: &account.name,
            disabled: account.disabled,
            may_deny: grant.may_deny_call(),
        });
        let approvers = self.get_approver_ids(version, grant);
        let constraints = self.keys.intern_key(InternKey::Constraints(
            &grant.limits,
            grant.counter.key,
            &account.limits,
            approvers,
            grant.requires_confirmation,
        ));
        let as_superseder = (!grant.supersedes.is_empty()).then(|| {
            self.keys.intern_key(InternKey::Superseder { audience, match_criteria, superseder_ids })
        });
        (GrantFingerprint { grant: id, audience, terms, constraints }, as_superseder)
    }
}

impl Grant {
    /// Returns whether an indeterminate condition makes this grant deny a call.
    pub(super) fn may_deny_call(&self) -> bool {
        self.is_restrictive() && !self.conditions.is_empty()
    }
}

fn generate_unnamed_subject(rules: BeforeAfter<&AccessRules>) -> String {
    let mut named_subjects = HashSet::default();
    for rules in [rules.before, rules.after] {
        let selectors = rules.audiences.as_slice().iter().flat_map(|audience| &audience.0);
        named_subjects.extend(selectors.filter_map(|selector| selector.subjects()).flatten());
        for issuer in rules.issuers.as_slice() {
            named_subjects.extend(
                issuer
                    .suspended
                    .keys()
                    .chain(issuer.fixed_principal.iter().map(|principal| &principal.subject)),
            );
        }
    }
    let mut name = "someone".to_owned();
    while named_subjects.contains(&name) {
        name.push_str("-else");
    }
    name
}
