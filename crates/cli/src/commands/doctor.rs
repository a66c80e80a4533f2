//! `mcpizer doctor`

use std::fmt::{self, Display, Formatter};
use std::sync::Arc;

use mcpizer_policy::Printable;
use mcpizer_runtime::RuntimeError;
use mcpizer_runtime::doctor::{CheckOutcome, run_checks};
use mcpizer_runtime::services;
use serde::Serialize;

use crate::error::{CommandResult, ExitStatus};
use crate::input::report_compile_errors;
use crate::output;
use crate::render::format_count;
use crate::render::style::{BOLD, ERROR, HINT, SUCCESS};

/// Check each issuer, secret, upstream, rate-limit backend, store and audit sink, with the flags of
/// `serve`
#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct DoctorArgs {
    #[command(flatten)]
    pub(crate) serve: super::serve::ServeArgs,
    /// Print JSON
    #[arg(long, help_heading = None::<&str>)]
    json: bool,
}

#[derive(Serialize)]
struct DoctorReport {
    ok: bool,
    checks: Vec<CheckResult>,
}

#[derive(Serialize)]
struct CheckResult {
    ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    #[serde(flatten)]
    error: Option<RuntimeError>,
}

pub(crate) fn run_command(DoctorArgs { serve: args, json }: &DoctorArgs) -> CommandResult {
    let config = args.to_config();
    let documents = config.read_documents()?;
    let (compiled, catalog) = documents.compile_with_catalog()?;
    let Some(compiled_policy) = report_compile_errors(&documents, compiled, *json)?.map(Arc::new)
    else {
        return Ok(ExitStatus::Findings);
    };
    let outcomes = services::run_with_services(async |services| -> Result<_, RuntimeError> {
        let tls = mcpizer_server::check_tls_files(&config.listener).await;
        let mut outcomes =
            run_checks(&config, &documents, compiled_policy, catalog, services).await?;
        outcomes.extend(tls);
        Ok(outcomes)
    })?;
    let convert_outcome = |outcome: CheckOutcome| match outcome {
        Ok(message) => CheckResult { ok: true, message: Some(message), error: None },
        Err(error) => CheckResult { ok: false, message: None, error: Some(error) },
    };
    let checks: Vec<_> = outcomes.into_iter().map(convert_outcome).collect();
    let report = DoctorReport { ok: checks.iter().all(|check| check.ok), checks };
    output::print_report(*json, &report, &report)?;
    Ok(if report.ok { ExitStatus::Success } else { ExitStatus::Failure })
}

impl Display for DoctorReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for CheckResult { message, error, .. } in &self.checks {
            if let Some(message) = message {
                writeln!(f, "{SUCCESS}ok{SUCCESS:#}    {}", Printable(message))?;
            }
            if let Some(error) = error {
                writeln!(f, "{ERROR}FAIL{ERROR:#}  {}", Printable(&error.to_string()))?;
                if let Some(hint) = error.hint() {
                    writeln!(f, "      {HINT}help{HINT:#}: {}", Printable(hint))?;
                }
            }
        }
        let failed_count = self.checks.iter().filter(|check| !check.ok).count();
        writeln!(
            f,
            "\n{BOLD}{}, {failed_count} failed{BOLD:#}",
            format_count(self.checks.len(), "check")
        )
    }
}
