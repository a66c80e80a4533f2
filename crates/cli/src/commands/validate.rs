//! `mcpizer validate`

use mcpizer_policy::Diagnostic;

use crate::error::{CommandResult, ExitStatus};
use crate::input::PolicyArgs;
use crate::output;
use crate::render::{DiagnosticsReport, GithubAnnotations, PolicyDiagnostics, ValidationSummary};

/// Check a policy, without network or secrets
#[derive(clap::Args)]
pub(crate) struct ValidateArgs {
    #[command(flatten)]
    input: PolicyArgs,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// How to print the diagnostics
    #[arg(long, value_enum, default_value_t, conflicts_with = "json")]
    format: ValidateFormat,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum ValidateFormat {
    /// Human-readable, with the source lines
    #[default]
    Text,
    /// As workflow commands, which annotate a pull request
    Github,
}

pub(super) fn run_command(args: &ValidateArgs) -> CommandResult {
    let documents = args.input.read()?;
    let diagnostics = documents.compile()?.diagnostics;
    let policy_diagnostics = PolicyDiagnostics { documents: &documents, diagnostics: &diagnostics };
    let has_failed =
        diagnostics.iter().any(Diagnostic::is_error) || (args.strict && !diagnostics.is_empty());

    let summary = ValidationSummary { policy_diagnostics, has_failed };
    match args.format {
        _ if args.json => output::print_json(&policy_diagnostics)?,
        ValidateFormat::Text => {
            output::print_text(format_args!("{}{summary}", DiagnosticsReport(policy_diagnostics)))?;
        }
        ValidateFormat::Github => {
            output::print_text(format_args!("{}{summary}", GithubAnnotations(policy_diagnostics)))?;
        }
    }
    Ok(if has_failed { ExitStatus::Findings } else { ExitStatus::Success })
}
