//! The flags that name a policy and a catalog.

use std::path::PathBuf;

use clap::ValueHint;
use mcpizer_policy::Diagnostic;
use mcpizer_policy_engine::{CompileOutput, CompiledPolicy};
use mcpizer_runtime::RuntimeError;
pub(crate) use mcpizer_runtime::{PolicyDocuments, SourceDocument};

use crate::error::CliError;
use crate::output;
use crate::render::{DiagnosticsReport, PolicyDiagnostics, ValidationSummary};
use crate::storage::StoreArgs;

/// The arguments of every command that reads one policy.
#[derive(clap::Args)]
pub(crate) struct PolicyArgs {
    /// The policy: a file, an https:// URL, git+REPOSITORY#REF:PATH or store:
    #[arg(value_hint = ValueHint::FilePath)]
    pub(crate) policy: PathBuf,
    /// The upstreams' definitions, as `mcpizer catalog` prints them
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    catalog: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) store: StoreArgs,
}

impl PolicyArgs {
    pub(crate) fn read(&self) -> Result<PolicyDocuments, RuntimeError> {
        PolicyDocuments::from_locations(
            &self.policy,
            self.catalog.as_deref(),
            &self.store.to_config(),
        )
    }
}

/// Compiles `documents`. Returns `None` after printing the errors as `validate` does, without
/// warnings.
pub(crate) fn compile_or_report(
    documents: &PolicyDocuments,
    json: bool,
) -> Result<Option<CompiledPolicy>, CliError> {
    report_compile_errors(documents, documents.compile()?, json)
}

/// As [`compile_or_report`], for the result of compiling `documents`.
pub(crate) fn report_compile_errors(
    documents: &PolicyDocuments,
    compiled: CompileOutput,
    json: bool,
) -> Result<Option<CompiledPolicy>, CliError> {
    let CompileOutput { mut diagnostics, compiled_policy, .. } = compiled;
    if compiled_policy.is_none() {
        // The text shows source lines, except those that a diagnostic marks as secret.
        let hides_lines =
            |warning: &Diagnostic| warning.may_show_secret() || warning.is_truncation_notice();
        diagnostics
            .retain(|diagnostic| diagnostic.is_error() || (!json && hides_lines(diagnostic)));
        let policy_diagnostics = PolicyDiagnostics { documents, diagnostics: &diagnostics };
        if json {
            output::print_json(&policy_diagnostics)?;
        } else {
            let summary = ValidationSummary { policy_diagnostics, has_failed: true };
            output::print_notice(format_args!(
                "{}{summary}",
                DiagnosticsReport(policy_diagnostics)
            ));
        }
    }
    Ok(compiled_policy)
}
