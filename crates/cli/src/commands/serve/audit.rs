//! The flags for the audit log and for metrics.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ValueEnum, ValueHint};
use mcpizer_audit::AuditSinkKind;
use mcpizer_runtime::AuditConfig;

use super::flags::{parse_duration, parse_size};
use crate::storage::AuditStoreArgs;

const HELP_HEADING: &str = "Audit and metrics";

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = HELP_HEADING)]
pub(crate) struct ObservabilityArgs {
    #[command(flatten)]
    pub(super) records: AuditSinkArgs,
    /// How long the audit store keeps a record
    #[arg(long, env = "MCPIZER_AUDIT_RETENTION", value_name = "DURATION", default_value = "90d", value_parser = parse_duration)]
    pub(super) audit_retention: Duration,
    /// Serve Prometheus metrics at this address, without authentication
    #[arg(long, env = "MCPIZER_METRICS", value_name = "HOST:PORT", value_parser = parse_address)]
    pub(super) metrics: Option<(String, u16)>,
    /// Export a server span and a client span for each call
    #[arg(long, env = "MCPIZER_TRACES", value_name = "EXPORTER", value_enum)]
    traces: Option<TraceExporterArg>,
}

#[derive(Clone, Copy, ValueEnum)]
enum TraceExporterArg {
    /// OpenTelemetry traces over HTTP
    Otlp,
}

impl ObservabilityArgs {
    pub(super) fn to_config(&self) -> AuditConfig {
        AuditConfig { exports_traces: self.traces.is_some(), ..self.records.to_config() }
    }
}

// A `next_help_heading` would also apply to the arguments that follow this struct in a command.
#[derive(clap::Args)]
pub(crate) struct AuditSinkArgs {
    /// Where the audit log is written; repeat for several
    #[arg(
        long = "recorder",
        env = "MCPIZER_RECORDER",
        value_name = "RECORDER",
        value_enum,
        value_delimiter = ',',
        default_value = "stderr",
        help_heading = HELP_HEADING
    )]
    recorders: Vec<SinkArg>,
    /// The audit log file of `--recorder file`; several gateways may share it
    #[arg(long, env = "MCPIZER_AUDIT_FILE", value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = HELP_HEADING)]
    audit_file: Option<PathBuf>,
    /// The size at which that file is rotated
    #[arg(long, env = "MCPIZER_AUDIT_MAX_BYTES", value_name = "SIZE", default_value = "100MiB", value_parser = parse_size, help_heading = HELP_HEADING)]
    audit_max_bytes: usize,
    /// The number of rotated files to retain [default: all]
    #[arg(long, env = "MCPIZER_AUDIT_KEEP", value_name = "N", value_parser = parse_file_count, help_heading = HELP_HEADING)]
    audit_keep: Option<NonZeroUsize>,
    /// The collector of `--recorder otlp` and `--traces otlp` [default: from the standard OpenTelemetry variables]
    #[arg(long, env = "MCPIZER_OTLP_ENDPOINT", value_name = "URL", hide_env_values = true, help_heading = HELP_HEADING)]
    otlp_endpoint: Option<String>,
    #[command(flatten)]
    audit_store: AuditStoreArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum SinkArg {
    /// One JSON line for each record
    Stderr,
    /// The same lines, hash-chained and rotated
    File,
    /// OpenTelemetry logs over HTTP
    Otlp,
    /// The audit store, for `audit search`, `usage` and the console
    Store,
}

impl AuditSinkArgs {
    pub(crate) fn to_config(&self) -> AuditConfig {
        let sinks = self.recorders.iter().map(|sink| match sink {
            SinkArg::Stderr => AuditSinkKind::Stderr,
            SinkArg::File => AuditSinkKind::File,
            SinkArg::Otlp => AuditSinkKind::Otlp,
            SinkArg::Store => AuditSinkKind::Store,
        });
        AuditConfig {
            sinks: sinks.collect(),
            file: self.audit_file.clone(),
            max_file_bytes: self.audit_max_bytes,
            max_rotated_files: self.audit_keep,
            otlp_endpoint: self.otlp_endpoint.clone(),
            exports_traces: false,
            store_url: self.audit_store.url.clone(),
        }
    }
}

fn parse_file_count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse()
        .map_err(|_| "expected a positive integer; omit the flag to retain all rotated files")
}

fn parse_address(text: &str) -> Result<(String, u16), &'static str> {
    let parts = text.rsplit_once(':').filter(|(host, _)| !host.is_empty() && !host.contains('/'));
    parts
        .and_then(|(host, port)| Some((host.to_owned(), port.parse().ok()?)))
        .ok_or("expected a host and a port, such as `127.0.0.1:9464` for loopback or `0.0.0.0:9464` for all interfaces")
}
