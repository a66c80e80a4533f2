//! Builds an [`ExposedCatalog`] from a policy and the upstreams' definitions.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use mcpizer_mcp_client::get_catalog_section;
use mcpizer_openapi::{HttpOperation, InvalidOperationError, ReservedNames};
use mcpizer_policy_engine::document::{CatalogDefinition, Transport};
use mcpizer_policy_engine::{Catalog, CompiledPolicy, Mapping, MappingKind};
use mcpizer_protocol::headers::{HeaderAnnotationError, MirroredArguments};
use mcpizer_protocol::{ListKind, Object, RpcError, bridge, json, meta};
use tracing::warn;

use super::apps::AppIndex;
use super::fixed_schema::remove_fixed_arguments;
use super::instructions::ExposedInstructions;
use super::list_cache::ListCache;
use super::repair::repair_definition;
use super::search::{LazyToolIndex, SearchAccess};
use super::target::ToolSettings;
use super::{CatalogOrigin, ExposedCatalog, ListEntry, iter_resource_mappings};
use crate::argument_schema::{ArgumentSchema, SchemaDepthError};
use crate::builtin::BuiltinUpstream;
use crate::idempotency_key::{KeyArgumentMode, require_key_argument};

/// The reason why a tool's definition cannot be exposed.
#[derive(Debug, thiserror::Error)]
enum ToolDefinitionError {
    #[error(transparent)]
    SchemaDepth(#[from] SchemaDepthError),
    #[error(transparent)]
    MirroredArgument(#[from] HeaderAnnotationError),
    #[error(transparent)]
    HttpOperation(#[from] InvalidOperationError),
    #[error("its `inputSchema` has no argument `{0}`, which an `optional` condition tests")]
    MissingOptionalArgument(String),
}

impl ExposedCatalog {
    pub(crate) fn new(
        compiled_policy: &Arc<CompiledPolicy>,
        catalog: &Catalog,
        origin: CatalogOrigin,
        builtin: Option<&Arc<dyn BuiltinUpstream>>,
    ) -> Self {
        let mut exposed = Self {
            compiled_policy: Arc::clone(compiled_policy),
            entries: HashMap::default(),
            tools: compiled_policy.list_mappings().iter().map(|_| None).collect(),
            prompts: HashSet::default(),
            apps: AppIndex::default(),
            has_mirrored_arguments: false,
            has_approvals: compiled_policy.has_approvals() || compiled_policy.has_confirmations(),
            has_keyed_tools: compiled_policy
                .iter_tools()
                .any(|mapping| mapping.requires_idempotency_key),
            instructions: ExposedInstructions::new(compiled_policy, catalog),
            list_cache: ListCache::new(),
            search_index: LazyToolIndex::default(),
        };
        for mapping in compiled_policy.list_mappings() {
            let upstream = compiled_policy.get_upstream(mapping.upstream);
            let find_definition = |list| {
                let definition =
                    catalog.get(get_catalog_section(list), &upstream.id, &mapping.name);
                prepare_definition(list, mapping, definition?)
            };
            match mapping.kind {
                MappingKind::Tool => {
                    let builtin = builtin.filter(|_| upstream.transport.value == Transport::Drafts);
                    if let Some(definition) = find_definition(ListKind::Tools)
                        && let Err(error) =
                            exposed.add_tool(mapping, definition, catalog, origin, builtin)
                    {
                        warn!("the tool `{}` is not exposed: {error}", mapping.exposed_name);
                    }
                }
                MappingKind::Prompt => {
                    if let Some(definition) = find_definition(ListKind::Prompts) {
                        exposed.prompts.insert(mapping.exposed_name.clone());
                        exposed.add_entry(ListKind::Prompts, mapping, definition);
                    }
                }
                MappingKind::Resource | MappingKind::ResourcePrefix => {}
            }
        }
        let tools =
            exposed.entries.get(&ListKind::Tools).into_iter().flatten().filter_map(|entry| {
                Some((compiled_policy.list_mappings().get(entry.mapping_index)?, &entry.definition))
            });
        exposed.apps = AppIndex::new(compiled_policy, catalog, tools);
        for list in [ListKind::Resources, ListKind::Templates] {
            for definition in catalog.iter_section(get_catalog_section(list)) {
                // One upstream must not list a resource under another's prefix.
                let mapping =
                    iter_resource_mappings(compiled_policy, &exposed.apps, definition.name()).find(
                        |mapping| {
                            compiled_policy.get_upstream(mapping.upstream).id.as_str()
                                == definition.upstream()
                        },
                    );
                if let Some(mapping) = mapping
                    && let Some(definition) = prepare_definition(list, mapping, definition)
                {
                    exposed.add_entry(list, mapping, definition);
                }
            }
        }
        exposed
    }

    fn add_tool(
        &mut self,
        mapping: &Mapping,
        mut definition: Object,
        catalog: &Catalog,
        origin: CatalogOrigin,
        builtin: Option<&Arc<dyn BuiltinUpstream>>,
    ) -> Result<(), ToolDefinitionError> {
        // Validation reports this for a pinned catalog, but a discovered one is not validated.
        if let Some(schema_json) = definition.get("inputSchema")
            && let Some(pointer) =
                self.compiled_policy.find_missing_optional_argument(mapping, schema_json)
        {
            return Err(ToolDefinitionError::MissingOptionalArgument(pointer.to_string()));
        }
        // A built-in tool validates its arguments itself.
        let is_enforced = origin == CatalogOrigin::Pinned && builtin.is_none();
        let schema_json = definition.get("inputSchema").filter(|_| is_enforced);
        let argument_schema = schema_json.map(ArgumentSchema::compile).transpose()?.flatten();
        if argument_schema.as_ref().is_some_and(ArgumentSchema::has_unsupported_pattern) {
            warn!(
                "the `inputSchema` of the tool `{}` has an unsupported pattern for property names, which matches no name",
                mapping.exposed_name
            );
        }
        let needs_validation = self.has_approvals && builtin.is_none();
        let input_schema_json =
            definition.get("inputSchema").filter(|_| needs_validation).map(Box::from);
        let mirrored_arguments = MirroredArguments::from_tool(&definition)?;
        remove_fixed_arguments(&mut definition, mapping);
        let key_argument_mode = if mapping.requires_idempotency_key {
            let mode = require_key_argument(&mut definition);
            // A built-in tool never takes the key, even if an edited catalog declares it.
            if builtin.is_some() { KeyArgumentMode::Removed } else { mode }
        } else {
            KeyArgumentMode::Ignored
        };
        let settings = ToolSettings {
            key_argument_mode,
            argument_schema,
            input_schema_json,
            builtin: builtin.cloned(),
            mirrored_arguments,
            exposed_mirrored_arguments: MirroredArguments::from_tool(&definition)?,
            http_operation: read_http_operation(&self.compiled_policy, catalog, mapping)?,
            requires_task: bridge::requires_task(&definition),
            search_access: SearchAccess::from_tool(&definition),
        };
        self.has_mirrored_arguments |= !settings.exposed_mirrored_arguments.is_empty();
        let mapping_index = self.compiled_policy.list_mappings().element_offset(mapping);
        if let Some(slot) = mapping_index.and_then(|index| self.tools.get_mut(index)) {
            *slot = Some(settings);
        }
        self.add_entry(ListKind::Tools, mapping, definition);
        Ok(())
    }

    fn add_entry(&mut self, list: ListKind, mapping: &Mapping, definition: Object) {
        let mapping_index = self.compiled_policy.list_mappings().element_offset(mapping);
        let is_searchable = list == ListKind::Tools
            && (self.get_tool_settings(mapping))
                .is_some_and(|tool| tool.search_access != SearchAccess::Hidden);
        let entry = mapping_index.map(|mapping_index| ListEntry {
            mapping_index,
            definition: compact_definition(definition),
            is_searchable,
        });
        self.entries.entry(list).or_default().extend(entry);
    }
}

/// Returns `definition` without the text of its replaced members, and without spare capacity.
fn compact_definition(definition: Object) -> Object {
    // Unlike a parsed object, a clone has a member table of the exact size.
    Object::parse(definition.to_json()).as_ref().map_or(definition, Object::clone)
}

/// Returns the operation of the tool of `mapping`, if its upstream is a REST API.
fn read_http_operation(
    compiled_policy: &CompiledPolicy,
    catalog: &Catalog,
    mapping: &Mapping,
) -> Result<Option<Box<HttpOperation>>, InvalidOperationError> {
    let upstream = compiled_policy.get_upstream(mapping.upstream);
    let Transport::OpenApi(transport, _) = &upstream.transport.value else { return Ok(None) };
    let definition = catalog.get(get_catalog_section(ListKind::Tools), &upstream.id, &mapping.name);
    let json = definition.ok_or(InvalidOperationError::Missing)?.json().get();
    let operation =
        HttpOperation::from_definition(json, &ReservedNames::from_transport(transport))?;
    Ok(Some(Box::new(operation)))
}

/// Returns `definition` as clients may receive it: repaired, with the overrides of `mapping`, and
/// without the `_meta` keys that are not relayed. Returns `None` if it cannot be repaired.
fn prepare_definition(
    list: ListKind,
    mapping: &Mapping,
    definition: &CatalogDefinition,
) -> Option<Object> {
    let (kind, name, upstream) = (
        mapping.kind.as_label(),
        RpcError::truncate_text(definition.name()),
        definition.upstream(),
    );
    let (mut object, repairs) = repair_definition(list, definition.json().get())
        .inspect_err(|error| {
            warn!("the {kind} `{name}` of upstream `{upstream}` is not listed: {error}");
        })
        .ok()?;
    if !repairs.is_empty() {
        warn!("repaired the {kind} `{name}` of upstream `{upstream}` for clients: {repairs}");
    }
    meta::strip_hop_keys(&mut object);
    // A view has its tool's mapping, whose overrides describe only the tool.
    if mapping.kind == MappingKind::Tool && list != ListKind::Tools {
        return Some(object);
    }
    if let Some(description) = &mapping.overrides.description {
        object.set("description", json::quote_string(description));
    }
    if let Some(annotations) = &mapping.overrides.annotations {
        object.set("annotations", annotations.clone());
    }
    Some(object)
}
