//! The exposed tools, prompts and resources, and their lookup by name.

use std::collections::BTreeMap;
use std::hash::BuildHasher as _;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use mcpizer_access::{Capability, Id, IdTable};
use mcpizer_capabilities::{FixedArguments, ResourceIndex};
use mcpizer_policy::FixedValue;
use serde::Serialize;

use crate::arguments::ParameterBindings;
use crate::compiled_policy::{CompiledPolicy, UpstreamId};
use crate::reason::PolicyLocation;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum MappingKind {
    Tool,
    Prompt,
    Resource,
    ResourcePrefix,
}

impl MappingKind {
    pub fn as_label(self) -> &'static str {
        match self {
            Self::Tool => "tool",
            Self::Prompt => "prompt",
            Self::Resource | Self::ResourcePrefix => "resource",
        }
    }
}

/// Maps an upstream tool, prompt or resource to a capability. For a resource, all three names are
/// its URI.
#[derive(Debug)]
pub struct Mapping {
    pub kind: MappingKind,
    pub upstream: UpstreamId,
    /// The name on the upstream.
    pub name: String,
    /// The value of `as`, or else `name`.
    pub local_name: String,
    /// `upstream__local_name`.
    pub exposed_name: String,
    pub capability: String,
    /// Whether each call requires an idempotency key.
    pub requires_idempotency_key: bool,
    /// Whether its upstream is on stdio, and `under` or a `file:` prefix restricts its paths.
    /// Such a call is decided by [`CompiledPolicy::decide_resolved`].
    pub resolves_paths: bool,
    /// The labels that a call adds to the caller's context, sorted and unique.
    pub labels: Box<[String]>,
    /// Whether a flow rule names its capability.
    pub is_guarded: bool,
    pub location: PolicyLocation,
    /// All mappings that override nothing share one value.
    pub overrides: Arc<MappingOverrides>,
    pub(crate) capability_id: Id<Capability>,
    pub(crate) bindings: ParameterBindings,
}

impl Mapping {
    /// Returns the arguments that every call has. The decision reads them in place of the caller's.
    pub fn get_fixed_arguments(&self) -> Option<&FixedArguments> {
        self.bindings.1.as_deref()
    }

    /// Iterates over the name and the JSON of each fixed argument. An apparent secret is redacted.
    pub fn iter_fixed_values(&self) -> impl Iterator<Item = (&str, &str)> {
        self.overrides.fixed.iter().map(|(name, value)| (name.as_str(), format_fixed_value(value)))
    }
}

/// What a mapping changes in the upstream's definition.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct MappingOverrides {
    pub description: Option<String>,
    /// A JSON object.
    pub annotations: Option<String>,
    /// The fixed arguments by name.
    pub fixed: BTreeMap<String, FixedValue>,
}

/// Returns the JSON of `value` for a report, or a placeholder if it appears to be a secret.
pub(crate) fn format_fixed_value(value: &FixedValue) -> &str {
    if value.is_likely_secret() { r#""[redacted]""# } else { value.as_json() }
}

#[derive(Debug)]
pub(crate) struct MappingIndex {
    entries: IdTable<Mapping>,
    by_exposed_name: MappingsByName,
    by_local_name: MappingsByName,
    resources: ResourceIndex<Id<Mapping>>,
    by_capability: HashMap<Id<Capability>, Vec<Id<Mapping>>>,
}

/// A kind, and either an exposed name, or an upstream with a local name.
type MappingKey<'a> = (MappingKind, Option<UpstreamId>, &'a str);

/// Stores only ids, and reads each key from its mapping.
#[derive(Debug)]
struct MappingsByName {
    ids: HashTable<Id<Mapping>>,
    hasher: RandomState,
}

impl MappingsByName {
    /// Indexes the tools and the prompts of `entries`.
    fn new(entries: &IdTable<Mapping>, get_key: impl Fn(&Mapping) -> MappingKey<'_>) -> Self {
        let hasher = RandomState::default();
        let mut ids = HashTable::with_capacity(entries.as_slice().len());
        let hash_entry = |id: &Id<Mapping>| hasher.hash_one(get_key(&entries[*id]));
        for (id, mapping) in entries.iter_entries() {
            if matches!(mapping.kind, MappingKind::Tool | MappingKind::Prompt) {
                let is_match = |other: &Id<Mapping>| get_key(&entries[*other]) == get_key(mapping);
                ids.entry(hash_entry(&id), is_match, hash_entry).insert(id);
            }
        }
        Self { ids, hasher }
    }

