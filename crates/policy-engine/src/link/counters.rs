//! Derives the counter keys of limits. The keys are stored, so their derivation must not change.
//!
//! A grant's counters are keyed by its `id`, or else by its conditions. The selector is not part of
//! the key: each principal has a separate counter, so no edit of a selector resets a count.

use foldhash::HashSet;
use mcpizer_access::{self as access, CounterIdentity, Id, IdTable};
use mcpizer_policy::{self as document, Grantee, Spanned};

use super::PolicyLinker;
use crate::compiled_policy::{DeclaredLimit, Grant};
use crate::limit::{CounterKey, PredecessorKeys};

impl PolicyLinker<'_> {
    /// Returns the declared limits of `grant`, and sets the counter identity of its `rule`.
    pub(super) fn link_counters(
        &self,
        grant: &document::Grant,
        rule: &mut access::Grant,
    ) -> Box<[DeclaredLimit]> {
        if grant.limits.is_empty() {
            return Box::default();
        }
        let conditions_key = derive_conditions_key(rule);
        // The count before the `id` was added is under `conditions_key`.
        let (key, predecessor) = grant.id.as_ref().map_or((conditions_key, None), |name| {
            (CounterKey::from_parts(["grant", name]), Some(conditions_key))
        });
        rule.counter = CounterIdentity {
            key: key.0,
            predecessor: predecessor.and_then(CounterKey::to_nonzero),
        };
        build_declared_limits(
            &grant.limits,
            key,
            [predecessor, self.derive_selector_key(grant, rule)],
        )
    }

    /// Stops a grant from inheriting the count under its conditions, if a grant without an `id` may
    /// count calls there that it does not count.
    pub(super) fn remove_shared_predecessors(
        &mut self,
        linked: &mut IdTable<access::Grant, Grant>,
    ) {
        let rules = &mut self.declared.grants;
        let mut anonymous_counters = HashSet::default();
        for (id, rule) in rules.iter_entries() {
            if linked[id].id.is_none() && !rule.limits.is_empty() {
                let capabilities = rule.capabilities.iter();
                anonymous_counters.extend(capabilities.map(|id| (rule.counter.key, *id)));
            }
        }
        let partly_superseded = find_partly_superseded(rules);

        for id in (0..rules.as_slice().len()).map(Id::new) {
            let Some((rule, grant)) = rules.get_mut(id).zip(linked.get_mut(id)) else { continue };
            let Some(predecessor) = rule.counter.predecessor else { continue };
            let skips_calls = rule.period.from.is_some() || partly_superseded.contains(&id);
            let is_in_use =
                |capability: &_| anonymous_counters.contains(&(predecessor.get(), *capability));
            if skips_calls && rule.capabilities.iter().any(is_in_use) {
                rule.counter.predecessor = None;
                for limit in &mut grant.declared_limits {
                    limit.predecessors[0] = None;
                }
            }
        }
    }

    /// Returns the key under which earlier releases counted a grant without an `id`, or `None` if
    /// `to` has several entries, which those releases rejected.
    fn derive_selector_key(
        &self,
        grant: &document::Grant,
        rule: &access::Grant,
    ) -> Option<CounterKey> {
        let ([grantee], [audience]) = (&**grant.to, rule.audiences.as_slice()) else { return None };
        let audience = match (&grantee.value, self.declared.audiences[*audience].0.first()) {
            (Grantee::Group(name), _) => format!("group {name}"),
            (Grantee::Selector(declared_selector), linked) => {
                let sets =
                    linked.map(|s| (s.subjects(), s.attributes().iter_sets().collect::<Vec<_>>()));
                serde_json::json!([declared_selector.issuer.as_str(), sets]).to_string()
            }
        };
        let conditions = rule.conditions.iter().map(ToString::to_string);
        Some(CounterKey::from_parts(
            ["selector".to_owned(), audience].into_iter().chain(conditions),
        ))
    }
}

fn derive_conditions_key(rule: &access::Grant) -> CounterKey {
    let mut conditions: Vec<_> = rule.conditions.iter().map(ToString::to_string).collect();
    conditions.sort_unstable();
    CounterKey::from_parts(["conditions".to_owned()].into_iter().chain(conditions))
}

/// Returns the grants that may be superseded for one call of a principal and apply to a later one.
fn find_partly_superseded(grants: &IdTable<access::Grant>) -> HashSet<Id<access::Grant>> {
    let superseded: HashSet<_> =
        grants.as_slice().iter().flat_map(|grant| &grant.supersedes).collect();
    let mut partly_superseded = HashSet::default();
    for (id, superseder) in grants.iter_entries() {
        let is_permanent = superseder.period.until.is_none() && !superseded.contains(&id);
        let is_partial = |superseded_id: &&Id<access::Grant>| {
            !is_permanent || superseder.conditions != grants[**superseded_id].conditions
        };
        partly_superseded.extend(superseder.supersedes.iter().filter(is_partial));
    }
    partly_superseded
}

/// Returns a `DeclaredLimit` for each of `limits`, keyed by `owner` and the length of its window.
pub(super) fn build_declared_limits(
    limits: &[Spanned<document::Limit>],
    owner: CounterKey,
    predecessors: PredecessorKeys,
) -> Box<[DeclaredLimit]> {
    let build_declared_limit = |limit: &Spanned<document::Limit>| {
        let seconds = limit.per.to_duration().as_secs().to_string();
        let derive_key = |owner: CounterKey| CounterKey::from_parts([&owner.to_string(), &seconds]);
        DeclaredLimit {
            calls: limit.calls,
            per: limit.per,
            key: derive_key(owner),
            predecessors: predecessors.map(|owner| derive_key(owner?).to_nonzero()),
        }
    };
    limits.iter().map(build_declared_limit).collect()
}
