//! What is needed of a policy version to read its audit records after it has been replaced.
//!
//! An outline is stored as JSON, so a field may be added, but never renamed or removed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Range, RangeInclusive};

use mcpizer_access::{self as access, Id};
use serde::{Deserialize, Serialize};

use crate::limit::CounterKey;
use crate::{CompiledPolicy, PolicyLocation};

/// How many grants of each capability an outline lists.
const MAX_GRANTS_PER_CAPABILITY: usize = 5;
const MASKED_LINE: &str = "# This line is hidden, because it appears to contain a secret.";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyOutline {
    /// Every location that a decision can name, by its JSON pointer.
    pub locations: BTreeMap<String, OutlineLocation>,
    /// In declaration order.
    pub grants: Vec<GrantOutline>,
    /// The JSON pointers of the first grants of each capability.
    pub capability_grants: BTreeMap<String, Vec<String>>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OutlineLocation {
    pub line: u32,
    pub column: u32,
    /// The lines of the grant, flow rule, account or capability that contains the location.
    pub entry_lines: RangeInclusive<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GrantOutline {
    pub id: Option<String>,
    pub path: String,
    /// The digests of the grant's `to`, capabilities and conditions.
    digests: [String; 3],
}

/// The byte offset at which each line of a text starts.
struct LineIndex<'a> {
    text: &'a str,
    line_starts: Vec<usize>,
}

impl CompiledPolicy {
    /// Builds the outline. `text` must be the source of this policy.
    pub fn build_outline(&self, text: &str) -> PolicyOutline {
        let line_index = LineIndex::new(text);
        let mut locations = BTreeMap::new();
        let mut add_location = |location: &PolicyLocation, entry: &PolicyLocation| {
            let position = location.get_position();
            let entry_lines = line_index.find_entry_lines(entry.source.get_byte_range());
            let outline_location =
                OutlineLocation { line: position.line, column: position.column, entry_lines };
            locations.insert(location.path.to_string(), outline_location);
        };
        add_location(&self.grants_location, &self.grants_location);
        for grant in self.grants.as_slice() {
            let keys = grant.details.iter_locations();
            for location in keys.chain(&grant.condition_locations).chain([&grant.location]) {
                add_location(location, &grant.location);
            }
        }
        for rule in self.list_flow_rules() {
            add_location(&rule.effect_location, &rule.location);
            add_location(&rule.location, &rule.location);
        }
        for account in self.accounts() {
            add_location(&account.disabled_location, &account.location);
            add_location(&account.location, &account.location);
        }
        let suspensions = self.issuers().iter().flat_map(|issuer| &issuer.suspended_locations);
        suspensions.for_each(|location| add_location(location, location));

        let mut capability_grants = BTreeMap::new();
        for capability in self.iter_declared_capabilities() {
            add_location(&capability.location, &capability.location);
            let grant_ids: BTreeSet<_> = (capability.partitions.iter())
                .flat_map(|partition| self.rules.get_grants(*partition).iter())
                .collect();
            let paths = grant_ids.into_iter().map(|id| self.grants[*id].location.path.to_string());
            capability_grants
                .insert(capability.id.to_string(), paths.take(MAX_GRANTS_PER_CAPABILITY).collect());
        }
        PolicyOutline { locations, grants: self.build_grant_outlines(), capability_grants }
    }

    /// Returns `text`, the source of this policy, without the lines that appear to hold a secret.
    pub fn mask_literal_secrets(&self, text: &str) -> String {
        let line_index = LineIndex::new(text);
        let masked_lines: BTreeSet<u32> = (self.literal_secret_ranges.iter())
            .flat_map(|range| line_index.find_lines(range.clone()))
            .collect();
        let mut masked_text = String::with_capacity(text.len());
        for number in (1..).take(line_index.line_starts.len()) {
            let is_masked = masked_lines.contains(&number);
            masked_text.push_str(if is_masked { MASKED_LINE } else { line_index.get_line(number) });
            masked_text.push('\n');
        }
        masked_text
    }

    /// Returns the outline of each grant, in declaration order.
    pub fn build_grant_outlines(&self) -> Vec<GrantOutline> {
        let compute_digest = |parts: BTreeSet<String>| CounterKey::from_parts(parts).to_string();
        let build_outline = |(id, rule): (Id<access::Grant>, &access::Grant)| {
            let audiences = rule.audiences.iter().map(|audience| self.format_audience(*audience));
            let capabilities =
                rule.capabilities.iter().map(|id| self.capabilities[*id].id.to_string());
            let conditions = rule.conditions.iter().map(ToString::to_string);
            GrantOutline {
                id: self.grants[id].id.as_deref().map(str::to_owned),
                path: self.grants[id].location.path.to_string(),
                digests: [audiences.collect(), capabilities.collect(), conditions.collect()]
                    .map(compute_digest),
            }
        };
        self.rules.grants.iter_entries().map(build_outline).collect()
    }

    /// Iterates over the id and the location of each grant, in declaration order.
    pub fn iter_grant_locations(&self) -> impl Iterator<Item = (Option<&str>, &PolicyLocation)> {
        self.grants.as_slice().iter().map(|grant| (grant.id.as_deref(), &grant.location))
    }

    /// Iterates over the id and the location of each capability, in declaration order.
    pub fn iter_capability_locations(&self) -> impl Iterator<Item = (&str, &PolicyLocation)> {
        self.iter_declared_capabilities()
            .map(|capability| (capability.id.as_str(), &capability.location))
    }

    fn format_audience(&self, audience: Id<access::Audience>) -> String {
        self.groups.get(&audience).cloned().unwrap_or_else(|| {
            let selectors = self.rules.audiences[audience].0.iter().map(|selector| {
                let attributes: Vec<_> = selector.attributes().iter_sets().collect();
                (self.issuers[selector.issuer()].id.as_str(), selector.subjects(), attributes)
            });
            serde_json::json!(selectors.collect::<Vec<_>>()).to_string()
        })
    }
}

/// Returns, for the JSON pointer of each grant in `previous`, its index in `current`.
///
/// Grants are paired by id, then by equal content, and last if only one of `to`, the capabilities
/// and the conditions has changed. A grant is in at most one pair.
pub fn match_grants(
    previous: &[GrantOutline],
    current: &[GrantOutline],
) -> BTreeMap<String, usize> {
    type KeyFunction = fn(&GrantOutline) -> Option<Vec<&String>>;
    const KEY_FUNCTIONS: [KeyFunction; 5] = [
        |grant| Some(vec![grant.id.as_ref()?]),
        |grant| Some(grant.digests.iter().collect()),
        |GrantOutline { digests: [to, capabilities, _], .. }| Some(vec![to, capabilities]),
        |GrantOutline { digests: [to, _, conditions], .. }| Some(vec![to, conditions]),
        |GrantOutline { digests: [_, capabilities, conditions], .. }| {
            Some(vec![capabilities, conditions])
        },
    ];
    let (mut indexes, mut paired_indexes) = (BTreeMap::new(), BTreeSet::new());
    for get_key in KEY_FUNCTIONS {
        let mut candidates = BTreeMap::<_, VecDeque<usize>>::new();
        for (index, grant) in current.iter().enumerate() {
            if let Some(key) = get_key(grant).filter(|_| !paired_indexes.contains(&index)) {
                candidates.entry(key).or_default().push_back(index);
            }
        }
        for grant in previous {
            if !indexes.contains_key(&grant.path)
                && let Some(index) =
                    get_key(grant).and_then(|key| candidates.get_mut(&key)?.pop_front())
            {
                indexes.insert(grant.path.clone(), index);
                paired_indexes.insert(index);
            }
        }
    }
    indexes
}

impl<'a> LineIndex<'a> {
    fn new(text: &'a str) -> Self {
        let line_ends = text.match_indices(['\n', '\r']).map(|(index, _)| index + 1);
        let splits_crlf = |end: usize| text.get(end - 1..=end) == Some("\r\n");
        let later_starts = line_ends.filter(|end| !splits_crlf(*end) && *end < text.len());
        Self { text, line_starts: [0].into_iter().chain(later_starts).collect() }
    }

    /// Returns the line `number`, counted from 1, without its line break.
    fn get_line(&self, number: u32) -> &'a str {
        let start = self.line_starts.get(number.saturating_sub(1) as usize);
        let rest = start.and_then(|start| self.text.get(*start..)).unwrap_or_default();
        rest.split(['\n', '\r']).next().unwrap_or_default()
    }

    fn find_lines(&self, bytes: Range<usize>) -> RangeInclusive<u32> {
        let find_line = |offset| {
            let number = self.line_starts.partition_point(|start| *start <= offset);
            u32::try_from(number).unwrap_or(u32::MAX)
        };
        find_line(bytes.start)..=find_line(bytes.end.saturating_sub(1).max(bytes.start))
    }

    /// As [`Self::find_lines`], without the blank lines and comments that precede the next entry.
    fn find_entry_lines(&self, bytes: Range<usize>) -> RangeInclusive<u32> {
        let content = self.text.get(bytes.clone()).unwrap_or_default();
        let length = content.trim_end_matches([' ', '-', '\n', '\r']).len();
        let (first, mut last) = self.find_lines(bytes.start..bytes.start + length).into_inner();
        let is_filler = |line: &str| line.is_empty() || line.starts_with('#');
        while last > first && is_filler(self.get_line(last).trim_start()) {
            last -= 1;
        }
        first..=last
    }
}
