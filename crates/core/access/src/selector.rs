//! Selectors, audiences, and the index from a principal to its audiences.

use foldhash::HashMap;
use foldhash::fast::RandomState;

use crate::multimap::Multimap;
use crate::{Id, IdTable, Issuer};

/// Named sets of strings: a principal's attributes, or the values that a selector accepts.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attributes(Vec<(String, Vec<String>)>);

impl Attributes {
    pub fn iter_sets(&self) -> impl Iterator<Item = (&str, &[String])> {
        self.0.iter().map(|(name, values)| (name.as_str(), values.as_slice()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get_values(&self, name: &str) -> &[String] {
        self.0.iter().find(|(existing, _)| existing == name).map_or(&[], |(_, values)| values)
    }

    pub fn has_value(&self, name: &str, value: &str) -> bool {
        contains_sorted(self.get_values(name), value)
    }

    /// Iterates over the requirements for which `actual` has no accepted value.
    pub fn iter_unmet<'a>(
        &'a self,
        actual: &Self,
    ) -> impl Iterator<Item = (&'a str, &'a [String])> {
        self.iter_sets().filter(|(name, accepted)| {
            iter_intersection(accepted, actual.get_values(name)).next().is_none()
        })
    }

    pub(crate) fn insert(&mut self, name: &str, value: &str) {
        let set_index = self.0.partition_point(|(existing, _)| existing.as_str() < name);
        match self.0.get_mut(set_index).filter(|(existing, _)| existing == name) {
            Some((_, values)) => {
                if let Err(index) = values.binary_search_by(|existing| existing.as_str().cmp(value))
                {
                    values.insert(index, value.to_owned());
                }
            }
            None => self.0.insert(set_index, (name.to_owned(), vec![value.to_owned()])),
        }
    }
}

/// Each name must occur once.
impl<V: IntoIterator<Item = String>> FromIterator<(String, V)> for Attributes {
    fn from_iter<I: IntoIterator<Item = (String, V)>>(sets: I) -> Self {
        Self(to_sorted_set(sets.into_iter().map(|(name, values)| (name, to_sorted_set(values)))))
    }
}

/// The properties of a principal that selectors match.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PrincipalIdentity {
    pub subject: String,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Selector {
    issuer: Id<Issuer>,
    subjects: Option<Box<[String]>>,
    attributes: Attributes,
}

impl Selector {
    pub fn new(issuer: Id<Issuer>, subjects: Option<Vec<String>>, attributes: Attributes) -> Self {
        Self {
            issuer,
            subjects: subjects.map(|subjects| to_sorted_set(subjects).into()),
            attributes,
        }
    }

    pub fn issuer(&self) -> Id<Issuer> {
        self.issuer
    }

    pub fn subjects(&self) -> Option<&[String]> {
        self.subjects.as_deref()
    }

    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    pub fn accepts_subject(&self, subject: &str) -> bool {
        self.subjects().is_none_or(|subjects| contains_sorted(subjects, subject))
    }

    /// Returns whether the selector matches `principal`, which must belong to its issuer.
    pub fn matches_principal(&self, principal: &PrincipalIdentity) -> bool {
        self.accepts_subject(&principal.subject)
            && self.attributes.iter_unmet(&principal.attributes).next().is_none()
    }

    /// Iterates over the requirements: the subject, whose name is `None`, then the attributes.
    pub(crate) fn iter_clauses(&self) -> impl Iterator<Item = (Option<&str>, &[String])> {
        let attributes = self.attributes.iter_sets().map(|(name, values)| (Some(name), values));
        self.subjects().map(|subjects| (None, subjects)).into_iter().chain(attributes)
    }
}

/// A union of selectors: a group, or a single selector outside any group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Audience(pub Vec<Selector>);

/// An index of selectors, keyed by the values of their most selective requirement.
#[derive(Debug)]
pub(crate) struct AudienceIndex {
    hasher: RandomState,
    /// Keyed by hash only. A collision only adds a selector to evaluate.
    buckets: Multimap<u64, (Id<Audience>, Id<Selector>)>,
}

impl AudienceIndex {
    pub(crate) fn new(audiences: &IdTable<Audience>) -> Self {
        let mut index =
            Self { hasher: RandomState::default(), buckets: Multimap::from_pairs(Vec::new()) };
        let mut use_counts = HashMap::<_, usize>::default();
        for selector in audiences.as_slice().iter().flat_map(|audience| &audience.0) {
            for (name, values) in selector.iter_clauses() {
                for value in values {
                    *use_counts
                        .entry(index.hash_clause(selector.issuer, name, value))
                        .or_default() += 1;
                }
            }
        }
        let mut pairs = Vec::new();
        for (id, audience) in audiences.iter_entries() {
            for (member, selector) in audience.0.iter().enumerate() {
                let keys = selector
                    .iter_clauses()
                    .map(|(name, values)| {
                        values
                            .iter()
                            .map(|value| index.hash_clause(selector.issuer, name, value))
                            .collect()
                    })
                    .min_by_key(|keys: &Vec<_>| keys.iter().map(|key| use_counts.get(key)).max())
                    .unwrap_or_else(|| vec![index.hash_wildcard(selector.issuer)]);
                pairs.extend(keys.into_iter().map(|key| (key, (id, Id::new(member)))));
            }
        }
        index.buckets = Multimap::from_pairs(pairs);
        index
    }

    /// Returns the sorted audiences that contain `principal`.
    pub(crate) fn find_audiences(
        &self,
        audiences: &IdTable<Audience>,
        issuer: Id<Issuer>,
        principal: &PrincipalIdentity,
    ) -> Vec<Id<Audience>> {
        let actual = principal.attributes.iter_sets().flat_map(|(name, values)| {
            values.iter().map(move |value| self.hash_clause(issuer, Some(name), value))
        });
        let keys = actual.chain([
            self.hash_wildcard(issuer),
            self.hash_clause(issuer, None, &principal.subject),
        ]);
        let matches = keys.flat_map(|key| self.buckets.get_values(key)).filter(|(id, member)| {
            let selector = audiences[*id].0.get(member.index());
            selector.is_some_and(|selector| {
                selector.issuer == issuer && selector.matches_principal(principal)
            })
        });
        to_sorted_set(matches.map(|(id, _)| *id))
    }

    fn hash_clause(&self, issuer: Id<Issuer>, name: Option<&str>, value: &str) -> u64 {
        std::hash::BuildHasher::hash_one(&self.hasher, (issuer, name, value))
    }

    fn hash_wildcard(&self, issuer: Id<Issuer>) -> u64 {
        self.hash_clause(issuer, None, "")
    }
}

pub(crate) fn to_sorted_set<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort_unstable();
    items.dedup();
    items.shrink_to_fit();
    items
}

/// Iterates over the intersection of two sorted sets.
pub(crate) fn iter_intersection<'a, T: Ord>(a: &'a [T], b: &'a [T]) -> impl Iterator<Item = &'a T> {
    let (shorter, longer) = if a.len() <= b.len() { (a, b) } else { (b, a) };
    shorter.iter().filter(|value| longer.binary_search(value).is_ok())
}

fn contains_sorted(sorted: &[String], value: &str) -> bool {
    sorted.binary_search_by(|existing| existing.as_str().cmp(value)).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_attributes(sets: &[(&str, &str)]) -> Attributes {
        sets.iter()
            .map(|(name, values)| ((*name).into(), values.split(' ').map(Into::into)))
            .collect()
    }

    #[test]
    fn attributes_insert_sorts_and_deduplicates_values() {
        let mut actual = Attributes::default();
        assert!(actual.is_empty());
        for (name, value) in
            [("role", "y"), ("team", "a"), ("area", "b"), ("role", "x"), ("role", "y")]
        {
            actual.insert(name, value);
        }
        assert_eq!(actual, build_attributes(&[("area", "b"), ("role", "x y"), ("team", "a")]));
        assert!(!actual.is_empty());
    }

    #[test]
    fn audience_index_keys_selectors_by_most_selective_requirement() {
        let members = (0..50).map(|team| {
            let required = build_attributes(&[("role", "staff"), ("team", &team.to_string())]);
            Selector::new(Id::new(0), None, required)
        });
        let unrestricted =
            [0, 1].map(|issuer| Selector::new(Id::new(issuer), None, build_attributes(&[])));
        let audiences =
            members.chain(unrestricted).map(|selector| Audience(vec![selector])).collect();
        let index = AudienceIndex::new(&audiences);
        let team_keys =
            (0..50).map(|team| index.hash_clause(Id::new(0), Some("team"), &team.to_string()));
        let keys = team_keys.chain([0, 1].map(|issuer| index.hash_wildcard(Id::new(issuer))));
        let bucket_sizes: Vec<_> = keys.map(|key| index.buckets.get_values(key).len()).collect();
        assert_eq!(bucket_sizes, [1; 52]);
    }
}
