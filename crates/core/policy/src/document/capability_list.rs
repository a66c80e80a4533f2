//! The `capabilities` of a grant, a flow rule or a filter, and the expansion of the patterns
//! `PREFIX.*` and `*.SUFFIX`.

use std::ops::Deref;
use std::sync::Arc;

use serde_json::Value as Json;

use super::{Capability, CapabilityId, Name, Policy};
use crate::diagnostic::{Diagnostic, DiagnosticCode};
use crate::formatting::Quoted;
use crate::location::Spanned;
use crate::read::{FromYaml, List, NonEmpty, ReadContext, SchemaDefinitions};
use crate::report::DiagnosticCollector;

/// The maximum number of entries that the patterns and lists of all grants expand to.
pub(crate) const MAX_EXPANDED_ENTRIES: usize = 2_000_000;
/// The estimated memory of one match of a pattern, apart from its id.
const BYTES_PER_MATCH: usize = 64;

/// Capability ids. [`Policy::parse`] replaces each pattern with the ids that it matches, which have
/// the pattern's location.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CapabilityList {
    ids: Box<[Spanned<Name>]>,
    /// The pattern that each of `ids` came from. Empty if the list has no pattern.
    patterns: Box<[Option<Arc<str>>]>,
}

impl CapabilityList {
    /// Iterates over the ids, each with the pattern that it came from, if any.
    pub fn iter_with_patterns(&self) -> impl Iterator<Item = (&Spanned<Name>, Option<&Arc<str>>)> {
        let patterns = self.patterns.iter().map(Option::as_ref).chain(std::iter::repeat(None));
        self.ids.iter().zip(patterns)
    }
}

impl Deref for CapabilityList {
    type Target = [Spanned<Name>];

    fn deref(&self) -> &Self::Target {
        &self.ids
    }
}

impl FromYaml for CapabilityList {
    fn read(input: ReadContext<'_>) -> Self {
        Self { ids: NonEmpty::read(input).into_boxed_slice(), patterns: Box::default() }
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        NonEmpty::<Name>::build_schema(definitions)
    }
}

/// Expands the patterns of every list. A pattern with an error remains in its list, marked invalid.
pub(super) fn expand_patterns(policy: &mut Policy, report: &mut DiagnosticCollector) {
    let is_pattern = |name: &Spanned<Name>| name.is_valid() && name.contains('*');
    let lists = policy.grants.value.iter_mut().map(|grant| &mut grant.value.capabilities.value);
    let rules = policy.flows.value.iter_mut();
    let lists = lists.chain(rules.map(|rule| &mut rule.value.capabilities.value));
    let filters = policy.filters.value.iter_mut();
    let filter_lists = filters.filter_map(|filter| filter.value.capabilities.as_mut());
    let lists = lists.chain(filter_lists.map(|list| &mut list.value));
    let (mut index, mut remaining_count) = (None, MAX_EXPANDED_ENTRIES);
    let (mut ids, mut patterns) = (Vec::new(), Vec::new());
    for list in lists.filter(|list| list.iter().any(is_pattern)) {
        let index = index.get_or_insert_with(|| PatternIndex::new(&policy.capabilities));
        for name in std::mem::take(&mut list.ids) {
            let matches = if is_pattern(&name) {
                index.resolve_pattern(&name, &mut remaining_count, report)
            } else {
                &[]
            };
            if matches.is_empty() {
                ids.push(name);
                patterns.push(None);
                continue;
            }
            let bytes = matches.iter().map(|(_, id)| BYTES_PER_MATCH + id.len()).sum();
            if !report.try_reserve(bytes) {
                return;
            }
            let pattern = Arc::<str>::from(name.as_str());
            for (_, id) in matches {
                ids.push(Spanned { value: Name::from(*id), location: name.location.clone() });
                patterns.push(Some(Arc::clone(&pattern)));
            }
        }
        *list =
            CapabilityList { ids: ids.drain(..).collect(), patterns: patterns.drain(..).collect() };
    }
}

/// A sort key, and the capability id that it is derived from.
type IndexEntry<'p> = (Vec<u8>, &'p CapabilityId);

/// The capability ids, sorted so that the matches of a pattern are contiguous.
struct PatternIndex<'p> {
    by_prefix: Vec<IndexEntry<'p>>,
    /// Keyed by the reversed bytes of the id.
    by_suffix: Vec<IndexEntry<'p>>,
    /// Whether every id was parsed. If not, a pattern without a match is not reported.
    is_complete: bool,
}

impl<'p> PatternIndex<'p> {
    fn new(capabilities: &'p List<Capability>) -> Self {
        let build_entries = |to_key: fn(&str) -> Vec<u8>| {
            let ids = capabilities.iter().map(|capability| &capability.id.value);
            let mut entries: Vec<_> = ids.map(|id| (to_key(id), id)).collect();
            entries.sort_unstable();
            entries
        };
        Self {
            by_prefix: build_entries(|id| id.bytes().collect()),
            by_suffix: build_entries(|id| id.bytes().rev().collect()),
            is_complete: (capabilities.is_valid() || !capabilities.is_empty())
                && capabilities.iter().all(|capability| capability.id.is_valid()),
        }
    }

    /// Returns the matches of `pattern`, or `None` if it is malformed.
    fn find_matches(&self, pattern: &str) -> Option<&[IndexEntry<'p>]> {
        let (entries, key): (_, Vec<_>) = match pattern.split_once('*')? {
            (prefix, "") if prefix.ends_with('.') => (&self.by_prefix, prefix.bytes().collect()),
            ("", suffix) if suffix.starts_with('.') && !suffix.contains('*') => {
                (&self.by_suffix, suffix.bytes().rev().collect())
            }
            _ => return None,
        };
        let tail = entries.get(entries.partition_point(|(entry_key, _)| *entry_key < key)..)?;
        tail.get(..tail.partition_point(|(entry_key, _)| entry_key.starts_with(&key)))
    }

    /// Returns the matches of `pattern`, and subtracts their number from `remaining_count`. If the
    /// result is empty, `pattern` is marked invalid.
    fn resolve_pattern(
        &self,
        pattern: &Spanned<Name>,
        remaining_count: &mut usize,
        report: &mut DiagnosticCollector,
    ) -> &[IndexEntry<'p>] {
        let build_diagnostic = |reason: &str| {
            let message = format!("the pattern {} {reason}", Quoted(pattern));
            Diagnostic::new(DiagnosticCode::UnknownCapabilityInGrant, &pattern.location, message)
        };
        match self.find_matches(pattern) {
            None => report.add_diagnostic(build_diagnostic("is malformed").with_hint(
                "a pattern is `PREFIX.*` or `*.SUFFIX`, such as `git.*` or `*.read`",
            )),
            Some([]) if self.is_complete => report.add_diagnostic(
                build_diagnostic("matches no capability")
                    .with_hint("declare a capability that it matches, or remove the pattern"),
            ),
            Some([]) => pattern.location.mark_invalid(),
            Some(matches) if matches.len() > *remaining_count => report.add_violation(
                &pattern.location,
                format!("the patterns of all grants match more than {MAX_EXPANDED_ENTRIES} capabilities in total"),
            ),
            Some(matches) => {
                *remaining_count -= matches.len();
                return matches;
            }
        }
        &[]
    }
}
