//! A sink that writes each decision, to stderr or to a file, before its call is sent upstream.

use std::io::{self, ErrorKind, Write};
use std::mem::DropGuard;
use std::ops::DerefMut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::BoxFuture;
use mcpizer_http_client::yield_to_ready_tasks;
use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio::time::{Instant, sleep, timeout_at};

use crate::file::FileSyncer;
use crate::outage::OutageReporter;
use crate::queue::{LineQueue, ReadBuffer};
use crate::{AuditRecord, AuditSink, AuditWriteError, LineSink};

/// How long a call waits for a busy writer before it is refused.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a line that no call waits for is delayed, so that it can share a write.
const BATCH_DELAY: Duration = Duration::from_millis(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A sink in which concurrent calls share one write. `W` must return `WouldBlock` instead of
/// blocking.
pub struct WriterSink<W> {
    pub(super) queue: LineQueue,
    writer: Mutex<(ReadBuffer, W)>,
    writer_released: Notify,
    /// Whether the last write has failed or timed out.
    is_failing: AtomicBool,
    /// `None` for stderr, whose outage cannot be logged.
    outage_reporter: Option<OutageReporter>,
    /// `None` for stderr.
    syncer: Option<Arc<FileSyncer>>,
}

impl<W: Write + Send + 'static> WriterSink<W> {
    pub(super) fn spawn_with_writer(
        writer: W,
        outage_reporter: Option<OutageReporter>,
        syncer: Option<Arc<FileSyncer>>,
    ) -> Arc<Self> {
        let writer = Mutex::new((ReadBuffer::default(), writer));
        let sink = Arc::new(Self {
            queue: LineQueue::default(),
            writer,
            writer_released: Notify::new(),
            is_failing: AtomicBool::new(false),
            outage_reporter,
            syncer,
        });
        tokio::spawn(Arc::clone(&sink).run_flush_loop());
        sink
    }

    /// Writes all lines that have been queued so far.
    pub async fn flush(&self) -> Result<(), AuditWriteError> {
        self.write_up_to(self.queue.get_end_offset()).await
    }

    /// Syncs the writer, and returns whether all written lines are durable.
    async fn sync_written(&self) -> bool {
        let Some(syncer) = &self.syncer else { return true };
        syncer.sync_all().await
    }

    async fn run_flush_loop(self: Arc<Self>) {
        loop {
            self.queue.wait_for_wakeup().await;
            sleep(BATCH_DELAY).await;
            while self.flush().await.is_err() {
                sleep(WRITE_TIMEOUT).await;
            }
        }
    }

    /// Locks the writer, or returns `None` once another task has written up to `end_offset`.
    ///
    /// It does not join the mutex's queue, which would pass the lock to a task whose thread is busy.
    async fn lock_writer(
        &self,
        end_offset: usize,
    ) -> Option<impl DerefMut<Target = MutexGuard<'_, (ReadBuffer, W)>>> {
        while !self.queue.is_delivered(end_offset) {
            let released = self.writer_released.notified();
            match self.writer.try_lock() {
                Ok(guard) => {
                    return Some(DropGuard::new(guard, |guard| {
                        drop(guard);
                        self.writer_released.notify_waiters();
                    }));
                }
                Err(_) => released.await,
            }
        }
        None
    }

    async fn write_up_to(&self, end_offset: usize) -> Result<(), AuditWriteError> {
        if self.queue.is_delivered(end_offset) {
            return Ok(());
        }
        let deadline = Instant::now() + WRITE_TIMEOUT;
        // A later call may hold the lock until its own deadline.
        let Ok(Some(mut guard)) = timeout_at(deadline, self.lock_writer(end_offset)).await else {
            return self.queue.is_delivered(end_offset).then_some(()).ok_or(AuditWriteError);
        };
        let (buffer, writer) = &mut **guard;
        while !self.queue.is_delivered(end_offset) {
            match writer.write(self.queue.peek_lines(buffer)) {
                Ok(byte_count) => {
                    self.queue.consume_bytes(buffer, byte_count, |record| self.enqueue(record));
                }
                Err(error) if is_transient(&error) && Instant::now() < deadline => {
                    sleep(Duration::from_millis(1)).await;
                }
                Err(error) => {
                    self.is_failing.store(true, Relaxed);
                    self.outage_reporter
                        .iter()
                        .for_each(|reporter| reporter.report_failure(&error));
                    return Err(AuditWriteError);
                }
            }
        }
        self.is_failing.store(false, Relaxed);
        self.outage_reporter.iter().for_each(OutageReporter::report_success);
        Ok(())
    }
}

