//! Reads and compiles the policy and the catalog.

use std::path::Path;
use std::sync::Arc;

use mcpizer_drafts::{Publication, ServedPolicy};
use mcpizer_gateway::SnapshotExtensions;
use mcpizer_memory::{read_strictest_limit, read_usable_bytes};
use mcpizer_policy::{
    Catalog, Diagnostic, DocumentKind, LoadMemoryBudget, MemoryError, ParseOutput, Printable,
    SourceLocation,
};
use mcpizer_policy_engine::{CompileOutput, CompiledPolicy, PendingCompilation};
use mcpizer_store::Storage;

use crate::error::{ErrorCode, RuntimeError};
use crate::services::{self, RuntimeServices};
use crate::sources::{DocumentLocation, ReadError, read_file};
use crate::storage::StoreConfig;

/// A policy and its optional catalog, as they were read.
#[derive(Debug)]
pub struct PolicyDocuments {
    pub policy: SourceDocument,
    pub catalog: Option<SourceDocument>,
}

impl PolicyDocuments {
    /// Reads both locations. It blocks, so it must not be called inside an async runtime.
    pub fn from_locations(
        policy: &Path,
        catalog: Option<&Path>,
        store: &StoreConfig,
    ) -> Result<Self, RuntimeError> {
        let policy = parse_location("policy", policy)?;
        let catalog = catalog.map(|catalog| parse_location("catalog", catalog)).transpose()?;
        if catalog.as_ref().is_some_and(|catalog| catalog.is_store()) {
            return Err(RuntimeError::new_usage_error("the catalog's location cannot be `store:`")
                .with_hint("use a path, an `https://` URL or a `git+` location"));
        }
        let read_document = |location| SourceDocument::from_location(location, store);
        Ok(Self {
            policy: read_document(policy)?,
            catalog: catalog.map(read_document).transpose()?,
        })
    }

    /// Prevents stdio servers from modifying the policy and the catalog.
    pub fn protect_files(&self, services: &RuntimeServices) {
        services.register_policy(&self.policy.location);
        if let Some(catalog) = &self.catalog {
            catalog.location.protect_files(&services.sandbox);
        }
    }

    /// Returns the extensions through which drafts see this policy and this catalog.
    pub(crate) fn build_extensions(
        &self,
        compiled_policy: &Arc<CompiledPolicy>,
    ) -> SnapshotExtensions {
        let mut extensions = SnapshotExtensions::default();
        ServedPolicy {
            compiled_policy,
            text: &self.policy.bytes,
            file_name: &self.policy.location.get_file_name(),
            catalog: self.catalog.as_ref().map(|catalog| &*catalog.bytes),
            is_stored: self.policy.location.is_store(),
        }
        .insert_into(&mut extensions);
        extensions
    }

    /// Returns the diagnostics, and the compiled policy if none of them is an error. Fails if too
    /// little memory is available.
    pub fn compile(&self) -> Result<CompileOutput, RuntimeError> {
        Ok(self.compile_with_catalog()?.0)
    }

    /// As [`Self::compile`], and also returns the parsed catalog.
    pub fn compile_with_catalog(&self) -> Result<(CompileOutput, Option<Catalog>), RuntimeError> {
        let (file, budget) =
            (self.policy.location.get_file_name(), LoadMemoryBudget::new(read_usable_bytes));
        let pending = PendingCompilation::from_source(&self.policy.bytes, &file, budget)
            .map_err(|error| self.policy.build_memory_error(error))?;
        let catalog = self.catalog.as_ref().map(SourceDocument::parse_catalog).transpose()?;
        // Checking against a partly parsed catalog would report spurious errors in the policy.
        let valid_catalog = catalog.as_ref().filter(|catalog| !catalog.has_errors());
        let mut compiled = pending.finish_checks(valid_catalog.map(|catalog| &catalog.document));
        let catalog = catalog.map(|catalog| {
            compiled.compiled_policy.take_if(|_| catalog.has_errors());
            compiled.diagnostics.extend(catalog.diagnostics);
            Diagnostic::sort_by_position(&mut compiled.diagnostics);
            catalog.document
        });
        Ok((compiled, catalog))
    }

    /// Returns the document that contains a source location.
    pub fn get_document(&self, location: &SourceLocation) -> &SourceDocument {
        self.catalog
            .as_ref()
            .filter(|_| location.get_file() == DocumentKind::Catalog)
            .unwrap_or(&self.policy)
    }

    /// Formats a source location as `policy.yaml:95:5`.
    pub fn format_location(&self, location: &SourceLocation) -> String {
        format!("{}:{}", Printable(&self.get_document(location).origin), location.get_position())
    }
}

