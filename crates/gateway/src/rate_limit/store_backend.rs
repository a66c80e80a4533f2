//! Rate-limit counters as records of the store, for every database behind that port.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use mcpizer_store::{
    Collection, CommitOutcome, Durability, MAX_WRITES, PrimaryKey, RecordContent, RecordWrite,
    Store, StoreError, StoredRecord, WriteAction,
};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::backend::{AcquireRequest, AcquireResult, CounterBackend, ReleasedUnits};
use super::limiter::{Counter, CounterKey, CounterUsage, HEALTH_KEY};
use super::names::{CounterName, Namespace};
use super::windows::{CounterWindow, CounterWindows};

const QUOTAS: Collection = Collection("mcp_quotas");
const SWEEP_INTERVAL: Duration = Duration::from_mins(1);
/// After repeated conflicts, the retry delay is up to this multiple of the failed attempt's
/// duration.
const MAX_BACKOFF_FACTOR: u32 = 3;
const MAX_RETRY_DELAY: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum StoreBackendError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("a record of `{collection}` is damaged: {0}", collection = QUOTAS.0)]
    InvalidValue(#[from] serde_json::Error),
    #[error("a record of `{}` is damaged: the expiry time is missing", QUOTAS.0)]
    MissingExpiry,
}

/// Stores one record per counter.
pub struct StoreBackend {
    store: Arc<dyn Store>,
    namespace: Namespace,
    next_sweep_at: Instant,
}

impl CounterBackend for StoreBackend {
    type Error = StoreBackendError;

    async fn apply_batch(
        &mut self,
        released: &[ReleasedUnits],
        requests: &[AcquireRequest],
    ) -> Result<Vec<AcquireResult>, StoreBackendError> {
        let counters = Vec::from_iter(collect_keys(released, requests));
        if counters.len() <= MAX_WRITES || released.len() + requests.len() == 1 {
            return self.apply_in_one_commit(&counters, released, requests).await;
        }
        let half = usize::midpoint(released.len(), requests.len());
        let (released, remaining_released) = released.split_at(half.min(released.len()));
        let (requests, remaining_requests) = requests.split_at(half - released.len());
        let mut results = self.apply_partial_batch(released, requests).await?;
        results.extend(self.apply_partial_batch(remaining_released, remaining_requests).await?);
        Ok(results)
    }

    async fn delete_counters(&mut self, counters: &[CounterKey]) -> Result<(), StoreBackendError> {
        let keys: HashSet<_> = counters.iter().map(|counter| self.build_key(counter)).collect();
        let (store, keys) = (&self.store, Vec::from_iter(keys));
        for keys in keys.chunks(MAX_WRITES) {
            let plan = || async {
                let stored = store.read(keys.to_vec()).await?;
                let deletes = keys.iter().zip(stored).filter_map(|(key, stored)| {
                    let expected_version = Some(stored?.version);
                    Some(RecordWrite {
                        key: key.clone(),
                        expected_version,
                        action: WriteAction::Delete,
                    })
                });
                Ok::<_, StoreError>((deletes.collect(), ()))
            };
            store.transact(plan).await?;
        }
        Ok(())
    }

    async fn get_counts(
        &mut self,
        counters: &[CounterKey],
    ) -> Result<Vec<CounterUsage>, StoreBackendError> {
        let keys = counters.iter().map(|counter| self.build_key(counter)).collect();
        let (stored, now) = (self.store.read(keys).await?, Timestamp::now());
        let get_usage = |stored: StoredRecord| Ok(parse_window(&stored.record)?.get_usage_at(now));
        stored
            .into_iter()
            .map(|stored| stored.map_or(Ok(CounterUsage::default()), get_usage))
            .collect()
    }
}

impl StoreBackend {
    /// Returns the namespace of the counter at `key`, or `None` if it is another kind of record.
    pub fn parse_namespace(key: &PrimaryKey) -> Option<&str> {
        Some(key.id.split_once(':').filter(|_| key.collection == QUOTAS)?.0)
    }

    /// Returns whether `key` is the counter that only health checks increment.
    pub fn is_health_counter(key: &PrimaryKey) -> bool {
        key.collection == QUOTAS && key.id.ends_with(&format!(":{}", CounterName(&HEALTH_KEY)))
    }

    pub fn new(store: Arc<dyn Store>, namespace: Namespace) -> Self {
        Self { store, namespace, next_sweep_at: Instant::now() }
    }

