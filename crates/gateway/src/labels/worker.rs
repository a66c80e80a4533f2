//! The task that reads and writes labels for calls. The next batch accumulates while one is in flight.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use jiff::Timestamp;
use mcpizer_audit::logging::LogThrottle;
use mcpizer_audit::{AuditEvent, AuditRecord, AuditSink, LabelAction};
use mcpizer_identity::OAuthGrant;
use mcpizer_store::{
    CommitOutcome, ConflictBackoff, Durability, MAX_WRITES, PrimaryKey, RecordWrite, Storage,
    StoreError, StoredRecord, Versioned, WriteAction,
};
use tokio::sync::{mpsc, oneshot};

use super::record::{ContextKey, LabelRecord, LabelSnapshot, LabelSource, LabelTtl, get_namespace};

/// Each job causes at most two writes.
const MAX_BATCH_SIZE: usize = MAX_WRITES / 2;
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(10);
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum LabelError {
    #[error(transparent)]
    Store(#[from] StoreError),
    /// Authentication is cached for some seconds, so such a caller can still reach the pipeline.
    #[error("the caller's connection has ended, or its principal has been offboarded")]
    CredentialEnded,
    #[error("the gateway is shutting down")]
    Closed,
}

pub(super) type LabelResult = Result<Arc<LabelSnapshot>, LabelError>;

/// One call of a context. Every job extends the expiry of the context's labels, if that is due.
pub(super) struct LabelJob {
    pub(super) context: ContextKey,
    pub(super) ttl: LabelTtl,
    pub(super) addition: Option<Box<LabelAddition>>,
    /// Receives the labels, once they include `addition`.
    pub(super) result_sender: Option<oneshot::Sender<LabelResult>>,
}

pub(super) struct LabelAddition {
    pub(super) names: Box<[String]>,
    pub(super) source: LabelSource,
    pub(super) client: Option<String>,
}

pub(super) enum WorkerMessage {
    Job(LabelJob),
    Close,
}

pub(super) struct LabelWorker {
    storage: Storage,
    namespace: String,
    audit_sink: Arc<dyn AuditSink>,
    log_throttle: LogThrottle,
}

/// The jobs of one context in a batch.
struct ContextJobs {
    context: ContextKey,
    record_key: PrimaryKey,
    jobs: Vec<LabelJob>,
    /// What the current attempt commits. `None` once every job has its result.
    update: Option<RecordUpdate>,
}

struct RecordUpdate {
    write: RecordWrite,
    labels: Arc<LabelSnapshot>,
    /// The new labels, grouped by the call that adds them.
    additions: Vec<(Vec<String>, LabelSource)>,
}

impl LabelJob {
    fn send_result(&mut self, result: &LabelResult) {
        if let Some(sender) = self.result_sender.take() {
            drop(sender.send(result.clone()));
        }
    }
}

impl ContextJobs {
    fn finish_jobs(&mut self, result: &LabelResult) {
        self.update = None;
        for job in &mut self.jobs {
            job.send_result(result);
        }
    }

    /// Completes the jobs that `stored` satisfies, and plans the write that the others need.
    fn plan_update(
        &mut self,
        stored: Option<StoredRecord>,
        now: Timestamp,
    ) -> Result<(), LabelError> {
        let expected_version = stored.as_ref().map(|stored| stored.version);
        let snapshot = Arc::new(match stored.filter(|stored| is_live(stored, now)) {
            Some(stored) => {
                let record = Versioned::<LabelRecord>::decode(String::new(), stored)?;
                LabelSnapshot::new(record.value, record.expires)
            }
            None => LabelSnapshot::default(),
        });
        if snapshot.record.is_tombstone {
            return Err(LabelError::CredentialEnded);
        }
        let ttl = self.jobs.iter().map(|job| job.ttl).max().unwrap_or(LabelTtl(Duration::ZERO));
        let (mut needs_write, result) =
            (snapshot.needs_refresh(ttl, now), Ok(Arc::clone(&snapshot)));
        for job in &mut self.jobs {
            match &job.addition {
                Some(addition) => needs_write |= !snapshot.contains_all(&addition.names),
                None => job.send_result(&result),
            }
        }
        if !needs_write {
            self.finish_jobs(&result);
            return Ok(());
        }

        let (mut record, mut additions) = (snapshot.record.clone(), Vec::new());
        for addition in self.jobs.iter().filter_map(|job| job.addition.as_deref()) {
            let mut new_names = addition.names.to_vec();
            new_names.retain(|name| record.add_label(name, &addition.source));
            if !new_names.is_empty() {
                record.client.clone_from(&addition.client);
                additions.push((new_names, addition.source.clone()));
            }
        }
        let expires_at = Some(ttl.compute_expiry(now)).max(snapshot.expires_at);
        let write = RecordWrite::build_create(&self.record_key.id, &record, expires_at);
        self.update = Some(RecordUpdate {
            write: RecordWrite { expected_version, ..write },
            labels: Arc::new(LabelSnapshot::new(record, expires_at)),
            additions,
        });
        Ok(())
    }

    fn adds_labels(&self) -> bool {
        self.update.as_ref().is_some_and(|update| !update.additions.is_empty())
    }
}

impl LabelWorker {
    pub(super) fn new(storage: Storage, audit_sink: Arc<dyn AuditSink>) -> Self {
        let (namespace, log_throttle) =
            (get_namespace(&storage), LogThrottle::new(ERROR_LOG_INTERVAL));
        Self { storage, namespace, audit_sink, log_throttle }
    }

    /// Runs until it receives [`WorkerMessage::Close`], or every sender is dropped.
    pub(super) async fn process_jobs(self, mut receiver: mpsc::UnboundedReceiver<WorkerMessage>) {
        let mut is_closing = false;
        while !is_closing && let Some(first) = receiver.recv().await {
            // Lets the other runnable calls join this batch.
            tokio::task::yield_now().await;
            let mut batch = HashMap::<ContextKey, Vec<LabelJob>>::default();
            let queued = std::iter::from_fn(|| receiver.try_recv().ok());
            for message in [first].into_iter().chain(queued).take(MAX_BATCH_SIZE) {
                match message {
                    WorkerMessage::Job(job) => match batch.get_mut(&job.context) {
                        Some(jobs) => jobs.push(job),
                        None => drop(batch.insert(job.context.clone(), vec![job])),
                    },
                    WorkerMessage::Close => is_closing = true,
                }
            }
            let batch = batch.into_iter().map(|(context, jobs)| {
                let record_key =
                    PrimaryKey::new::<LabelRecord>(context.build_record_id(&self.namespace));
                ContextJobs { context, record_key, jobs, update: None }
            });
            let mut batch: Vec<_> = batch.collect();
            if let Err(error) = self.apply_batch(&mut batch).await {
                let result = Err(self.report_error(error.into()));
                for context_jobs in &mut batch {
                    context_jobs.finish_jobs(&result);
                }
            }
        }
    }

    /// Completes the jobs of `batch`. After an error, `batch` has those without a result.
    async fn apply_batch(&self, batch: &mut Vec<ContextJobs>) -> Result<(), StoreError> {
        let mut backoff = ConflictBackoff::new(CONFLICT_TIMEOUT);
        while !batch.is_empty() {
            let keys = batch.iter().map(|jobs| jobs.record_key.clone()).collect();
            let (records, now) = (self.storage.store.read(keys).await?, self.storage.now());
            for (context_jobs, stored) in batch.iter_mut().zip(records) {
                if let Err(error) = context_jobs.plan_update(stored, now) {
                    context_jobs.finish_jobs(&Err(self.report_error(error)));
                }
            }
            let mut writes = self.check_connections(batch, now).await?;
            batch.retain(|jobs| jobs.update.is_some());
            writes
                .extend(batch.iter().filter_map(|jobs| Some(jobs.update.as_ref()?.write.clone())));
            let durability = if batch.iter().any(ContextJobs::adds_labels) {
                Durability::PowerLoss
            } else {
                Durability::Process
            };
            if writes.is_empty() {
                break;
            }
            match self.storage.store.commit(writes, durability).await? {
                CommitOutcome::Done => batch.drain(..).for_each(|jobs| self.finish_update(jobs)),
                CommitOutcome::Conflict => backoff.wait_after_conflict().await?,
            }
        }
        Ok(())
    }

    /// Fails the jobs that would add a label to a revoked connection, and returns the preconditions
    /// that the other connections are unchanged.
    ///
    /// A new connection inherits after it has revoked the one that it replaces. So each label of the
    /// old one is either stored in time to be inherited, or its call is refused.
    async fn check_connections(
        &self,
        batch: &mut [ContextJobs],
        now: Timestamp,
    ) -> Result<Vec<RecordWrite>, StoreError> {
        let checked = batch.iter_mut().filter(|jobs| jobs.adds_labels()).filter_map(|jobs| {
            let id = jobs.context.connection_id.as_deref()?.to_owned();
            Some((PrimaryKey { collection: OAuthGrant::COLLECTION, id }, jobs))
        });
        let (checked, mut checks): (Vec<_>, _) = (checked.collect(), Vec::new());
        if checked.is_empty() {
            return Ok(checks);
        }
        let keys = checked.iter().map(|(key, _)| key.clone()).collect();
        let grants = self.storage.store.read(keys).await?;
        for ((key, context_jobs), grant) in checked.into_iter().zip(grants) {
            match grant.filter(|grant| is_live(grant, now)) {
                Some(grant) => checks.push(RecordWrite {
                    key,
                    expected_version: Some(grant.version),
                    action: WriteAction::Check,
                }),
                None => context_jobs.finish_jobs(&Err(LabelError::CredentialEnded)),
            }
        }
        Ok(checks)
    }

    /// Audits the committed labels, even if their call has been cancelled, and completes the jobs.
    fn finish_update(&self, mut context_jobs: ContextJobs) {
        let Some(update) = context_jobs.update.take() else { return };
        for (labels, source) in &update.additions {
            let LabelSource { target_name, decision_id, .. } = source;
            self.audit_sink.enqueue(&AuditRecord::new(AuditEvent::Labels {
                action: LabelAction::Added { target_name, decision_id },
                principal: &context_jobs.context.principal,
                context: &context_jobs.context.format_name(),
                labels,
            }));
        }
        context_jobs.finish_jobs(&Ok(update.labels));
    }

    fn report_error(&self, error: LabelError) -> LabelError {
        if matches!(error, LabelError::Store(_)) && self.log_throttle.should_log_error() {
            tracing::error!("cannot read or write labels in {}: {error}", self.storage.store);
        }
        error
    }
}

pub(super) fn is_live(stored: &StoredRecord, now: Timestamp) -> bool {
    stored.record.expires.is_none_or(|expires_at| now < expires_at)
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use mcpizer_test_stores::{FaultInjector, FaultTiming, TestStore};

    use super::*;
    use crate::labels::{LabelSelection, delete_expired_labels, list_labels};
    use crate::test_fixture::MockPorts;

    const TTL: Duration = Duration::from_hours(1);

    /// Runs one batch at `elapsed` after the epoch. Each job has a principal and the labels to add.
    async fn run_batch(
        storage: &Storage,
        elapsed: Duration,
        jobs: &[(&str, &[&str])],
    ) -> Vec<Option<Vec<String>>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let send_job = |(principal, names): &(&str, &[&str])| {
            let (result_sender, result_receiver) = oneshot::channel();
            let source = LabelSource {
                target_kind: "tool".into(),
                target_name: "read".into(),
                added_at: 0,
                decision_id: String::new(),
                is_inherited: false,
            };
            let names: Box<[String]> = names.iter().map(|name| (*name).to_owned()).collect();
            let addition = (!names.is_empty())
                .then(|| Box::new(LabelAddition { names, source, client: None }));
            let context = ContextKey {
                principal: (*principal).into(),
                connection_id: None,
                api_key_id: None,
            };
            let job = LabelJob {
                context,
                ttl: LabelTtl(TTL),
                addition,
                result_sender: Some(result_sender),
            };
            assert!(sender.send(WorkerMessage::Job(job)).is_ok());
            result_receiver
        };
        let result_receivers: Vec<_> = jobs.iter().map(send_job).collect();
        drop(sender);
        let worker = LabelWorker::new(set_clock(storage, elapsed), Arc::new(MockPorts::default()));
        worker.process_jobs(receiver).await;
        let results = join_all(result_receivers).await.into_iter();
        results.map(|result| result.unwrap().ok().map(|snapshot| snapshot.names.clone())).collect()
    }

    fn set_clock(storage: &Storage, elapsed: Duration) -> Storage {
        Storage { clock: Arc::new(move || Timestamp::UNIX_EPOCH + elapsed), ..storage.clone() }
    }

    #[tokio::test]
    async fn batch_shares_one_read_and_one_commit_and_skips_the_commit_for_fresh_labels() {
        let store = TestStore::start_sqlite();
        let (storage, injector) = FaultInjector::wrap(store.open());
        let jobs: [(&str, &[&str]); 4] =
            [("ana", &["b"]), ("ana", &["a", "b"]), ("bo", &["c"]), ("cy", &[])];
        for (elapsed_seconds, expected_count) in [(0, 2), (29, 3), (31, 5)] {
            let results = run_batch(&storage, Duration::from_secs(elapsed_seconds), &jobs).await;
            let results: Vec<_> =
                results.into_iter().map(|names| names.unwrap().join(",")).collect();
            assert_eq!(results, ["a,b", "a,b", "c", ""]);
            assert_eq!(injector.get_operation_count(), expected_count);
        }
    }

    #[tokio::test]
    async fn failed_read_fails_every_job_and_failed_commit_only_additions() {
        let store = TestStore::start_sqlite();
        let (storage, injector) = FaultInjector::wrap(store.open());
        for (operation_index, expected) in [(0, [None, None]), (1, [None, Some(Vec::new())])] {
            injector.fail_operation(operation_index, FaultTiming::Before);
            assert_eq!(
                run_batch(&storage, Duration::ZERO, &[("ana", &["a"]), ("ana", &[])]).await,
                expected
            );
        }
    }

    #[tokio::test]
    async fn labels_last_for_the_ttl_after_each_call_and_are_then_deleted() {
        let store = TestStore::start_sqlite();
        let (storage, labelled) = (store.open(), [Some(vec!["a".to_owned()])]);
        run_batch(&storage, Duration::ZERO, &[("ana", &["a"])]).await;
        for elapsed in [TTL, TTL * 2, TTL * 3] {
            assert_eq!(run_batch(&storage, elapsed, &[("ana", &[])]).await, labelled);
        }
        let elapsed = TTL * 4 + Duration::from_mins(1);
        assert_eq!(run_batch(&storage, elapsed, &[("ana", &[])]).await, [Some(Vec::new())]);
        let storage = set_clock(&storage, elapsed);
        assert!(
            list_labels(&storage, &LabelSelection::from_storage(&storage, "ana"))
                .await
                .unwrap()
                .is_empty()
        );
        assert_eq!(delete_expired_labels(&storage).await.unwrap(), 1);
    }
}
