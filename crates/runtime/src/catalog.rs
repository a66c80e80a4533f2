//! Discovers the live catalog outside a gateway, and compares it with a pinned one.

use std::path::Path;
use std::sync::Arc;

use mcpizer_mcp_client::DiscoveryScope;
use mcpizer_mcp_client::drift::CatalogDrift;
use mcpizer_policy::Quoted;
use mcpizer_policy_engine::{Catalog, CompiledPolicy};

use crate::admin::parse_principal_id;
use crate::services::{self, build_discovery_error};
use crate::{PolicyDocuments, RuntimeError, SourceDocument, StoreConfig};

/// The inputs of `catalog`, `sync` and `add`: a policy, and optionally the catalog to check for drift.
pub struct CatalogInspection {
    /// The documents to compile. They include the pinned catalog only if it is invalid, so that its
    /// errors are reported: a definition that a valid one lacks is drift, and not a policy error.
    pub documents: PolicyDocuments,
    pinned: Option<(SourceDocument, Catalog)>,
    store: StoreConfig,
}

impl CatalogInspection {
    /// Reads both locations. It blocks, so it must not be called inside an async runtime.
    pub fn read_documents(
        policy: &Path,
        pinned_catalog: Option<&Path>,
        store: StoreConfig,
    ) -> Result<Self, RuntimeError> {
        let mut documents = PolicyDocuments::from_locations(policy, pinned_catalog, &store)?;
        let parsed = documents.catalog.as_ref().map(SourceDocument::parse_catalog).transpose()?;
        let catalog = parsed.filter(|parsed| !parsed.has_errors()).map(|parsed| parsed.document);
        let pinned = documents.catalog.take_if(|_| catalog.is_some()).zip(catalog);
        Ok(Self { documents, pinned, store })
    }

    /// Returns the pinned catalog's document and content, if there is a valid one.
    pub fn get_pinned_catalog(&self) -> Option<(&SourceDocument, &Catalog)> {
        self.pinned.as_ref().map(|(document, catalog)| (document, catalog))
    }

    /// Returns the definitions of the upstreams in `scope`, discovered with the personal accounts of
    /// `principal` if one is given. It blocks, like [`Self::read_documents`].
    pub fn discover_live_catalog(
        &self,
        compiled_policy: &Arc<CompiledPolicy>,
        principal: Option<&str>,
        scope: DiscoveryScope,
    ) -> Result<Catalog, RuntimeError> {
        if let Some(id) =
            scope.upstream_ids.iter().find(|id| compiled_policy.find_upstream(id).is_none())
        {
            return Err(RuntimeError::new_usage_error(format!(
                "the policy has no upstream {}",
                Quoted(id)
            )));
        }
        let discovered = services::run_with_services(async |mut services| {
            services.discovery_scope = scope;
            self.documents.protect_files(&services);
            if let Some((document, _)) = &self.pinned {
                document.location.protect_files(&services.sandbox);
            }
            let storage = self.store.build_storage(&services)?;
            let Some(principal) = principal else {
                return services.discover_catalog(compiled_policy).await;
            };
            services
                .discover_catalog_as(compiled_policy, parse_principal_id(principal)?.0, &storage)
                .await
        })?;
        discovered.map_err(|errors| build_discovery_error(compiled_policy, &errors))
    }

    /// Returns how `live` differs from the pinned catalog, or `None` if there is none.
    pub fn compute_drift<'a>(&'a self, live: &'a Catalog) -> Option<CatalogDrift<'a>> {
        let (document, pinned) = self.pinned.as_ref()?;
        Some(CatalogDrift::from_catalogs(&document.origin, pinned, live))
    }
}