    /// Boxes the recursive call of [`Self::apply_batch`].
    fn apply_partial_batch<'a>(
        &'a mut self,
        released: &'a [ReleasedUnits],
        requests: &'a [AcquireRequest],
    ) -> BoxFuture<'a, Result<Vec<AcquireResult>, StoreBackendError>> {
        Box::pin(self.apply_batch(released, requests))
    }

    async fn apply_in_one_commit(
        &mut self,
        counters: &[CounterKey],
        released: &[ReleasedUnits],
        requests: &[AcquireRequest],
    ) -> Result<Vec<AcquireResult>, StoreBackendError> {
        let keys: Vec<_> = counters.iter().map(|counter| self.build_key(counter)).collect();
        // A conflict means that another process committed its batch, so the system makes progress.
        let mut conflict_count = 0;
        loop {
            let started_at = Instant::now();
            let stored = self.store.read(keys.clone()).await?;
            let mut windows = CounterWindows::default();
            for (counter, stored) in counters.iter().zip(&stored) {
                if let Some(StoredRecord { record, .. }) = stored {
                    windows.0.insert(counter.clone(), parse_window(record)?);
                }
            }

            for units in released {
                windows.release(units);
            }
            let results = requests.iter().map(|request| windows.apply_request(request)).collect();

            let writes: Vec<_> = (counters.iter().zip(&keys).zip(stored))
                .filter_map(|((counter, key), stored)| {
                    build_write(key, stored, *windows.0.get(counter)?)
                })
                .collect();
            if writes.is_empty()
                || self.store.commit(writes, Durability::Process).await? == CommitOutcome::Done
            {
                self.delete_expired_if_due();
                return Ok(results);
            }
            // Without jitter, the same one of two synchronized processes would conflict every time.
            if conflict_count > 0 {
                sleep(
                    (started_at.elapsed() * conflict_count)
                        .min(MAX_RETRY_DELAY)
                        .mul_f64(rand::random()),
                )
                .await;
            }
            conflict_count = MAX_BACKOFF_FACTOR.min(conflict_count + 1);
        }
    }

    fn build_key(&self, counter: &CounterKey) -> PrimaryKey {
        PrimaryKey {
            collection: QUOTAS,
            id: format!("{}:{}", self.namespace, CounterName(counter)),
        }
    }

    /// Deletes expired counters in the background. A failure only delays reclaiming space.
    fn delete_expired_if_due(&mut self) {
        let now = Instant::now();
        if now >= self.next_sweep_at {
            self.next_sweep_at = now + SWEEP_INTERVAL;
            let store = Arc::clone(&self.store);
            tokio::spawn(async move { store.delete_expired(QUOTAS, Timestamp::now()).await });
        }
    }
}

impl fmt::Display for StoreBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

fn collect_keys(released: &[ReleasedUnits], requests: &[AcquireRequest]) -> HashSet<CounterKey> {
    let released = released.iter().map(|units| &units.key);
    let counters = requests.iter().flat_map(|request| &request.counters);
    // Deduplicated before cloning, since a batch mostly repeats a few keys.
    let keys: HashSet<_> = released.chain(counters.clone().map(|counter| &counter.key)).collect();
    keys.into_iter().cloned().chain(counters.flat_map(Counter::list_predecessor_keys)).collect()
}

/// Returns the window stored in `record`, whose expiry time is the window's end.
fn parse_window(record: &RecordContent) -> Result<CounterWindow, StoreBackendError> {
    #[derive(Deserialize)]
    struct StoredCount {
        used: u64,
    }

    let StoredCount { used } = serde_json::from_str(&record.value)?;
    Ok(CounterWindow {
        count: used,
        ends_at: record.expires.ok_or(StoreBackendError::MissingExpiry)?,
    })
}

fn build_write(
    key: &PrimaryKey,
    stored: Option<StoredRecord>,
    window: CounterWindow,
) -> Option<RecordWrite> {
    let record = RecordContent {
        value: format!(r#"{{"used":{}}}"#, window.count),
        expires: Some(window.ends_at),
    };
    let expected_version = match stored {
        Some(stored) if stored.record == record => return None,
        stored => stored.map(|stored| stored.version),
    };
    Some(RecordWrite { key: key.clone(), expected_version, action: WriteAction::Put(record) })
}
