//! Links tools, prompts and resources to their capabilities.

use std::sync::Arc;

use foldhash::HashSet;
use mcpizer_access::{self as access, Id, IdTable};
use mcpizer_policy::{
    MemoryError, Name, SourceLocation, Spanned, Tool, ToolAnnotations, Transport,
};

use super::PolicyLinker;
use super::estimates::estimate_copied_names;
use crate::arguments::ParameterBindings;
use crate::compiled_policy::{Capability, Upstream};
use crate::mapping::{Mapping, MappingIndex, MappingKind, MappingOverrides};
use crate::paths::{list_roots, parse_file_prefix};

/// The fields common to tool, prompt and resource mappings.
struct DeclaredMapping<'a> {
    kind: MappingKind,
    name: &'a Name,
    local_name: &'a Name,
    capability: &'a Name,
    source: &'a SourceLocation,
    description: Option<&'a str>,
    tool: Option<&'a Tool>,
}

impl PolicyLinker<'_> {
    /// Links all mappings. The grants and the flow rules must be linked first.
    pub(super) fn link_mappings(
        &mut self,
        upstreams: &IdTable<Upstream>,
        capabilities: &IdTable<access::Capability, Capability>,
    ) -> Result<MappingIndex, MemoryError> {
        let grants = self.declared.grants.as_slice().iter();
        let flow_rules = (self.declared.flow_rules.as_slice().iter())
            .filter(|rule| list_roots(rule.iter_conditions()).next().is_some());
        let path_capabilities: HashSet<_> = grants
            .filter(|grant| list_roots(&grant.conditions).next().is_some())
            .flat_map(|grant| grant.capabilities.iter().copied())
            .chain(flow_rules.flat_map(|rule| rule.capabilities.iter().copied()))
            .collect();
        let entries = upstreams
            .as_slice()
            .iter()
            .flat_map(|u| iter_declared_mappings(u).map(move |entry| (u, entry)));
        let mapping_count = entries.clone().count();
        self.budget.reserve_retained(size_of::<Mapping>() * mapping_count)?;
        let mut mappings = Vec::with_capacity(mapping_count);
        for (upstream, entry) in entries {
            let Some(&id) = self.names.capabilities.get(entry.capability.as_str()) else {
                continue;
            };
            // The exposed name repeats the upstream's id, in a string that may have spare capacity.
            let name_bytes = 2 * upstream.id.len();
            self.budget.reserve_retained(name_bytes + estimate_copied_names(&capabilities[id]))?;
            mappings.extend(self.link_mapping(upstream, &entry, capabilities, &path_capabilities));
        }
        Ok(MappingIndex::new(mappings.into()))
    }

    fn link_mapping(
        &mut self,
        upstream: &Upstream,
        entry: &DeclaredMapping<'_>,
        capabilities: &IdTable<access::Capability, Capability>,
        path_capabilities: &HashSet<Id<access::Capability>>,
    ) -> Option<Mapping> {
        let DeclaredMapping { kind, name, local_name, capability, source, description, tool } =
            *entry;
        let declared_id = *self.names.capabilities.get(capability.as_str())?;
        let capability_id = self.routes.find_partition(declared_id, upstream.handle);
        let bindings =
            match tool.filter(|tool| !tool.parameters.is_empty() || !tool.fixed.is_empty()) {
                Some(tool) => ParameterBindings::new(&capabilities[capability_id], Some(tool)),
                None => capabilities[capability_id].bindings.clone(),
            };
        let rule = self.declared.capabilities.get_mut(capability_id)?;
        rule.is_realized = true;
        let is_guarded = !rule.flow_rules.is_empty();
        let unbound = bindings.list_unbound();
        let is_valid = tool.is_some_and(|tool| tool.parameters.is_valid());
        if is_valid && !unbound.is_empty() && !rule.unbound.contains(&unbound) {
            rule.unbound.push(unbound);
        }
        let restricts_paths = path_capabilities.contains(&capability_id)
            || (kind == MappingKind::ResourcePrefix && parse_file_prefix(name).is_some());
        Some(Mapping {
            kind,
            upstream: upstream.handle,
            name: name.to_string(),
            local_name: local_name.to_string(),
            exposed_name: match kind {
                MappingKind::Tool | MappingKind::Prompt => upstream.format_exposed_name(local_name),
                MappingKind::Resource | MappingKind::ResourcePrefix => name.to_string(),
            },
            capability: capability.to_string(),
            requires_idempotency_key: tool
                .is_some_and(|tool| upstream.requires_idempotency_key(tool)),
            resolves_paths: restricts_paths
                && matches!(upstream.transport.value, Transport::Stdio(_)),
            labels: capabilities[capability_id].added_labels.clone(),
            is_guarded,
            location: self.build_location(source),
            overrides: self.link_overrides(description, tool),
            capability_id,
            bindings,
        })
    }

    fn link_overrides(
        &self,
        description: Option<&str>,
        tool: Option<&Tool>,
    ) -> Arc<MappingOverrides> {
        let overrides = MappingOverrides {
            description: description.map(str::to_owned),
            annotations: tool
                .and_then(|tool| tool.annotations.as_deref())
                .map(ToolAnnotations::to_json),
            fixed: (tool.into_iter().flat_map(|tool| tool.fixed.iter()))
                .map(|(name, value)| (name.value.clone(), value.value.clone()))
                .collect(),
        };
        if overrides == *self.empty_overrides {
            Arc::clone(&self.empty_overrides)
        } else {
            Arc::new(overrides)
        }
    }
}

/// Iterates over the capability id of each mapping of `upstream`.
pub(super) fn iter_mapped_capabilities(upstream: &Upstream) -> impl Iterator<Item = &str> {
    iter_declared_mappings(upstream).map(|mapping| mapping.capability.as_str())
}

fn iter_declared_mappings(
    upstream: &Upstream,
) -> impl Iterator<Item = DeclaredMapping<'_>> + Clone {
    let tools =
        upstream.tools.iter().map(|Spanned { value: tool, location: source }| DeclaredMapping {
            kind: MappingKind::Tool,
            name: &tool.name,
            local_name: tool.get_local_name(),
            capability: &tool.capability,
            description: tool.description.as_deref(),
            source,
            tool: Some(tool),
        });
    let prompts = upstream.prompts.iter().map(|Spanned { value: prompt, location: source }| {
        DeclaredMapping {
            kind: MappingKind::Prompt,
            name: &prompt.name,
            local_name: prompt.get_local_name(),
            capability: &prompt.capability,
            description: prompt.description.as_deref(),
            source,
            tool: None,
        }
    });
    let resources =
        upstream.resources.iter().filter_map(|Spanned { value: resource, location: source }| {
            let exact = resource.uri.as_ref().map(|uri| (MappingKind::Resource, uri));
            let prefix = resource.uri_prefix.as_ref().map(|uri| (MappingKind::ResourcePrefix, uri));
            let (kind, uri) = exact.or(prefix)?;
            Some(DeclaredMapping {
                kind,
                name: uri,
                local_name: uri,
                capability: &resource.capability,
                description: resource.description.as_deref(),
                source,
                tool: None,
            })
        });
    tools.chain(prompts).chain(resources)
}
