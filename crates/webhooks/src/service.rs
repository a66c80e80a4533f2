//! The webhooks of a gateway's active policy: queues their events, and runs their workers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mcpizer_credentials::SecretSource;
use mcpizer_http_client::{Backoff, HttpClient};
use mcpizer_policy_engine::{Filter, Webhook};
use mcpizer_protocol::Object;
use mcpizer_store::{Collection, RecordType, RecordWrite, ShortDigest, Storage, StoreError};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::filter_hook::{self, HookError, HookVerdict};
use crate::outbox::{MessageQueue, OutboxMessage, QueueKind, plan_deliveries};
use crate::worker::DeliveryWorker;
use crate::{Deduplication, WebhookEvent};

/// The limit on one webhook's undelivered messages of [`QueueKind::Alerts`].
const MAX_QUEUED_ALERTS: usize = 10_000;
/// The limit on the alerts that wait in memory for the store.
const MAX_UNSTORED_ALERTS: usize = 1000;
const STORE_BACKOFF: Backoff =
    Backoff::new(Duration::from_secs(1), Duration::from_secs(30)).with_jitter();
const MAINTENANCE_INTERVAL: Duration = Duration::from_mins(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The part of the configuration that a policy reload does not change.
pub struct WebhookSettings {
    pub storage: Storage,
    pub secrets: Arc<dyn SecretSource>,
    /// The URL of the gateway's root, without a trailing slash.
    pub public_url: Option<String>,
    /// Whether the policy's source is `store:`.
    pub serves_stored_policy: bool,
}

/// It runs no task and reads no record while the policy has no webhook.
pub struct WebhookService {
    settings: Arc<WebhookSettings>,
    http_client: Arc<HttpClient>,
    /// The active webhooks, and the token that stops their tasks.
    active: Mutex<(Arc<[Webhook]>, CancellationToken)>,
    /// The end of each suppression that this process knows, so that a repetition reads no record.
    suppressions: Mutex<HashMap<String, Timestamp>>,
    unstored_permits: Arc<Semaphore>,
    tasks: TaskTracker,
    shutdown: CancellationToken,
}

/// Marks an alert as queued, until the record expires.
#[derive(Serialize, Deserialize)]
struct SuppressionMarker {
    #[serde(rename = "type")]
    event_type: String,
}

impl RecordType for SuppressionMarker {
    const COLLECTION: Collection = Collection("mcp_webhook_markers");
}

impl WebhookService {
    pub fn new(settings: WebhookSettings) -> Arc<Self> {
        Arc::new(Self {
            settings: Arc::new(settings),
            http_client: Arc::new(HttpClient::without_redirects()),
            active: Mutex::default(),
            suppressions: Mutex::default(),
            unstored_permits: Arc::new(Semaphore::new(MAX_UNSTORED_ALERTS)),
            tasks: TaskTracker::new(),
            shutdown: CancellationToken::new(),
        })
    }

    /// Replaces the active webhooks, and restarts the workers.
    pub fn set_webhooks(self: &Arc<Self>, webhooks: &[Webhook]) {
        let stop = self.shutdown.child_token();
        let (_, previous_stop) =
            std::mem::replace(&mut *self.active.lock(), (webhooks.into(), stop.clone()));
        previous_stop.cancel();
        for webhook in webhooks.iter().cloned() {
            let (settings, http_client) =
                (Arc::clone(&self.settings), Arc::clone(&self.http_client));
            let worker = DeliveryWorker { webhook, settings, http_client };
            self.tasks.spawn(worker.run_until_stopped(stop.clone()));
        }
        if !webhooks.is_empty() {
            self.tasks.spawn(stop.run_until_cancelled_owned(Arc::clone(self).run_maintenance()));
        }
    }

    /// Sends `data` to the hook of `filter`, and waits for its verdict.
    pub async fn request_verdict(
        &self,
        filter: &Filter,
        data: Object,
    ) -> Result<HookVerdict, HookError> {
        filter_hook::request_verdict(filter, data, &*self.settings.secrets, &self.http_client).await
    }

    /// Returns the writes that queue `event`, for the commit that the event reports.
    pub fn plan_event(&self, event: WebhookEvent<'_>) -> Vec<RecordWrite> {
        let WebhookSettings { storage, public_url, .. } = &*self.settings;
        let webhooks = self.get_webhooks();
        plan_deliveries(
            storage,
            webhooks.iter().map(|webhook| &**webhook),
            event,
            public_url.as_deref(),
        )
    }

    /// Queues `event` in the background, unless it is a repetition. It never waits.
    pub fn queue_event(
        self: &Arc<Self>,
        event: WebhookEvent<'_>,
        mut deduplication: Deduplication,
    ) {
        let event_type = event.get_type();
        if !self.get_webhooks().iter().any(|webhook| webhook.is_subscribed(event_type)) {
            return;
        }
        let namespace = self.settings.storage.namespace.as_deref().unwrap_or_default();
        deduplication.key = format!("{event_type}/{namespace}/{}", deduplication.key);
        let Deduplication { key, occurred_at, suppressed_until } = &deduplication;
        let mut suppressions = self.suppressions.lock();
        if suppressions.get(key).is_some_and(|until| occurred_at < until) {
            return;
        }
        // Without a permit the event is not suppressed, so its next repetition is queued instead.
        let Ok(permit) = Arc::clone(&self.unstored_permits).try_acquire_owned() else { return };
        suppressions.insert(key.clone(), *suppressed_until);
        drop(suppressions);

        let (service, writes) = (Arc::clone(self), self.plan_event(event));
        self.tasks.spawn(async move {
            let marker = SuppressionMarker { event_type: event_type.to_string() };
            let (_permit, mut backoff) = (permit, STORE_BACKOFF);
            while let Err(error) = service.commit_alert(&deduplication, &marker, &writes).await {
                if service.shutdown.run_until_cancelled(backoff.sleep()).await.is_none() {
                    return tracing::warn!(
                        "a webhook event `{event_type}` is lost at shutdown: {error}"
                    );
                }
            }
        });
    }

    /// Stops the workers, and waits up to [`CLOSE_TIMEOUT`] for their requests and commits.
    pub async fn close(&self) {
        self.shutdown.cancel();
        self.tasks.close();
        drop(timeout(CLOSE_TIMEOUT, self.tasks.wait()).await);
    }

    fn get_webhooks(&self) -> Arc<[Webhook]> {
        Arc::clone(&self.active.lock().0)
    }

    /// Commits `writes` with `marker`, unless some replica has already queued the event.
    async fn commit_alert(
        &self,
        deduplication: &Deduplication,
        marker: &SuppressionMarker,
        writes: &[RecordWrite],
    ) -> Result<(), StoreError> {
        let Deduplication { key, occurred_at, suppressed_until } = deduplication;
        let (store, id) =
            (&self.settings.storage.store, ShortDigest::new(key.as_bytes()).to_string());
        let plan = || async {
            let previous = store.get::<SuppressionMarker>(&id).await?;
            if let Some(until) = previous.as_ref().and_then(|previous| previous.expires)
                && *occurred_at < until
            {
                return Ok::<_, StoreError>((Vec::new(), until));
            }
            let upsert =
                RecordWrite::build_upsert(&id, previous.as_ref(), marker, Some(*suppressed_until));
            Ok((writes.iter().cloned().chain([upsert]).collect(), *suppressed_until))
        };
        let until = store.transact(plan).await?;
        self.suppressions.lock().insert(key.clone(), until);
        Ok(())
    }

    async fn run_maintenance(self: Arc<Self>) {
        loop {
            // The workers report an unavailable store.
            drop(self.delete_stale_records().await);
            sleep(MAINTENANCE_INTERVAL).await;
        }
    }

    async fn delete_stale_records(&self) -> Result<(), StoreError> {
        let storage = &self.settings.storage;
        // An alert that occurred before its marker expired may still be on its way to the store.
        let cutoff = storage.now() - Duration::from_mins(1);
        self.suppressions.lock().retain(|_, until| *until > cutoff);
        storage.store.delete_expired(SuppressionMarker::COLLECTION, cutoff).await?;
        let expired_count = storage.store.delete_expired(OutboxMessage::COLLECTION, cutoff).await?;
        if expired_count > 0 {
            tracing::warn!(
                "webhooks lost {expired_count} of their events: the retry period has ended"
            );
        }
        for webhook in &*self.get_webhooks() {
            let id = webhook.id.as_str();
            let queue = MessageQueue::new(storage, id, QueueKind::Alerts);
            let dropped_count = queue.truncate_messages(MAX_QUEUED_ALERTS).await?;
            if dropped_count > 0 {
                tracing::warn!(
                    "webhook `{id}` lost {dropped_count} of its events: it exceeds the limit of {MAX_QUEUED_ALERTS} undelivered alerts"
                );
            }
        }
        Ok(())
    }
}
