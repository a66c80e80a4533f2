//! Reports mappings that are added, removed, moved to another capability or rebound.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use mcpizer_access::{
    BeforeAfter, Capability, ComparisonResult, Id, PolicyVersion, QuotedIfNeeded,
};

use super::access::ComparisonTargets;
use super::{ChangeDirection, ChangeKind, PolicyChange, PolicyDiffer};
use crate::compiled_policy::CompiledPolicy;
use crate::mapping::{Mapping, MappingKind, format_fixed_value};
use crate::report::QueryTarget;

/// The mapping of one exposed name on each side.
type MappingPair<'a> = BeforeAfter<Option<&'a Mapping>>;
/// Caches comparisons, because many tools move between the same two capabilities.
type ComparisonCache =
    HashMap<(BeforeAfter<Option<Id<Capability>>>, Vec<String>), Rc<ComparisonResult>>;

impl<'a> PolicyDiffer<'a> {
    pub(super) fn compare_mappings(&mut self) -> ComparisonTargets<'a> {
        let tested_parameters = self.collect_tested_parameters();
        let (mut targets, mut cache) = (ComparisonTargets::new(), ComparisonCache::default());
        for version in PolicyVersion::BOTH {
            for mapping in self.policies[version].list_mappings() {
                let other = find_counterpart(mapping, self.policies[!version]);
                let is_same_name = |other: &Mapping| {
                    (other.kind, &other.exposed_name) == (mapping.kind, &mapping.exposed_name)
                };
                if version == PolicyVersion::Before
                    && let Some(after) = other.filter(|other| is_same_name(other))
                {
                    self.compare_overrides(BeforeAfter { before: mapping, after });
                    continue;
                }
                let pair =
                    BeforeAfter::from_fn(
                        |side| if side == version { Some(mapping) } else { other },
                    );
                let unbound = list_unbound(pair);
                let is_rebound =
                    other.is_some_and(|other| is_rebound(mapping, other, &tested_parameters));
                if other.is_none_or(|other| other.capability != mapping.capability)
                    || is_rebound
                    || self.is_rerouted(pair)
                {
                    self.report_mapping_change(mapping, pair, &mut cache);
                }
                if let Some((before, after)) = pair.before.zip(pair.after)
                    && before.capability == after.capability
                    && !is_rebound
                {
                    targets.entry(&mapping.capability).or_default().insert(
                        (before.capability_id, after.capability_id, unbound),
                        build_probe(mapping).0,
                    );
                }
            }
        }
        targets
    }

    /// Returns each capability and parameter that a condition tests or the audit shows, on either
    /// side.
    fn collect_tested_parameters(&self) -> HashSet<(&'a str, &'a str)> {
        let mut tested_parameters = HashSet::default();
        for policy in [self.policies.before, self.policies.after] {
            for mapping in policy.list_mappings() {
                let audited = policy.audited.parameters.iter();
                tested_parameters
                    .extend(audited.map(|name| (mapping.capability.as_str(), name.as_str())));
            }
            for rule in policy.rules.flow_rules.as_slice() {
                for id in &rule.capabilities {
                    let capability = policy.capabilities[*id].id.as_str();
                    tested_parameters
                        .extend(rule.iter_conditions().map(|c| (capability, c.parameter.as_str())));
                }
            }
            for grant in policy.rules.grants.as_slice() {
                for capability in
                    grant.capabilities.iter().map(|id| policy.capabilities[*id].id.as_str())
                {
                    tested_parameters.extend(
                        grant.conditions.iter().map(|c| (capability, c.parameter.as_str())),
                    );
                }
            }
        }
        tested_parameters
    }

    /// Returns whether the exposed name maps to a different upstream or upstream name.
    fn is_rerouted(&self, pair: MappingPair<'a>) -> bool {
        let route = |version| {
            let mapping: &Mapping = pair[version]?;
            let is_named = matches!(mapping.kind, MappingKind::Tool | MappingKind::Prompt);
            Some((
                &self.policies[version].get_upstream(mapping.upstream).id,
                is_named.then_some(&mapping.name),
            ))
        };
        route(PolicyVersion::Before) != route(PolicyVersion::After)
    }

    /// Reports one witness for each direction found. Unless the mapping was only added or removed,
    /// calls may differ in other ways, so it is never reported as only narrowing.
    fn report_mapping_change(
        &mut self,
        mapping: &'a Mapping,
        pair: MappingPair<'a>,
        cache: &mut ComparisonCache,
    ) {
        let subject =
            format!("{} {}", mapping.kind.as_label(), QuotedIfNeeded(&mapping.exposed_name));
        let mut changes = self.find_witnessed_changes(mapping, pair, cache);
        let has_direction = |direction| changes.iter().any(|change| change.direction == direction);
        let is_reported = if pair.after.is_some() {
            has_direction(ChangeDirection::Widens)
        } else {
            has_direction(ChangeDirection::Narrows)
        };
        for change in &mut changes {
            change.subject = format!("{subject}, as for {}", change.subject);
            change.kind = ChangeKind::Mapping;
        }
        if !is_reported {
            let direction = if pair.after.is_some() {
                ChangeDirection::Changes
            } else {
                ChangeDirection::Narrows
            };
            let text = BeforeAfter::from_fn(|version| {
                pair[version].map(|m| describe_mapping(m, self.policies[version]))
            });
            let change = PolicyChange::from_setting(direction, ChangeKind::Mapping, subject, text);
            changes.push(PolicyChange { capability: Some(&mapping.capability), ..change });
        }
        self.changes.extend(changes);
    }

    fn find_witnessed_changes(
        &mut self,
        mapping: &'a Mapping,
        pair: MappingPair<'a>,
        cache: &mut ComparisonCache,
    ) -> Vec<PolicyChange<'a>> {
        let (target, uri) = build_probe(mapping);
        let capability_ids =
            BeforeAfter::from_fn(|version| pair[version].map(|mapping| mapping.capability_id));
        let has_moved =
            pair.before.zip(pair.after).is_some_and(|(a, b)| a.capability != b.capability);
        let mut comparisons = Vec::from_iter(
            has_moved.then(|| (capability_ids, list_unbound(pair), self.merge_bindings(target))),
        );
        for version in PolicyVersion::BOTH {
            let one_sided =
                BeforeAfter::from_fn(|side| capability_ids[side].filter(|_| side == version));
            comparisons.extend(pair[version].map(|side_mapping| {
                (one_sided, side_mapping.bindings.list_unbound(), side_mapping.bindings.clone())
            }));
        }
        let mut changes = Vec::<PolicyChange<'_>>::new();
        for (capability, unbound, bindings) in comparisons {
            let differences = cache
                .entry((capability, unbound))
                .or_insert_with_key(|(capability, unbound)| {
                    Rc::new(self.comparison.compare_capability(*capability, unbound))
                })
                .clone();
            let mut attempt_counts = HashMap::<_, usize>::default();
            for difference in &differences.found {
                let count = attempt_counts.entry(difference.effect).or_default();
                *count += 1;
                if *count > MAX_WITNESS_ATTEMPTS {
                    continue;
                }
                let mut witness = self.build_witness(&difference.example, target, &bindings);
                witness.uri.clone_from(&uri);
                let change = self.build_witnessed_change(difference, witness, &mapping.capability);
                if change.proven
                    && changes.iter().all(|reported| reported.direction != change.direction)
                {
                    changes.push(change);
                    *count = MAX_WITNESS_ATTEMPTS;
                }
            }
        }
        changes
    }
}

