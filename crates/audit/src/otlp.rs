//! Exports audit records as OpenTelemetry logs over OTLP/HTTP, from a bounded queue.
//!
//! Calls do not wait for the collector. A record is removed from the queue once the collector has
//! accepted it or, after a permanent rejection, once it is queued for stderr.

mod config;
mod exporter;
mod log_record;
mod sampler;
mod spans;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, ready};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use config::{OtlpConfigError, OtlpSignal};
pub use exporter::{ExportError, OtlpExporter, SecretRedactor};
pub use sampler::TraceSampler;
pub use spans::{ActiveSpan, SpanExporter};

use crate::outage::OutageReporter;
use crate::queue::{LineQueue, ReadBuffer, take_complete_lines};
use crate::{AuditRecord, AuditSink, AuditWriteError, FallbackSink, LineSink};
use exporter::MAX_RETRY_DELAY;
use log_record::RecordFields;

/// How long a record waits for others to share its request.
const BATCH_DELAY: Duration = Duration::from_millis(200);
/// The size of a batch's lines. Its request then stays under the 1 MiB that proxies often allow.
const MAX_BATCH_BYTES: usize = 256 << 10;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// The sink of `--recorder otlp`.
pub struct OtlpSink {
    exporter: OtlpExporter,
    queue: LineQueue,
    /// One entry for each line in `queue` that is not being exported. It is locked during each
    /// append to `queue`, which keeps both in the same order.
    queued_fields: Mutex<VecDeque<RecordFields>>,
    read_buffer: tokio::sync::Mutex<ReadBuffer>,
    outage_reporter: OutageReporter,
    shutdown: CancellationToken,
}

impl OtlpSink {
    /// Creates the sink and spawns its export task.
    pub fn spawn(exporter: OtlpExporter, fallback: FallbackSink) -> Arc<Self> {
        let consequence = "records are queued, and calls are refused once the queue is full";
        let sink = Arc::new(Self {
            exporter,
            queue: LineQueue::default(),
            queued_fields: Mutex::default(),
            read_buffer: tokio::sync::Mutex::default(),
            outage_reporter: OutageReporter::new(
                fallback,
                "the OTLP collector".into(),
                consequence,
            ),
            shutdown: CancellationToken::new(),
        });
        let export_loop = Arc::clone(&sink).run_export_loop();
        tokio::spawn(sink.shutdown.clone().run_until_cancelled_owned(export_loop));
        sink
    }

    async fn run_export_loop(self: Arc<Self>) {
        loop {
            self.queue.wait_for_wakeup().await;
            sleep(BATCH_DELAY).await;
            self.drain_queue().await;
        }
    }

    /// Exports until the queue is empty. Only a shutdown may cancel it.
    async fn drain_queue(&self) {
        let buffer = &mut *self.read_buffer.lock().await;
        while let batch @ [_, ..] =
            take_complete_lines(self.queue.peek_lines(buffer), MAX_BATCH_BYTES)
        {
            match self.export_with_retries(batch).await {
                Ok(()) => self.outage_reporter.report_success(),
                Err(error) => self.redirect_batch(batch, &error).await,
            }
            let byte_count = batch.len();
            self.queue.consume_bytes(buffer, byte_count, |record| self.enqueue(record));
        }
    }

    /// Returns once `batch` is accepted or permanently rejected.
    async fn export_with_retries(&self, batch: &[u8]) -> Result<(), ExportError> {
        let text = String::from_utf8_lossy(batch);
        let log_records = text.split_terminator('\n').map(|line| {
            let fields = self.queued_fields.lock().pop_front();
            fields.unwrap_or_default().into_log_record(line)
        });
        let body = self.exporter.encode_logs(log_records.collect())?;
        self.exporter
            .send_with_retries(body, |error| self.outage_reporter.report_failure(error))
            .await
    }

    /// Writes a rejected batch to stderr. While that queue is full too, this one fills up.
    async fn redirect_batch(&self, batch: &[u8], error: &ExportError) {
        let OutageReporter { fallback, sink_name, .. } = &self.outage_reporter;
        tracing::warn!("{sink_name} rejected a batch, whose records are on stderr: {error}");
        while fallback.append_lines(batch).is_err() {
            sleep(MAX_RETRY_DELAY).await;
        }
    }
}

impl AuditSink for OtlpSink {
    fn enqueue(&self, record: &AuditRecord<'_>) {
        let fields = RecordFields::from_record(record);
        let mut queued_fields = self.queued_fields.lock();
        if self.queue.push_record(record) {
            queued_fields.push_back(fields);
        }
    }

    fn commit(&self, record: &AuditRecord<'_>) -> BoxFuture<'_, Result<(), AuditWriteError>> {
        let fields = RecordFields::from_record(record);
        let mut queued_fields = self.queued_fields.lock();
        let result = self.queue.push_for_commit(record).map(|_| queued_fields.push_back(fields));
        self.queue.wake_consumer();
        Box::pin(ready(result))
    }

    fn is_available(&self) -> bool {
        !self.queue.is_full()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let _ = timeout(SHUTDOWN_TIMEOUT, self.drain_queue()).await;
            self.shutdown.cancel();
            let mut buffer = self.read_buffer.lock().await;
            let mut queued_fields = self.queued_fields.lock();
            queued_fields.clear();
            self.outage_reporter.redirect_undelivered(&self.queue.drain_lines(&mut buffer));
        })
    }
}

impl LineSink for OtlpSink {
    fn get_queued_bytes(&self) -> usize {
        self.queue.get_queued_bytes()
    }

    fn append_lines(&self, lines: &[u8]) -> Result<(), AuditWriteError> {
        let text = String::from_utf8_lossy(lines.trim_ascii_end());
        let fields: Vec<_> = text.split('\n').map(RecordFields::parse_relayed_line).collect();
        let mut queued_fields = self.queued_fields.lock();
        self.queue.push_lines(lines).map(|()| queued_fields.extend(fields))
    }

    fn wait_until_durable(&self) -> BoxFuture<'_, ()> {
        let end_offset = self.queue.get_end_offset();
        Box::pin(async move {
            while !self.queue.is_delivered(end_offset) {
                sleep(BATCH_DELAY / 4).await;
            }
        })
    }
}
