//! The lists and search results that a principal receives from an [`ExposedCatalog`].

use std::sync::Arc;

use jiff::Timestamp;
use mcpizer_policy_engine::{Mapping, Principal};
use mcpizer_protocol::apps::restrict_to_views;
use mcpizer_protocol::{ListKind, Object, bridge, json};
use mcpizer_tool_search::{EmbeddingModel, SearchQuery};

use super::list_cache::{ListVariant, VisibilityMask};
use super::search::{SearchableTool, rank_tools};
use super::{ExposedCatalog, ListEntry};

impl ExposedCatalog {
    /// Returns the JSON array of the entries of a list that `principal` may use.
    pub(crate) fn get_list_json(
        &self,
        principal: &Arc<Principal>,
        variant: ListVariant,
    ) -> Arc<str> {
        let (entries, mask) = (self.get_entries(variant.list), self.get_mask(principal, variant));
        self.list_cache.get_json(variant, mask, |mask| self.render_list(variant, entries, mask))
    }

    /// Returns the definitions that best match `query`, among the tools that `principal` may list.
    pub(crate) fn search_tools(
        &self,
        principal: &Arc<Principal>,
        variant: ListVariant,
        query: &SearchQuery,
        model: Option<&Arc<EmbeddingModel>>,
    ) -> Vec<Object> {
        let all_tools = self.get_entries(ListKind::Tools).iter().map(|entry| {
            let mapping = self.compiled_policy.list_mappings().get(entry.mapping_index);
            (mapping.map_or("", |mapping| &mapping.exposed_name), &entry.definition)
        });
        let index = self.search_index.get_or_build(all_tools, model);
        let tools = self.list_searchable_tools(principal, variant);
        rank_tools(index, &tools, query)
            .flat_map(|tool| {
                self.render_tool(variant, tool.mapping, tool.name, tool.definition.clone())
            })
            .flatten()
            .collect()
    }

    pub(crate) fn is_search_index_built(&self) -> bool {
        self.search_index.is_built()
    }

    /// Returns the ids of the upstreams in which a search by `principal` can find a tool.
    pub(crate) fn list_searchable_upstreams(
        &self,
        principal: &Arc<Principal>,
        variant: ListVariant,
    ) -> Vec<&str> {
        let tools = self.list_searchable_tools(principal, variant).into_iter().flatten();
        let mut upstream_ids: Vec<_> = tools
            .map(|tool| self.compiled_policy.get_upstream(tool.mapping.upstream).id.as_str())
            .collect();
        upstream_ids.dedup();
        upstream_ids
    }

    /// Returns each tool in list order, or `None` for one that `principal` cannot find.
    fn list_searchable_tools(
        &self,
        principal: &Arc<Principal>,
        variant: ListVariant,
    ) -> Vec<Option<SearchableTool<'_>>> {
        let (mask, mappings) =
            (self.get_mask(principal, variant), self.compiled_policy.list_mappings());
        let entries = self.get_entries(ListKind::Tools).iter().zip(mask.iter_bits());
        let tools = entries.map(|(entry, is_visible)| {
            let mapping = mappings.get(entry.mapping_index)?;
            let (name, definition) = (get_listed_name(mapping, variant), &entry.definition);
            (is_visible && entry.is_searchable).then_some(SearchableTool {
                mapping,
                name,
                definition,
            })
        });
        tools.collect()
    }

    fn get_entries(&self, list: ListKind) -> &[ListEntry] {
        self.entries.get(&list).map_or(&[], Vec::as_slice)
    }

    /// Returns which entries of a list `principal` may use.
    fn get_mask(&self, principal: &Arc<Principal>, variant: ListVariant) -> VisibilityMask {
        let (ListVariant { list, upstream_filter, .. }, now) = (variant, Timestamp::now());
        self.list_cache.get_mask(principal, variant, now, || {
            let mask = VisibilityMask::from_predicate(self.get_entries(list), |entry| {
                let mapping = self.compiled_policy.list_mappings().get(entry.mapping_index);
                let uri = (list == ListKind::Resources).then(|| entry.definition.get_string("uri"));
                let mapping = match uri.flatten().filter(|uri| self.is_view(uri)) {
                    Some(uri) => (self.resolve_view(principal, upstream_filter, &uri, now))
                        .map(|view| view.mapping)
                        .filter(|view| {
                            mapping.is_some_and(|entry| entry.upstream == view.upstream)
                        }),
                    None => mapping,
                };
                mapping
                    .is_some_and(|mapping| self.can_list(principal, upstream_filter, mapping, now))
            });
            (mask, self.compiled_policy.find_next_change(now))
        })
    }

    fn render_list(
        &self,
        variant: ListVariant,
        entries: &[ListEntry],
        mask: &VisibilityMask,
    ) -> Arc<str> {
        let definitions = mask.select_visible(entries).filter_map(|entry| {
            let mapping = self.compiled_policy.list_mappings().get(entry.mapping_index)?;
            let name = get_listed_name(mapping, variant);
            let definition = entry.definition.clone();
            Some(match variant.list {
                ListKind::Tools => self.render_tool(variant, mapping, name, definition),
                ListKind::Prompts => [Some(definition.with_text("name", name)), None],
                ListKind::Resources | ListKind::Templates => [Some(definition), None],
            })
        });
        json::build_array(definitions.flatten().flatten().map(|definition| definition.to_json()))
            .into()
    }

    /// Returns a tool's entry under `name`, and its entry under the name by which views call it.
    fn render_tool(
        &self,
        variant: ListVariant,
        mapping: &Mapping,
        name: &str,
        definition: Object,
    ) -> [Option<Object>; 2] {
        let ListVariant { upstream_filter, is_modern, supports_apps, .. } = variant;
        let definition = bridge::adapt_tool(definition, is_modern).with_text("name", name);
        // A host may reject a view's call of a tool that is not listed.
        let has_alias = supports_apps
            && name != mapping.name
            && (self.find_tool(upstream_filter, &mapping.name))
                .is_some_and(|aliased| std::ptr::eq(aliased, mapping));
        let alias = has_alias
            .then(|| restrict_to_views(definition.clone()).with_text("name", &mapping.name));
        [self.apps.adapt_tool(mapping, definition, upstream_filter, supports_apps), alias]
    }
}

fn get_listed_name(mapping: &Mapping, variant: ListVariant) -> &str {
    match variant.upstream_filter {
        Some(_) => &mapping.local_name,
        None => &mapping.exposed_name,
    }
}
