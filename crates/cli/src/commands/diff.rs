//! `mcpizer diff`

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::{panic, thread};

use clap::ValueHint;
use mcpizer_policy_engine::report::diff_policies;

use crate::error::{CommandResult, ExitStatus};
use crate::input::{PolicyDocuments, report_compile_errors};
use crate::output;
use crate::render::diff::{DiffReport, MarkdownDiff};
use crate::storage::StoreArgs;

/// Show how effective access differs between two policies
#[derive(clap::Args)]
pub(crate) struct DiffArgs {
    /// The current policy
    #[arg(value_hint = ValueHint::FilePath)]
    before: PathBuf,
    /// The proposed policy
    #[arg(value_hint = ValueHint::FilePath)]
    after: PathBuf,
    /// The upstreams' definitions, to check AFTER against
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    catalog: Option<PathBuf>,
    /// The changes that cause exit code 1
    #[arg(long, value_enum, default_value_t)]
    fail_on: FailureThreshold,
    /// How to print the changes
    #[arg(long, value_enum, default_value_t, conflicts_with = "json")]
    format: DiffFormat,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: StoreArgs,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum FailureThreshold {
    /// Every change
    #[default]
    Any,
    /// Every change that is not proven to narrow
    Widening,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum DiffFormat {
    /// For a terminal
    #[default]
    Text,
    /// For a pull request
    Markdown,
}

pub(super) fn run_command(args: &DiffArgs) -> CommandResult {
    let before = &PolicyDocuments::from_locations(&args.before, None, &args.store.to_config())?;
    let after = &PolicyDocuments::from_locations(
        &args.after,
        args.catalog.as_deref(),
        &args.store.to_config(),
    )?;
    let (old, new) = thread::scope(|scope| {
        let old = scope.spawn(|| before.compile());
        let new = after.compile();
        (old.join().unwrap_or_else(|panic| panic::resume_unwind(panic)), new)
    });
    let Some(old) = report_compile_errors(before, old?, args.json)? else {
        return Ok(ExitStatus::Findings);
    };
    let Some(new) = report_compile_errors(after, new?, args.json)? else {
        return Ok(ExitStatus::Findings);
    };
    // The process ends next, which frees large policies faster than dropping them would.
    let (old, new) = (ManuallyDrop::new(old), ManuallyDrop::new(new));
    let diff = &*ManuallyDrop::new(diff_policies(&old, &new));

    let changes = DiffReport { before, after, diff };
    match args.format {
        DiffFormat::Text => output::print_report(args.json, diff, changes)?,
        DiffFormat::Markdown => output::print_text(MarkdownDiff(changes))?,
    }
    let is_accepted = match args.fail_on {
        FailureThreshold::Any => diff.changes.is_empty(),
        FailureThreshold::Widening => diff.is_only_narrowing(),
    };
    Ok(if is_accepted { ExitStatus::Success } else { ExitStatus::Findings })
}
