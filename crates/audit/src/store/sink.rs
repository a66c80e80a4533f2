//! The sink of `--recorder store`. One task writes the queue, so concurrent calls share a commit.

use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use mcpizer_http_client::{Backoff, yield_to_ready_tasks};
use mcpizer_store::StoreError;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{AuditStore, StoredPolicy};
use crate::outage::OutageReporter;
use crate::queue::{LineQueue, ReadBuffer, take_complete_lines};
use crate::{AuditRecord, AuditSink, AuditWriteError, FallbackSink, LineSink};

/// How long a commit may run before the calls that wait for it are refused.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a record that no call waits for is delayed, so that it can share a commit.
const BATCH_DELAY: Duration = Duration::from_millis(5);
const MAX_BATCH_BYTES: usize = 1 << 20;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
/// How long after a commit the database is synced, and complete segments are indexed.
const SYNC_DELAY: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_mins(10);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct StoreSink {
    store: Arc<AuditStore>,
    queue: LineQueue,
    read_buffer: tokio::sync::Mutex<ReadBuffer>,
    policies: Mutex<PolicyQueue>,
    /// Wakes the writer without [`BATCH_DELAY`].
    commit_wakeup: Notify,
    /// Wakes the waiting calls after each commit and each failure.
    progress: Notify,
    failure_count: AtomicU64,
    /// Set by each commit, and reset by the next sync.
    has_unsynced_commit: AtomicBool,
    sync_wakeup: Notify,
    outage_reporter: OutageReporter,
    shutdown: CancellationToken,
}

#[derive(Default)]
struct PolicyQueue {
    active: Option<Arc<StoredPolicy>>,
    /// The versions to store or renew before the next records.
    pending: Vec<Arc<StoredPolicy>>,
}

impl StoreSink {
    /// Creates the sink and spawns its tasks. With a `retention`, it also deletes older records.
    pub fn spawn(
        store: Arc<AuditStore>,
        retention: Option<Duration>,
        fallback: FallbackSink,
    ) -> Arc<Self> {
        let sink_name = format!("the audit store {store}");
        let sink = Arc::new(Self {
            store,
            queue: LineQueue::default(),
            read_buffer: tokio::sync::Mutex::default(),
            policies: Mutex::default(),
            commit_wakeup: Notify::new(),
            progress: Notify::new(),
            failure_count: AtomicU64::new(0),
            has_unsynced_commit: AtomicBool::new(false),
            sync_wakeup: Notify::new(),
            outage_reporter: OutageReporter::new(fallback, sink_name, "calls are refused"),
            shutdown: CancellationToken::new(),
        });
        sink.spawn_task(Arc::clone(&sink).run_write_loop());
        sink.spawn_task(Arc::clone(&sink).run_sync_loop());
        if let Some(retention) = retention {
            sink.spawn_task(Arc::clone(&sink).run_retention_loop(retention));
        }
        sink
    }

    pub fn store(&self) -> &Arc<AuditStore> {
        &self.store
    }

    /// Stores `policy` before any record that is queued later. Call it before the policy is active.
    pub fn register_policy(&self, policy: StoredPolicy) {
        let (policy, policies) = (Arc::new(policy), &mut *self.policies.lock());
        policies.pending.extend(policies.active.replace(Arc::clone(&policy)));
        policies.pending.push(policy);
        self.queue.wake_consumer();
    }