    /// `entries` and `get_key` must be those of [`Self::new`].
    fn find_mapping<'a>(
        &self,
        entries: &'a IdTable<Mapping>,
        get_key: impl Fn(&Mapping) -> MappingKey<'_>,
        key: MappingKey<'_>,
    ) -> Option<&'a Mapping> {
        let id = self.ids.find(self.hasher.hash_one(key), |id| get_key(&entries[*id]) == key)?;
        Some(&entries[*id])
    }
}

fn get_exposed_key(mapping: &Mapping) -> MappingKey<'_> {
    (mapping.kind, None, &mapping.exposed_name)
}

fn get_local_key(mapping: &Mapping) -> MappingKey<'_> {
    (mapping.kind, Some(mapping.upstream), &mapping.local_name)
}

impl MappingIndex {
    pub(crate) fn new(entries: IdTable<Mapping>) -> Self {
        let mut resources = ResourceIndex::default();
        let mut by_capability = HashMap::<_, Vec<_>>::default();
        for (id, mapping) in entries.iter_entries() {
            by_capability.entry(mapping.capability_id).or_default().push(id);
            match mapping.kind {
                MappingKind::Resource => resources.add_exact(&mapping.name, id),
                MappingKind::ResourcePrefix => resources.add_prefix(&mapping.name, id),
                MappingKind::Tool | MappingKind::Prompt => {}
            }
        }
        let by_exposed_name = MappingsByName::new(&entries, get_exposed_key);
        let by_local_name = MappingsByName::new(&entries, get_local_key);
        Self { entries, by_exposed_name, by_local_name, resources, by_capability }
    }

    pub(crate) fn iter_by_capability(
        &self,
        capability: Id<Capability>,
    ) -> impl Iterator<Item = &Mapping> {
        self.by_capability.get(&capability).into_iter().flatten().map(|id| &self.entries[*id])
    }

    /// Iterates over the upstreams that map `capability`, each once, without visiting every mapping.
    pub(crate) fn iter_upstreams(
        &self,
        capability: Id<Capability>,
    ) -> impl Iterator<Item = UpstreamId> {
        let mut ids = self.by_capability.get(&capability).map_or_default(Vec::as_slice);
        std::iter::from_fn(move || {
            // The mappings of one upstream are adjacent.
            let upstream = self.entries[*ids.first()?].upstream;
            ids = ids.split_at(ids.partition_point(|id| self.entries[*id].upstream == upstream)).1;
            Some(upstream)
        })
    }

    fn find_by_exposed_name(&self, kind: MappingKind, name: &str) -> Option<&Mapping> {
        self.by_exposed_name.find_mapping(&self.entries, get_exposed_key, (kind, None, name))
    }

    fn find_by_local_name(
        &self,
        kind: MappingKind,
        upstream: UpstreamId,
        name: &str,
    ) -> Option<&Mapping> {
        self.by_local_name.find_mapping(&self.entries, get_local_key, (kind, Some(upstream), name))
    }
}

impl CompiledPolicy {
    /// Returns all mappings in declaration order.
    pub fn list_mappings(&self) -> &[Mapping] {
        self.mappings.entries.as_slice()
    }

    pub fn iter_tools(&self) -> impl Iterator<Item = &Mapping> {
        self.list_mappings().iter().filter(|mapping| mapping.kind == MappingKind::Tool)
    }

    pub fn iter_prompts(&self) -> impl Iterator<Item = &Mapping> {
        self.list_mappings().iter().filter(|mapping| mapping.kind == MappingKind::Prompt)
    }

    pub fn find_tool(&self, exposed_name: &str) -> Option<&Mapping> {
        self.mappings.find_by_exposed_name(MappingKind::Tool, exposed_name)
    }

    pub fn find_prompt(&self, exposed_name: &str) -> Option<&Mapping> {
        self.mappings.find_by_exposed_name(MappingKind::Prompt, exposed_name)
    }

    pub fn find_upstream_tool(&self, upstream: UpstreamId, local_name: &str) -> Option<&Mapping> {
        self.mappings.find_by_local_name(MappingKind::Tool, upstream, local_name)
    }

    pub fn find_upstream_prompt(&self, upstream: UpstreamId, local_name: &str) -> Option<&Mapping> {
        self.mappings.find_by_local_name(MappingKind::Prompt, upstream, local_name)
    }

    /// Returns the mapping of a URI, or of a URI template whose literal prefix is under a
    /// `uriPrefix`.
    pub fn find_resource(&self, uri: &str) -> Option<&Mapping> {
        self.mappings.resources.find_target(uri).map(|id| &self.mappings.entries[*id])
    }
}