pub(super) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl<W: Write + Send + 'static> AuditSink for WriterSink<W> {
    fn enqueue(&self, record: &AuditRecord<'_>) {
        self.queue.push_record(record);
    }

    fn commit(&self, record: &AuditRecord<'_>) -> BoxFuture<'_, Result<(), AuditWriteError>> {
        let end_offset = self.queue.push_for_commit(record);
        Box::pin(async move {
            // Other ready calls queue their records during this yield, and share the write.
            yield_to_ready_tasks().await;
            let result = async { self.write_up_to(end_offset?).await }.await;
            // A denial has no result record that would trigger a retry, so wake the consumer.
            result.inspect_err(|_| self.queue.wake_consumer())
        })
    }

    fn is_available(&self) -> bool {
        let can_sync = self.syncer.as_ref().is_none_or(|syncer| syncer.check_writable().is_ok());
        can_sync && !self.is_failing.load(Relaxed) && !self.queue.is_full()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            while self.flush().await.is_ok()
                && !self.queue.is_delivered(self.queue.get_end_offset())
            {}
            let is_synced = self.sync_written().await;
            if let Some(reporter) = &self.outage_reporter {
                if !is_synced {
                    tracing::warn!("{} was not synced at shutdown", reporter.sink_name);
                }
                if let Some(mut guard) = self.lock_writer(self.queue.get_end_offset()).await {
                    reporter.redirect_undelivered(&self.queue.drain_lines(&mut guard.0));
                }
            }
        })
    }
}

impl<W: Write + Send + 'static> LineSink for WriterSink<W> {
    fn get_queued_bytes(&self) -> usize {
        self.queue.get_queued_bytes()
    }

    fn append_lines(&self, lines: &[u8]) -> Result<(), AuditWriteError> {
        self.queue.push_lines(lines)
    }

    fn wait_until_durable(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            while self.flush().await.is_err() || !self.sync_written().await {
                sleep(RETRY_INTERVAL).await;
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::future::poll_immediate;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn wait_for_the_writer_ends_at_the_write_timeout() {
        let sink = WriterSink::spawn_with_writer(Vec::new(), None, None);
        sink.queue.push_log_line("first");
        let _guard = sink.lock_writer(usize::MAX).await;
        let started_at = Instant::now();
        let result = timeout_at(started_at + WRITE_TIMEOUT * 2, sink.flush()).await;
        assert_eq!(result, Ok(Err(AuditWriteError)));
        assert!(started_at.elapsed() >= WRITE_TIMEOUT);
    }

    #[tokio::test]
    async fn waiter_that_is_not_polled_does_not_delay_other_writes() {
        let sink = WriterSink::spawn_with_writer(Vec::new(), None, None);
        sink.queue.push_log_line("first");
        let guard = sink.lock_writer(usize::MAX).await;
        let mut waiter = pin!(sink.flush());
        assert_eq!(poll_immediate(&mut waiter).await, None);
        drop(guard);

        sink.queue.push_log_line("second");
        assert_eq!(poll_immediate(sink.flush()).await, Some(Ok(())));
        assert_eq!(sink.writer.try_lock().unwrap().1, b"first\nsecond\n");
        assert_eq!(poll_immediate(&mut waiter).await, Some(Ok(())));
    }
}