/// The maximum number of examples of one effect that are tried as witnesses for a mapping.
const MAX_WITNESS_ATTEMPTS: usize = 64;

/// Returns the mapping in `other` that covers everything `mapping` covers.
pub(super) fn find_counterpart<'b>(
    mapping: &Mapping,
    other: &'b CompiledPolicy,
) -> Option<&'b Mapping> {
    let (target, uri) = build_probe(mapping);
    let (_, found) = other.find_target(uri.as_deref().map_or(target, QueryTarget::Resource))?;
    found.filter(|found| {
        uri.is_none() || (found.kind == mapping.kind && mapping.name.starts_with(&found.name))
    })
}

/// Returns the query target for `mapping` and, for a prefix, a sample URI under it.
pub(super) fn build_probe(mapping: &Mapping) -> (QueryTarget<'_>, Option<String>) {
    let name = mapping.exposed_name.as_str();
    match mapping.kind {
        MappingKind::Tool => (QueryTarget::Tool(name), None),
        MappingKind::Prompt => (QueryTarget::Prompt(name), None),
        MappingKind::Resource => (QueryTarget::Resource(name), None),
        MappingKind::ResourcePrefix => {
            let slash = if name.ends_with('/') { "" } else { "/" };
            (QueryTarget::Resource(name), Some(format!("{name}{slash}example")))
        }
    }
}

fn list_unbound(pair: MappingPair<'_>) -> Vec<String> {
    let mut unbound: Vec<_> =
        pair.before.into_iter().chain(pair.after).flat_map(|m| m.bindings.list_unbound()).collect();
    unbound.sort_unstable();
    unbound.dedup();
    unbound
}

/// Returns whether a parameter in `tested_parameters` is bound to different arguments.
fn is_rebound(
    mapping: &Mapping,
    other: &Mapping,
    tested_parameters: &HashSet<(&str, &str)>,
) -> bool {
    mapping.bindings.0.iter().any(|(parameter, pointers)| {
        other
            .bindings
            .get_pointers(parameter)
            .is_some_and(|other_pointers| other_pointers != pointers)
            && tested_parameters.contains(&(mapping.capability.as_str(), parameter.as_str()))
    })
}

fn describe_mapping(mapping: &Mapping, policy: &CompiledPolicy) -> String {
    let bindings = mapping.bindings.0.iter().map(|(parameter, pointers)| {
        let pointers: Vec<_> = pointers
            .iter()
            .map(|pointer| QuotedIfNeeded(&pointer.to_string()).to_string())
            .collect();
        let source = if pointers.is_empty() { "none".to_owned() } else { pointers.join(" and ") };
        format!(", {} from {source}", QuotedIfNeeded(parameter))
    });
    let upstream = &policy.get_upstream(mapping.upstream).id;
    let route =
        format!("{} of {upstream} in {}", QuotedIfNeeded(&mapping.name), mapping.capability);
    let fixed = mapping.overrides.fixed.iter().map(|(name, value)| {
        format!(", {} fixed to {}", QuotedIfNeeded(name), format_fixed_value(value))
    });
    [route].into_iter().chain(bindings).chain(fixed).collect()
}
