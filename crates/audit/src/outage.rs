//! Logs the outages of a sink, and redirects its undeliverable records to stderr.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{AuditWriteError, LineSink, StderrSink};

/// Stderr as the destination of records that another sink cannot deliver.
#[derive(Clone)]
pub struct FallbackSink {
    pub stderr: Arc<StderrSink>,
    /// Whether `--recorder stderr` is set, in which case stderr has every record already.
    pub has_all_records: bool,
}

impl FallbackSink {
    pub(crate) fn append_lines(&self, lines: &[u8]) -> Result<(), AuditWriteError> {
        if self.has_all_records { Ok(()) } else { self.stderr.append_lines(lines) }
    }
}

/// Logs the start and the end of each outage of one sink.
pub(crate) struct OutageReporter {
    pub(crate) fallback: FallbackSink,
    /// Such as "the audit file audit.jsonl".
    pub(crate) sink_name: String,
    /// The effect of an outage on calls.
    consequence: &'static str,
    is_failing: AtomicBool,
}

impl OutageReporter {
    pub(crate) fn new(
        fallback: FallbackSink,
        sink_name: String,
        consequence: &'static str,
    ) -> Self {
        Self { fallback, sink_name, consequence, is_failing: AtomicBool::new(false) }
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    pub(crate) fn report_failure(&self, error: &dyn Display) {
        if !self.is_failing.swap(true, Relaxed) {
            let Self { sink_name, consequence, .. } = self;
            tracing::warn!("{sink_name} is unavailable, so {consequence}: {error}");
        }
    }

    pub(crate) fn report_success(&self) {
        if self.is_failing.swap(false, Relaxed) {
            tracing::info!("{} is available again", self.sink_name);
        }
    }

    /// Writes `lines`, which were still queued at shutdown, to stderr.
    pub(crate) fn redirect_undelivered(&self, lines: &[u8]) {
        if !lines.is_empty() {
            let record_count = memchr::memchr_iter(b'\n', lines).count();
            tracing::warn!(
                "{} did not receive {record_count} of its records before shutdown; they are on stderr",
                self.sink_name
            );
            let _ = self.fallback.append_lines(lines);
        }
    }
}
