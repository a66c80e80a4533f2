//! The operations of a call on its context's labels.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use mcpizer_audit::{AuditSink, DecisionId};
use mcpizer_policy_engine::Mapping;
use mcpizer_store::Storage;
use quick_cache::sync::Cache;
use tokio::sync::{mpsc, oneshot};

use super::record::{ContextKey, LabelSnapshot, LabelSource, LabelTtl};
use super::worker::{LabelAddition, LabelError, LabelJob, LabelResult, LabelWorker, WorkerMessage};
use crate::caller::Caller;

const MAX_TRACKED_CONTEXTS: usize = 100_000;

/// Reads and adds labels. It does not contact the store before the first call that needs it.
pub(crate) struct LabelStore {
    /// The limits on open calls and the refresh interval bound the length of this queue.
    sender: mpsc::UnboundedSender<WorkerMessage>,
    /// When each context's expiry was last checked, by the hash of the context and the TTL.
    /// Allocated at the first call.
    refreshed_at: OnceLock<Cache<u64, Timestamp>>,
    hasher: RandomState,
}

impl LabelStore {
    pub(crate) fn start(storage: Storage, audit_sink: Arc<dyn AuditSink>) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(LabelWorker::new(storage, audit_sink).process_jobs(receiver));
        Self { sender, refreshed_at: OnceLock::new(), hasher: RandomState::new() }
    }

    /// Returns the labels of the context of `caller`, from a read that starts after this call.
    pub(crate) async fn read_labels(&self, caller: &Caller) -> LabelResult {
        self.run_job(build_job(caller)).await
    }

    /// Resolves once the context of `caller` durably holds the labels of `mapping`.
    pub(crate) async fn add_labels(
        &self,
        caller: &Caller,
        mapping: &Mapping,
        decision_id: DecisionId,
    ) -> LabelResult {
        let addition = LabelAddition {
            names: mapping.labels.clone(),
            source: LabelSource {
                target_kind: mapping.kind.as_label().to_owned(),
                target_name: mapping.exposed_name.clone(),
                added_at: Timestamp::now().as_millisecond(),
                decision_id: decision_id.to_string(),
                is_inherited: false,
            },
            client: caller.oauth_grant.as_ref().map(|grant| grant.client.clone()),
        };
        self.run_job(LabelJob { addition: Some(Box::new(addition)), ..build_job(caller) }).await
    }

    /// Returns whether [`Self::add_labels`] would change nothing in `snapshot`.
    pub(crate) fn is_recorded(
        snapshot: &LabelSnapshot,
        caller: &Caller,
        mapping: &Mapping,
    ) -> bool {
        snapshot.contains_all(&mapping.labels)
            && !snapshot.needs_refresh(get_ttl(caller), Timestamp::now())
    }

    /// Restarts the TTL of the context of `caller` in the background, at most once in the refresh
    /// interval.
    pub(crate) fn refresh_expiry(&self, caller: &Caller, now: Timestamp) {
        let (ttl, connection_id) =
            (get_ttl(caller), caller.oauth_grant.as_ref().map(|grant| &grant.id));
        let hash =
            self.hasher.hash_one((caller.principal.id(), connection_id, &caller.api_key_id, ttl));
        let refreshed_at = self.refreshed_at.get_or_init(|| Cache::new(MAX_TRACKED_CONTEXTS));
        let is_recent =
            |time: Timestamp| now.duration_since(time).unsigned_abs() < ttl.get_refresh_interval();
        if !refreshed_at.get(&hash).is_some_and(is_recent) {
            refreshed_at.insert(hash, now);
            drop(self.sender.send(WorkerMessage::Job(build_job(caller))));
        }
    }

    /// Completes the queued jobs, and stops the worker.
    pub(crate) async fn close(&self) {
        drop(self.sender.send(WorkerMessage::Close));
        self.sender.closed().await;
    }

    async fn run_job(&self, job: LabelJob) -> LabelResult {
        let (sender, receiver) = oneshot::channel();
        drop(self.sender.send(WorkerMessage::Job(LabelJob { result_sender: Some(sender), ..job })));
        receiver.await.unwrap_or(Err(LabelError::Closed))
    }
}

fn build_job(caller: &Caller) -> LabelJob {
    let context = ContextKey {
        principal: Arc::clone(caller.principal.id()),
        connection_id: caller.oauth_grant.as_ref().map(|grant| grant.id.as_str().into()),
        api_key_id: caller.api_key_id.clone(),
    };
    LabelJob { context, ttl: get_ttl(caller), addition: None, result_sender: None }
}

fn get_ttl(caller: &Caller) -> LabelTtl {
    LabelTtl(caller.compiled_policy().get_label_ttl())
}
