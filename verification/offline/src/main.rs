//! Measures the decision, and the offline commands as separate processes.
//!
//! `docs/performance.md` describes the method.

mod audit_store;
mod decision;
mod process;
mod shape;
mod tool_search;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use crate::process::{CommandContext, ProcessCost, measure_command};
use crate::shape::{PolicyEdit, PolicyShape};

const GRANT_COUNT: usize = 10_000;
const LIST_TOOLS: &str = concat!(
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/list","params":{"_meta":{"#,
    r#""io.modelcontextprotocol/protocolVersion":"2026-07-28","#,
    r#""io.modelcontextprotocol/clientCapabilities":{}}}}"#,
    "\n",
);

/// Measures the decision, and the offline commands on large policies.
#[derive(Parser)]
struct BenchmarkOptions {
    /// The shapes of policy to measure [default: all]
    shapes: Vec<PolicyShape>,

    /// The mcpizer binary [default: a release build of this checkout]
    #[arg(long, value_name = "PATH")]
    mcpizer: Option<PathBuf>,

    /// Keep the generated policies in this directory
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,

    /// Instead, fill an audit store with this many records, and measure its queries
    #[arg(long, value_name = "N", conflicts_with = "shapes")]
    audit_records: Option<u32>,

    /// An empty PostgreSQL database for that [default: a SQLite file, which --keep retains]
    #[arg(long, value_name = "URL", requires = "audit_records")]
    audit_store: Option<String>,

    #[command(flatten)]
    tool_search: tool_search::ToolSearchOptions,

    /// Run this command and print its time and peak memory; the benchmark starts itself with this
    /// argument
    #[arg(last = true, hide = true)]
    probe: Vec<OsString>,
}

fn main() -> Result<()> {
    let options = BenchmarkOptions::parse();
    if let Some((program, arguments)) = options.probe.split_first() {
        return process::run_probe(program, arguments);
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mcpizer = options
        .mcpizer
        .map_or_else(|| build_gateway(&root), |path| Ok(std::path::absolute(path)?))?;
    let temporary_directory = tempfile::tempdir()?;
    let directory = options.keep.as_deref().unwrap_or(temporary_directory.path());
    if options.tool_search.is_selected() {
        return options.tool_search.print_report(&mcpizer, directory);
    }
    if let Some(record_count) = options.audit_records {
        return audit_store::print_report(&mcpizer, directory, options.audit_store, record_count);
    }
    let shapes =
        if options.shapes.is_empty() { PolicyShape::value_variants() } else { &options.shapes };

    decision::print_report(shapes)?;
    measure_example(&mcpizer, &root.join("examples"), temporary_directory.path())?;
    println!("\n| Shape | Command | 10,000 grants | MiB | 100,000 grants | MiB | Time ratio |");
    println!("|---|---|--:|--:|--:|--:|--:|");
    shapes.iter().try_for_each(|shape| measure_large_policy(&mcpizer, directory, *shape))
}

fn build_gateway(root: &Path) -> Result<PathBuf> {
    ensure!(!cfg!(debug_assertions), "run the benchmark with `--release`");
    let mut cargo = Command::new(env!("CARGO"));
    let status =
        cargo.args(["build", "--release", "--package", "mcpizer"]).current_dir(root).status()?;
    ensure!(status.success(), "cannot build mcpizer");
    Ok(env::current_exe()?.with_file_name("mcpizer"))
}

fn measure_example(mcpizer: &Path, examples: &Path, state: &Path) -> Result<()> {
    let key = OsStr::new("a-key-for-the-benchmark-alone");
    let secrets = ["MCPIZER_API_KEY", "DEMO_ANA_KEY", "DEMO_READER_TOKEN", "DEMO_CASHIER_TOKEN"];
    let mut variables = secrets.map(|name| (name, key)).to_vec();
    variables.push(("XDG_STATE_HOME", state.as_os_str()));
    let command_context =
        CommandContext { directory: examples, variables: &variables, input: LIST_TOOLS };
    println!("\n| On the example | Time | MiB |\n|---|--:|--:|");
    for (command, flags, expected) in [
        ("validate", "", "is valid"),
        ("explain", "--issuer staff --tool shop__refund_order", "allow[granted]"),
        ("who-can", "--all", "support-reads"),
        ("test", "", "passed"),
        ("serve", "--issuer staff", "shop__refund_order"),
    ] {
        let command_line = format!("{command} policy.yaml --catalog catalog.yaml {flags}");
        let (cost, output) = measure_command(mcpizer, command_context, &command_line, 21)?;
        ensure!(output.contains(expected), "`{command_line}` printed {output}");
        println!("| `{command}` | {cost} |");
    }
    Ok(())
}

fn measure_large_policy(mcpizer: &Path, directory: &Path, shape: PolicyShape) -> Result<()> {
    let mut rows = Vec::<Vec<(&str, ProcessCost)>>::new();
    for (grant_count, run_count) in [(GRANT_COUNT, 3), (10 * GRANT_COUNT, 1)] {
        let directory = directory.join(format!("{shape}-{grant_count}"));
        fs::create_dir_all(&directory)?;
        for (name, edit) in [
            ("policy", PolicyEdit::None),
            ("few", PolicyEdit::Few),
            ("all", PolicyEdit::AllLimits),
            ("rules", PolicyEdit::AllRules),
        ] {
            fs::write(
                directory.join(format!("{name}.yaml")),
                shape.build_policy(grant_count, edit),
            )?;
        }
        let last_grant = format!("(g{})", grant_count - 1);
        let commands = [
            ("`validate`", "validate policy.yaml", "is valid"),
            ("`who-can --all`", "who-can policy.yaml --all", last_grant.as_str()),
            ("`diff`, 20 grants edited", "diff policy.yaml few.yaml", "narrows: "),
            ("`diff`, every limit halved", "diff policy.yaml all.yaml", "narrows: limits"),
        ];
        let flow_command = (shape == PolicyShape::Flows).then_some((
            "`diff`, every rule widened",
            "diff policy.yaml rules.yaml",
            "widens: flow rules",
        ));
        let costs =
            commands.into_iter().chain(flow_command).map(|(label, command_line, expected)| {
                let (cost, output) = measure_command(
                    mcpizer,
                    CommandContext::from_directory(&directory),
                    command_line,
                    run_count,
                )?;
                ensure!(
                    output.contains(expected),
                    "`{command_line}` of {shape} did not print `{expected}`"
                );
                ensure!(
                    !output.contains("unproven"),
                    "`{command_line}` of {shape} exhausted its work budget"
                );
                Ok((label, cost))
            });
        rows.push(costs.collect::<Result<_>>()?);
    }
    let (base, scaled) = rows.first().zip(rows.last()).context("no policy size was measured")?;
    for ((label, base), (_, scaled)) in base.iter().zip(scaled) {
        let ratio = scaled.time.div_duration_f64(base.time);
        println!("| `{shape}` | {label} | {base} | {scaled} | {ratio:.1} |");
    }
    Ok(())
}
