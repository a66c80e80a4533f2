//! Reads the policy at startup, and seeds an empty store with `--initial-policy`.

use std::sync::Arc;

use mcpizer_drafts::Publication;

use crate::documents::PolicyDocuments;
use crate::error::{ErrorCode, RuntimeError};
use crate::services;
use crate::services::RuntimeServices;
use crate::sources::STORE;
use crate::storage::require_master_key;
use crate::{ServeConfig, issuers};

impl ServeConfig {
    /// Fails unless exactly one of `catalog` and `discover` is set.
    pub fn require_catalog_source(&self) -> Result<(), RuntimeError> {
        if self.catalog.is_some() != self.discover {
            return Ok(());
        }
        let hint = "`mcpizer catalog POLICY --output FILE` writes a catalog to review; --discover trusts the upstreams";
        Err(RuntimeError::new_usage_error("give either --catalog FILE or --discover")
            .with_hint(hint))
    }

    /// Reads the documents that `serve` would start with. It writes nothing.
    pub fn read_documents(&self) -> Result<PolicyDocuments, RuntimeError> {
        if self.initial_policy.is_some() && self.policy.as_os_str() != STORE {
            return Err(RuntimeError::new_usage_error(
                "--initial-policy requires `store:` as the policy location",
            ));
        }
        let read =
            |policy| PolicyDocuments::from_locations(policy, self.catalog.as_deref(), &self.store);
        match (read(&self.policy), &self.initial_policy) {
            (Err(error), Some(initial)) if error.code() == ErrorCode::NothingPublished => {
                read(initial)
            }
            (Ok(published), Some(_)) => {
                tracing::info!("the store has a published policy, so --initial-policy is not used");
                Ok(published)
            }
            (documents, _) => documents,
        }
    }

    /// Protects the policy, the catalog, the audit file and the TLS files from stdio servers.
    pub fn protect_files(&self, documents: &PolicyDocuments, services: &RuntimeServices) {
        documents.protect_files(services);
        self.audit.protect_files(&services.sandbox);
        self.listener.protect_files(&services.sandbox);
    }

    /// As [`Self::read_documents`], but first publishes the initial policy if the store has none.
    /// An invalid one is returned unpublished.
    pub fn read_or_seed_documents(&self) -> Result<PolicyDocuments, RuntimeError> {
        let documents = self.read_documents()?;
        let is_initial = self.initial_policy.is_some() && !documents.policy.location.is_store();
        let compiled = is_initial.then(|| documents.compile()).transpose()?;
        let Some(compiled_policy) = compiled.and_then(|compiled| compiled.compiled_policy) else {
            return Ok(documents);
        };
        services::run_with_services(async |services| {
            // Check first: once published, a policy that cannot start would take precedence over
            // the corrected `--initial-policy` file.
            let (compiled_policy, storage) =
                (Arc::new(compiled_policy), self.store.build_storage(&services)?);
            require_master_key(&compiled_policy, &storage)?;
            issuers::accept_at_startup(self, &compiled_policy, &services).await?;
            if self.discover {
                self.protect_files(&documents, &services);
                let catalog = services.discover_catalog(&compiled_policy).await?;
                catalog
                    .map_err(|errors| services::build_discovery_error(&compiled_policy, &errors))?;
            }
            let seeded = Publication::publish_if_empty(&storage, &documents.policy.to_text()).await;
            seeded.map_err(|error| self.store.build_publish_error(error))
        })?;
        // Another replica may have published its policy first.
        Ok(PolicyDocuments {
            policy: PolicyDocuments::from_locations(&self.policy, None, &self.store)?.policy,
            ..documents
        })
    }
}
