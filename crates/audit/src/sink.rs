//! The interfaces of audit sinks.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use crate::AuditRecord;

/// A value of `--recorder`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuditSinkKind {
    Stderr,
    File,
    Otlp,
    Store,
}

impl AuditSinkKind {
    /// Returns the name in the outbox's stored delivery keys, which must never change.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stderr => "stderr",
            Self::File => "file",
            Self::Otlp => "otlp",
            Self::Store => "store",
        }
    }
}

/// Stores audit records in the order in which it receives them.
pub trait AuditSink: Send + Sync {
    /// Queues `record` to be written in the background.
    fn enqueue(&self, record: &AuditRecord<'_>);

    /// Queues `record`, and resolves once the call that it allows may be sent upstream.
    fn commit(&self, record: &AuditRecord<'_>) -> BoxFuture<'_, Result<(), AuditWriteError>>;

    /// Returns `false` while [`Self::commit`] is known to fail. A sink retries in the background, so
    /// it becomes available again without another commit.
    fn is_available(&self) -> bool;

    /// Writes all queued records, or logs how many it could not write, in bounded time.
    fn close(&self) -> BoxFuture<'_, ()>;
}

/// A sink that also accepts records which another process has serialized.
pub trait LineSink: Send + Sync {
    /// Returns the size of the lines that are not delivered yet.
    fn get_queued_bytes(&self) -> usize;

    /// Queues `lines`, each of which must be one record.
    fn append_lines(&self, lines: &[u8]) -> Result<(), AuditWriteError>;

    /// Resolves once all earlier records are durable. It stays pending during an outage.
    fn wait_until_durable(&self) -> BoxFuture<'_, ()>;
}

/// A record was not written. The sink logs the cause, once for each outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the audit record was not written: the sink's queue is full, or a write failed or timed out"
)]
pub struct AuditWriteError;

/// Forwards each record to several sinks. A commit succeeds only if it succeeds in all of them.
pub struct FanOutSink(pub Vec<Arc<dyn AuditSink>>);

impl AuditSink for FanOutSink {
    fn enqueue(&self, record: &AuditRecord<'_>) {
        self.0.iter().for_each(|sink| sink.enqueue(record));
    }

    fn commit(&self, record: &AuditRecord<'_>) -> BoxFuture<'_, Result<(), AuditWriteError>> {
        let commits = join_all(self.0.iter().map(|sink| sink.commit(record)));
        commits.map(|results| results.into_iter().collect()).boxed()
    }

    fn is_available(&self) -> bool {
        self.0.iter().all(|sink| sink.is_available())
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        join_all(self.0.iter().map(|sink| sink.close())).map(drop).boxed()
    }
}