    fn spawn_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(task));
    }

    /// Queues the active policy, so that it is kept for as long as its newest records.
    fn renew_active_policy(&self) {
        let policies = &mut *self.policies.lock();
        if policies.pending.is_empty() {
            policies.pending.extend(policies.active.clone());
        }
        self.queue.wake_consumer();
    }

    async fn run_write_loop(self: Arc<Self>) {
        loop {
            let delayed_wakeup = async {
                self.queue.wait_for_wakeup().await;
                sleep(BATCH_DELAY).await;
            };
            tokio::select! {
                biased;
                // Other ready calls queue their records during this yield, and share the commit.
                () = self.commit_wakeup.notified() => yield_to_ready_tasks().await,
                () = delayed_wakeup => {}
            }
            self.flush_with_retries().await;
        }
    }

    async fn flush_with_retries(&self) {
        let mut backoff = RETRY_BACKOFF;
        loop {
            let mut flush = pin!(self.flush_queue());
            let result = loop {
                match timeout(WRITE_TIMEOUT, &mut flush).await {
                    Ok(result) => break result,
                    Err(_) => self.report_failure(&StoreError::Timeout(WRITE_TIMEOUT)),
                }
            };
            // A retry that stores only a policy ends an outage too.
            let Err(error) = result else { return self.outage_reporter.report_success() };
            self.report_failure(&error);
            backoff.sleep().await;
        }
    }

    /// Stores the pending policies, and the records that have been queued so far.
    async fn flush_queue(&self) -> Result<(), StoreError> {
        let buffer = &mut *self.read_buffer.lock().await;
        let end_offset = self.queue.get_end_offset();
        loop {
            let batch = take_complete_lines(self.queue.peek_lines(buffer), MAX_BATCH_BYTES);
            self.store_pending_policies().await?;
            if batch.is_empty() {
                return Ok(());
            }
            self.store.append_lines(str::from_utf8(batch).map_err(StoreError::from_other)?).await?;
            let byte_count = batch.len();
            self.queue.consume_bytes(buffer, byte_count, |record| self.enqueue(record));
            self.report_commit();
            if self.queue.is_delivered(end_offset) {
                return Ok(());
            }
        }
    }

    async fn store_pending_policies(&self) -> Result<(), StoreError> {
        let get_next = || self.policies.lock().pending.first().cloned();
        while let Some(policy) = get_next() {
            self.store.store_policy(&policy, Timestamp::now()).await?;
            self.policies.lock().pending.remove(0);
        }
        Ok(())
    }

    fn report_commit(&self) {
        self.progress.notify_waiters();
        self.outage_reporter.report_success();
        if !self.has_unsynced_commit.swap(true, SeqCst) {
            self.sync_wakeup.notify_one();
        }
    }

    fn report_failure(&self, error: &dyn Display) {
        self.outage_reporter.report_failure(error);
        self.failure_count.fetch_add(1, SeqCst);
        self.progress.notify_waiters();
    }

    /// Waits until the queue is stored up to `end_offset`. Fails at the next failure of a commit.
    async fn wait_for_commit(&self, end_offset: usize) -> Result<(), AuditWriteError> {
        let failure_count = self.failure_count.load(SeqCst);
        loop {
            let progress = self.progress.notified();
            // A shutdown empties the queue into stderr.
            if self.failure_count.load(SeqCst) != failure_count || self.shutdown.is_cancelled() {
                return Err(AuditWriteError);
            }
            if self.queue.is_delivered(end_offset) {
                return Ok(());
            }
            progress.await;
        }
    }

    async fn run_sync_loop(self: Arc<Self>) {
        let mut has_warned = false;
        loop {
            self.sync_wakeup.notified().await;
            sleep(SYNC_DELAY).await;
            let result = self.sync_and_index().await;
            if let (Err(error), false) = (&result, has_warned) {
                tracing::warn!("cannot sync or index {}: {error}", self.outage_reporter.sink_name);
            }
            has_warned = result.is_err();
            if result.is_err() {
                self.sync_wakeup.notify_one();
            }
        }
    }

    async fn sync_and_index(&self) -> Result<(), StoreError> {
        self.has_unsynced_commit.store(false, SeqCst);
        self.store.sync_commits().await?;
        self.store.index_complete_segments().await
    }

    async fn run_retention_loop(self: Arc<Self>, retention: Duration) {
        loop {
            let cutoff = Timestamp::now().checked_sub(retention).unwrap_or_default();
            if let Err(error) = self.store.delete_records_before(cutoff).await {
                let sink_name = &self.outage_reporter.sink_name;
                tracing::warn!("cannot delete the expired records of {sink_name}: {error}");
            }
            sleep(SWEEP_INTERVAL).await;
            self.renew_active_policy();
        }
    }
}

impl AuditSink for StoreSink {
    fn enqueue(&self, record: &AuditRecord<'_>) {
        self.queue.push_record(record);
    }

    fn commit(&self, record: &AuditRecord<'_>) -> BoxFuture<'_, Result<(), AuditWriteError>> {
        let end_offset = self.queue.push_for_commit(record);
        // The record is written even if the caller drops the future without polling it.
        self.commit_wakeup.notify_one();
        Box::pin(async move { self.wait_for_commit(end_offset?).await })
    }

    fn is_available(&self) -> bool {
        !self.outage_reporter.is_failing() && !self.queue.is_full()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.renew_active_policy();
            let finish = async {
                self.flush_with_retries().await;
                self.sync_and_index().await
            };
            let _ = timeout(SHUTDOWN_TIMEOUT, finish).await;
            self.shutdown.cancel();
            self.progress.notify_waiters();
            let undelivered = self.queue.drain_lines(&mut *self.read_buffer.lock().await);
            self.outage_reporter.redirect_undelivered(&undelivered);
        })
    }
}

impl LineSink for StoreSink {
    fn get_queued_bytes(&self) -> usize {
        self.queue.get_queued_bytes()
    }

    fn append_lines(&self, lines: &[u8]) -> Result<(), AuditWriteError> {
        self.queue.push_lines(String::from_utf8_lossy(lines).as_bytes())
    }

    fn wait_until_durable(&self) -> BoxFuture<'_, ()> {
        let end_offset = self.queue.get_end_offset();
        Box::pin(async move {
            let mut backoff = RETRY_BACKOFF;
            self.commit_wakeup.notify_one();
            while self.wait_for_commit(end_offset).await.is_err()
                || self.store.sync_commits().await.is_err()
            {
                backoff.sleep().await;
            }
        })
    }
}
