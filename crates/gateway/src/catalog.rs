//! The definitions of a catalog that the policy maps, and the lookup of a call's target in them.

mod apps;
mod builder;
mod fixed_schema;
mod instructions;
mod list_cache;
mod listing;
mod output_schema;
mod repair;
mod search;
mod target;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use mcpizer_policy_engine::{
    CompiledPolicy, DecisionIntent, Mapping, MappingKind, Principal, UpstreamId,
};
use mcpizer_protocol::{ListKind, Object};

use crate::call_target::CallTarget;
use apps::AppIndex;
use instructions::ExposedInstructions;
use list_cache::ListCache;
pub(crate) use list_cache::ListVariant;
use search::LazyToolIndex;
pub(crate) use search::SearchAccess;
pub(crate) use target::ResolvedTarget;
use target::ToolSettings;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CatalogOrigin {
    /// A reviewed file: its schemas are enforced, and drift from it is logged.
    Pinned,
    Discovered,
}

/// The tools, prompts and resources that one policy exposes from one catalog.
pub(crate) struct ExposedCatalog {
    compiled_policy: Arc<CompiledPolicy>,
    entries: HashMap<ListKind, Vec<ListEntry>>,
    /// By index into [`CompiledPolicy::list_mappings`]. A mapped tool that its upstream does not
    /// define is not exposed, and has `None`.
    tools: Box<[Option<ToolSettings>]>,
    prompts: HashSet<String>,
    apps: AppIndex,
    has_mirrored_arguments: bool,
    has_keyed_tools: bool,
    has_approvals: bool,
    instructions: ExposedInstructions,
    list_cache: ListCache,
    search_index: LazyToolIndex,
}

struct ListEntry {
    /// An index into [`CompiledPolicy::mappings`].
    mapping_index: usize,
    definition: Object,
    /// Whether this is a tool that a search can find.
    is_searchable: bool,
}

impl ExposedCatalog {
    /// Looks up `target` at the endpoint of `upstream_filter`, or at that of all upstreams.
    ///
    /// A name is never split, because a tool's upstream name may contain `__`.
    pub(crate) fn resolve_target(
        &self,
        upstream_filter: Option<UpstreamId>,
        target: &CallTarget,
    ) -> Option<ResolvedTarget<'_>> {
        let compiled_policy = &self.compiled_policy;
        let (mapping, tool) = match target {
            CallTarget::Tool(name) => {
                let mapping = self.find_tool(upstream_filter, name)?;
                (mapping, Some(self.get_tool_settings(mapping)?))
            }
            CallTarget::Prompt(name) => {
                let mapping = upstream_filter.map_or_else(
                    || compiled_policy.find_prompt(name),
                    |upstream| compiled_policy.find_upstream_prompt(upstream, name),
                );
                (mapping.filter(|mapping| self.prompts.contains(&mapping.exposed_name))?, None)
            }
            CallTarget::Resource(uri) | CallTarget::Template(uri) => {
                let mapping = compiled_policy.find_resource(uri);
                (mapping.filter(|mapping| matches_filter(mapping, upstream_filter))?, None)
            }
        };
        let upstream = &compiled_policy.get_upstream(mapping.upstream).id;
        Some(ResolvedTarget { mapping, upstream, tool })
    }

    /// Returns whether an exposed tool has the MCP Apps view `uri`.
    pub(crate) fn is_view(&self, uri: &str) -> bool {
        self.apps.is_view(uri)
    }

    /// Resolves the view `uri` to the first of its mappings that `principal` can list, or else to
    /// the first, whose decision is a denial. Returns `None` if several upstreams could serve it.
    pub(crate) fn resolve_view(
        &self,
        principal: &Principal,
        upstream_filter: Option<UpstreamId>,
        uri: &str,
        now: Timestamp,
    ) -> Option<ResolvedTarget<'_>> {
        let iter_mappings = || iter_resource_mappings(&self.compiled_policy, &self.apps, uri);
        let mut listed = iter_mappings()
            .filter(|mapping| self.can_list(principal, upstream_filter, mapping, now));
        let mapping = (listed.next())
            .or_else(|| iter_mappings().find(|mapping| matches_filter(mapping, upstream_filter)))?;
        let upstream = &self.compiled_policy.get_upstream(mapping.upstream).id;
        (listed.all(|other| other.upstream == mapping.upstream)).then_some(ResolvedTarget {
            mapping,
            upstream,
            tool: None,
        })
    }

    /// Returns the tools that `target` could mean as an alias, or could belong to as a view.
    pub(crate) fn list_app_candidates(&self, target: &CallTarget) -> Vec<&Mapping> {
        let (apps, compiled_policy) = (&self.apps, &*self.compiled_policy);
        match target {
            CallTarget::Tool(name) => apps.iter_alias_candidates(compiled_policy, name).collect(),
            CallTarget::Resource(uri) => apps.iter_view_tools(compiled_policy, uri).collect(),
            CallTarget::Prompt(_) | CallTarget::Template(_) => Vec::new(),
        }
    }

    /// Returns whether `principal` may list `mapping`, by the same decision that a call uses.
    pub(crate) fn can_list(
        &self,
        principal: &Principal,
        upstream_filter: Option<UpstreamId>,
        mapping: &Mapping,
        now: Timestamp,
    ) -> bool {
        matches_filter(mapping, upstream_filter)
            && self
                .compiled_policy
                .decide_access(principal, mapping, DecisionIntent::List, now)
                .is_ok()
    }

    /// Returns the instructions of the upstreams of which `principal` may list anything.
    pub(crate) fn get_instructions(
        &self,
        principal: &Principal,
        upstream_filter: Option<UpstreamId>,
    ) -> Option<String> {
        let now = Timestamp::now();
        self.instructions.render_text(&self.compiled_policy, upstream_filter, |mapping| {
            self.is_defined(mapping) && self.can_list(principal, upstream_filter, mapping, now)
        })
    }

    /// Returns whether the upstream of `mapping` defines it.
    pub(crate) fn is_defined(&self, mapping: &Mapping) -> bool {
        match mapping.kind {
            MappingKind::Tool => self.get_tool_settings(mapping).is_some(),
            MappingKind::Prompt => self.prompts.contains(&mapping.exposed_name),
            MappingKind::Resource | MappingKind::ResourcePrefix => true,
        }
    }

    /// Returns whether any tool requires an idempotency key.
    pub(crate) fn has_keyed_tools(&self) -> bool {
        self.has_keyed_tools
    }

    /// Returns whether any tool mirrors an argument into a header.
    pub(crate) fn has_mirrored_arguments(&self) -> bool {
        self.has_mirrored_arguments
    }

    /// Returns `None` unless `mapping` is an exposed tool of this catalog's policy.
    fn get_tool_settings(&self, mapping: &Mapping) -> Option<&ToolSettings> {
        self.tools.get(self.compiled_policy.list_mappings().element_offset(mapping)?)?.as_ref()
    }

    /// Returns the tool that has `name` at the endpoint, or else the one that views call by `name`.
    fn find_tool(&self, upstream_filter: Option<UpstreamId>, name: &str) -> Option<&Mapping> {
        let compiled_policy = &self.compiled_policy;
        let mapping = upstream_filter.map_or_else(
            || compiled_policy.find_tool(name),
            |upstream| compiled_policy.find_upstream_tool(upstream, name),
        );
        mapping.or_else(|| self.apps.find_aliased_tool(compiled_policy, upstream_filter, name))
    }
}