#[derive(Debug)]
pub struct SourceDocument {
    pub location: Arc<DocumentLocation>,
    /// The location for display, without any secret.
    pub origin: String,
    pub bytes: Vec<u8>,
}

impl SourceDocument {
    /// Returns a document with the file name `name`, whose `text` is embedded in the program.
    pub fn from_embedded(name: &str, text: &str) -> Result<Self, RuntimeError> {
        Self::new(parse_location("policy", Path::new(name))?, Ok(text.into()))
    }

    /// Reads the current content of `location`. `store:` needs `storage`.
    pub async fn fetch_current(
        location: Arc<DocumentLocation>,
        storage: Option<&Storage>,
    ) -> Result<Self, RuntimeError> {
        let result = match storage.filter(|_| location.is_store()) {
            Some(storage) => Ok(read_published_policy(storage).await?),
            None => location.read_bytes().await,
        };
        Self::new(location, result)
    }

    /// Returns the content as text. This is lossless for a policy that compiles.
    pub fn to_text(&self) -> Arc<str> {
        String::from_utf8_lossy(&self.bytes).into()
    }

    /// Parses the content as a catalog. Fails if too little memory is available.
    pub(crate) fn parse_catalog(&self) -> Result<ParseOutput<Catalog>, RuntimeError> {
        Catalog::parse_with_budget(&self.bytes, &mut LoadMemoryBudget::new(read_usable_bytes))
            .map_err(|error| self.build_memory_error(error))
    }

    fn build_memory_error(&self, source: MemoryError) -> RuntimeError {
        build_memory_error(&self.origin).with_source(source)
    }

    /// Reads `location`, and starts an async runtime only if it is not a local file.
    fn from_location(
        location: Arc<DocumentLocation>,
        store: &StoreConfig,
    ) -> Result<Self, RuntimeError> {
        if let Some(result) = location.get_file_path().map(read_file) {
            return Self::new(location, result);
        }
        let interrupted_error = RuntimeError::new(
            ErrorCode::Interrupted,
            format!("stopped while reading `{location}`"),
        );
        services::run_with_services(async |services| {
            let storage =
                location.is_store().then(|| store.build_storage(&services)).transpose()?;
            let fetch_future = Self::fetch_current(location, storage.as_ref());
            services.signals.run_until_signal(fetch_future).await.unwrap_or(Err(interrupted_error))
        })
    }

    fn new(
        location: Arc<DocumentLocation>,
        result: Result<Vec<u8>, ReadError>,
    ) -> Result<Self, RuntimeError> {
        if result.as_ref().is_err_and(ReadError::is_out_of_memory) {
            return Err(build_memory_error(&location.to_string()));
        }
        let code = if location.get_file_path().is_some() {
            ErrorCode::UnreadableFile
        } else {
            ErrorCode::UnreadableSource
        };
        let bytes = result.map_err(|error| RuntimeError::from_source(code, error))?;
        Ok(Self { origin: location.to_string(), location, bytes })
    }
}

fn build_memory_error(origin: &str) -> RuntimeError {
    let limit = read_strictest_limit().map_or_default(|limit| format!(": {limit}"));
    let message = format!("not enough memory to load `{origin}`{limit}");
    RuntimeError::new(ErrorCode::InsufficientMemory, message)
        .with_hint("raise the memory limit, or make the file smaller")
}

async fn read_published_policy(Storage { store, .. }: &Storage) -> Result<Vec<u8>, RuntimeError> {
    let convert_error = |error| {
        RuntimeError::new(ErrorCode::UnreadableSource, format!("cannot read `store:`: {error}"))
    };
    let newest =
        Publication::find_newest(&**store).await.map_err(convert_error)?.ok_or_else(|| {
            RuntimeError::new(
                ErrorCode::NothingPublished,
                format!("no policy has been published in `{store}`"),
            )
            .with_hint(
                "check --store, or publish the first with `serve store: --initial-policy FILE`",
            )
        })?;
    Ok(newest.text.read_content(&**store).await.map_err(convert_error)?.as_bytes().into())
}

/// Parses a location. The error omits `text`, which may contain a password.
pub(crate) fn parse_location(
    label: &str,
    text: &Path,
) -> Result<Arc<DocumentLocation>, RuntimeError> {
    DocumentLocation::parse(text.as_os_str()).map(Arc::new).map_err(|error| {
        RuntimeError::new_usage_error(format!("the {label}'s location is not valid"))
            .with_hint(error)
    })
}
