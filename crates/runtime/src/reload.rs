//! Reloads the policy and the catalog when they change, or on SIGHUP.

mod shadow;
mod watch;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mcpizer_audit::ReloadEvent;
use mcpizer_gateway::Gateway;
use mcpizer_gateway::rate_limit::Namespace;
use mcpizer_http_client::Backoff;
use mcpizer_memory::release_freed_memory;
use mcpizer_policy::{Severity, compute_version};
use mcpizer_policy_engine::{Catalog, CompiledPolicy};
use mcpizer_store::Storage;
use tokio::signal::unix::Signal;
use tokio::task::JoinError;
use tokio::time::sleep;

pub(crate) use shadow::ShadowPolicy;
use watch::{FileWatcher, PublicationWatcher};

use crate::SignIn;
use crate::delegation::require_public_url;
use crate::documents::{PolicyDocuments, SourceDocument};
use crate::error::{ErrorCode, RuntimeError};
use crate::format_diagnostic_count;
use crate::services::RuntimeServices;
use crate::signals::ShutdownSignals;
use crate::sources::DocumentLocation;
use crate::storage::require_master_key;
use crate::{ServeConfig, issuers, namespaces, webhooks};

/// The delays between attempts to load a policy for which there was too little memory.
const MEMORY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));

/// The reason for rejecting a reload. `Display` gives one line.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReloadError {
    #[error(transparent)]
    Runtime(#[from] RuntimeError),
    #[error("{first_error} (`mcpizer validate` shows {error_summary})")]
    Invalid { first_error: String, error_summary: String },
    #[error("the compiler task failed: {0}")]
    CompilerTask(#[from] JoinError),
}

/// Watches the policy and the catalog, and swaps in each valid change.
pub struct Reloader {
    policy: Arc<DocumentLocation>,
    catalog: Option<Arc<DocumentLocation>>,
    hangup: Signal,
    active_versions: DocumentVersions,
    /// The versions and the message of the last failed reload, so that each is reported once.
    last_rejection: Option<(Option<DocumentVersions>, String)>,
}

/// The versions of the policy and of the catalog.
type DocumentVersions = (String, Option<String>);

impl Reloader {
    /// Returns `None` if a document cannot be read twice, as with a pipe.
    pub fn new(documents: &PolicyDocuments, signals: &mut ShutdownSignals) -> Option<Self> {
        let is_rereadable =
            |document: &SourceDocument| document.location.get_file_path().is_none_or(Path::is_file);
        if !is_rereadable(&documents.policy)
            || !documents.catalog.as_ref().is_none_or(is_rereadable)
        {
            return None;
        }
        let catalog = documents.catalog.as_ref().map(|catalog| Arc::clone(&catalog.location));
        Some(Self {
            policy: Arc::clone(&documents.policy.location),
            catalog,
            hangup: signals.take_hangup()?,
            active_versions: compute_versions(documents),
            last_rejection: None,
        })
    }

    pub(crate) async fn run_reload_loop(
        mut self,
        config: &ServeConfig,
        namespace: &Namespace,
        gateway: &Arc<Gateway>,
        sign_in: &SignIn,
        services: &RuntimeServices,
    ) -> Infallible {
        let iter_locations = || [&self.policy].into_iter().chain(&self.catalog);
        let has_remote = iter_locations()
            .any(|location| location.get_file_path().is_none() && !location.is_store());
        let files = iter_locations()
            .filter_map(|location| location.get_file_path())
            .map(Into::into)
            .collect();
        let mut file_watcher =
            FileWatcher::new(files, has_remote.then_some(config.reload_interval));
        let mut publication_watcher = PublicationWatcher::default();
        let (mut retry_delay, mut backoff) = (None, MEMORY_BACKOFF);
        loop {
            let is_requested = tokio::select! {
                () = sleep(retry_delay.unwrap_or_default()), if retry_delay.is_some() => false,
                Some(()) = self.hangup.recv() => true,
                () = file_watcher.wait_for_change() => false,
                () = publication_watcher.wait_for_change(gateway.get_storage()), if self.policy.is_store() => false,
            };
            let documents = self.fetch_documents(gateway.get_storage()).await;
            if documents.is_err() {
                publication_watcher = PublicationWatcher::default();
            }
            if is_requested {
                self.last_rejection = None;
            } else if !file_watcher.is_unchanged().await {
                continue;
            }
            let is_retry = retry_delay.take().is_some();
            if !is_retry {
                backoff.reset();
            }
            let read_versions = documents.as_ref().ok().map(compute_versions);
            if read_versions.as_ref() == Some(&self.active_versions) {
                if self.last_rejection.take().is_some() || is_requested {
                    tracing::info!("policy {} is unchanged", self.active_versions.0);
                }
            } else if is_retry
                || read_versions.is_none()
                || self
                    .last_rejection
                    .as_ref()
                    .is_none_or(|(last_rejection, _)| *last_rejection != read_versions)
            {
                let result = async {
                    apply_documents(documents?, config, namespace, gateway, sign_in, services).await
                }
                .await;
                if let Err(ReloadError::Runtime(error)) = &result
                    && error.code() == ErrorCode::InsufficientMemory
                {
                    retry_delay = Some(backoff.next_delay());
                }
                self.report_result(read_versions, result, gateway);
            }
        }
    }

    async fn fetch_documents(&self, storage: &Storage) -> Result<PolicyDocuments, RuntimeError> {
        let fetch = async |location| {
            SourceDocument::fetch_current(Arc::clone(location), Some(storage)).await
        };
        let policy = fetch(&self.policy).await?;
        let catalog = match &self.catalog {
            Some(catalog) => Some(fetch(catalog).await?),
            None => None,
        };
        Ok(PolicyDocuments { policy, catalog })
    }

    fn report_result(
        &mut self,
        read_versions: Option<DocumentVersions>,
        result: Result<(), ReloadError>,
        gateway: &Gateway,
    ) {
        match (read_versions, result) {
            (Some(read_versions), Ok(())) => {
                gateway.record_reload(ReloadEvent::Applied {
                    previous_version: &self.active_versions.0,
                    policy_version: &read_versions.0,
                });
                tracing::info!("reloaded: now serving policy {}", read_versions.0);
                (self.active_versions, self.last_rejection) = (read_versions, None);
            }
            (read_versions, result) => {
                let rejection =
                    (read_versions, result.err().map_or_default(|error| error.to_string()));
                if self.last_rejection.as_ref() != Some(&rejection) {
                    let (policy_version, cause) =
                        (self.active_versions.0.as_str(), rejection.1.as_str());
                    gateway.record_reload(ReloadEvent::Refused { policy_version, cause });
                    tracing::warn!("not reloaded, still serving policy {policy_version}: {cause}");
                }
                self.last_rejection = Some(rejection);
            }
        }
    }
}

fn compute_versions(documents: &PolicyDocuments) -> DocumentVersions {
    (
        compute_version(&documents.policy.bytes),
        documents.catalog.as_ref().map(|catalog| compute_version(&catalog.bytes)),
    )
}

async fn apply_documents(
    documents: PolicyDocuments,
    config: &ServeConfig,
    namespace: &Namespace,
    gateway: &Arc<Gateway>,
    sign_in: &SignIn,
    services: &RuntimeServices,
) -> Result<(), ReloadError> {
    // Compiling a large policy would block the calls that share this thread.
    let compiled =
        tokio::task::spawn_blocking(move || (compile_documents(&documents), documents)).await;
    let (compiled, documents) = compiled?;
    let (compiled_policy, catalog) = compiled?;
    require_master_key(&compiled_policy, gateway.get_storage())?;
    require_public_url(&compiled_policy, config)?;
    if compiled_policy.name() != gateway.get_compiled_policy().name() {
        namespaces::register_on_reload(config, &compiled_policy, namespace)?;
    }
    let compiled_policy = Arc::new(compiled_policy);
    crate::audit_store::register_policy(&documents, &compiled_policy, services).await?;
    let mut extensions = documents.build_extensions(&compiled_policy);
    let authenticator =
        issuers::accept_on_reload(config, &compiled_policy, services).await.into_authenticator(
            sign_in,
            &compiled_policy,
            &mut extensions,
            services.get_identity_records(gateway.get_storage()),
        );
    webhooks::reload_service(&compiled_policy, services, &mut extensions);
    // The next step holds two complete snapshots, which is the peak of a reload.
    drop(documents);
    release_freed_memory();
    gateway.reload_policy(compiled_policy, authenticator, extensions, catalog.as_ref());
    Ok(())
}

/// Compiles `documents`. The error holds the first diagnostic and the number of errors.
fn compile_documents(
    documents: &PolicyDocuments,
) -> Result<(CompiledPolicy, Option<Catalog>), ReloadError> {
    let (compiled, catalog) = documents.compile_with_catalog()?;
    compiled.compiled_policy.map(|compiled_policy| (compiled_policy, catalog)).ok_or_else(|| {
        let error_summary =
            format_diagnostic_count(&compiled.diagnostics, Severity::Error).unwrap_or_default();
        let mut errors = compiled.diagnostics.iter().filter(|diagnostic| diagnostic.is_error());
        let first = errors.find(|error| !error.is_truncation_notice()).map(|error| {
            format!(
                "{} at {}: {}",
                error.code,
                documents.format_location(&error.location),
                error.message
            )
        });
        ReloadError::Invalid { first_error: first.unwrap_or_default(), error_summary }
    })
}
