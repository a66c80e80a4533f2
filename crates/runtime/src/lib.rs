//! Configures, assembles, reloads and administers a gateway, for the CLI and the server alike.

pub mod access_queries;
pub mod admin;
mod audit;
pub mod audit_reader;
mod audit_store;
mod catalog;
mod config;
mod delegation;
mod deployment;
pub mod doctor;
mod documents;
mod error;
mod gauges;
pub mod health_report;
mod initial_policy;
mod issuers;
pub mod logging;
mod namespaces;
mod outbox;
pub mod path_resolver;
mod preflight;
mod rate_limit;
mod reload;
mod retention;
mod search_model;
pub mod services;
pub mod shadow_report;
mod sign_in;
mod signals;
pub mod sources;
mod startup_warnings;
mod stdio_caller;
mod storage;
mod store_copy;
pub mod upstream_report;
mod webhooks;
pub mod well_known;
mod workers;

use mcpizer_policy::{Diagnostic, Severity};

pub use audit::AuditConfig;
pub use catalog::CatalogInspection;
pub use config::{ListenerConfig, ServeConfig, ToolListMode};
pub use deployment::Deployment;
pub use documents::{PolicyDocuments, SourceDocument};
pub use error::{ErrorCode, RuntimeError};
pub use rate_limit::RateLimitConfig;
pub use reload::Reloader;
pub use sign_in::{SignIn, SignInConfig};
pub use signals::ShutdownSignals;
pub use stdio_caller::{authenticate_stdio_caller, resolve_stdio_principal};
pub use storage::StoreConfig;
pub use store_copy::{StoreCopyReport, copy_store};
pub use workers::{WorkerLease, WorkerPool, WorkerRuntimes};

/// Formats `number` with the singular or plural of `noun`: "1 error", "2 errors".
pub fn format_count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Formats the number of `diagnostics` with `severity`: "2 errors", "more than 1000 warnings".
/// Returns `None` if there is none.
pub fn format_diagnostic_count(diagnostics: &[Diagnostic], severity: Severity) -> Option<String> {
    let matching = diagnostics.iter().filter(|diagnostic| diagnostic.get_severity() == severity);
    let count = matching.clone().filter(|diagnostic| !diagnostic.is_truncation_notice()).count();
    let prefix = if matching.count() > count { "more than " } else { "" };
    (count > 0).then(|| format!("{prefix}{}", format_count(count, &severity.to_string())))
}