/// Iterates over the resource mapping that matches `uri`, and then the tools whose view it is.
///
/// An upstream chooses its views, so they override neither an exact mapping nor another upstream's.
fn iter_resource_mappings<'a>(
    compiled_policy: &'a CompiledPolicy,
    apps: &AppIndex,
    uri: &str,
) -> impl Iterator<Item = &'a Mapping> {
    let resource = compiled_policy.find_resource(uri);
    let tools = apps.iter_view_tools(compiled_policy, uri).filter(move |tool| {
        resource.is_none_or(|resource| {
            resource.upstream == tool.upstream && resource.kind == MappingKind::ResourcePrefix
        })
    });
    resource.into_iter().chain(tools)
}

fn matches_filter(mapping: &Mapping, upstream_filter: Option<UpstreamId>) -> bool {
    upstream_filter.is_none_or(|upstream| upstream == mapping.upstream)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_fixture::{build_principal, compile_policy, parse_catalog};

    fn build_catalog(compiled_policy: &Arc<CompiledPolicy>) -> ExposedCatalog {
        ExposedCatalog::new(compiled_policy, &parse_catalog(), CatalogOrigin::Pinned, None)
    }

    #[test]
    fn tool_resolves_only_if_defined_and_under_the_name_of_its_endpoint() {
        let compiled_policy = compile_policy();
        let catalog = build_catalog(&compiled_policy);
        let upstream = Some(compiled_policy.find_upstream("up").unwrap().handle);
        for (upstream_filter, name, expected) in [
            (None, "up__pay", Some("up")),
            (None, "pay", None),
            (None, "up__undefined", None),
            (upstream, "pay", Some("up")),
            (upstream, "own__create_draft", None),
        ] {
            let target = catalog.resolve_target(upstream_filter, &CallTarget::Tool(name.into()));
            assert_eq!(target.map(|target| target.upstream), expected, "{name}");
        }
    }

    #[test]
    fn list_has_only_granted_tools_and_is_shared_by_equal_views() {
        let compiled_policy = compile_policy();
        let catalog = build_catalog(&compiled_policy);
        let [ana, bo, cy] = ["ana", "bo", "cy"].map(|issuer| {
            let variant = ListVariant {
                list: ListKind::Tools,
                upstream_filter: None,
                is_modern: true,
                supports_apps: false,
            };
            catalog.get_list_json(&build_principal(&compiled_policy, issuer), variant)
        });
        assert!(ana.contains("up__pay") && !ana.contains("undefined"), "{ana}");
        assert_eq!(&*bo, "[]");
        assert!(Arc::ptr_eq(&bo, &cy));
    }
}
