//! An in-memory copy of one collection, for lookups that must not read the store.
//!
//! A writer [logs](CollectionCache::plan_logged_write) each change in the commit that makes it.
//! Every process polls that one log record, and reads only the records that it names.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{Collection, PrimaryKey, RecordType, RecordWrite, Storage, StoreError, Versioned};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The age beyond which the copy is not used. It bounds the delay of a change on any replica.
const MAX_AGE: Duration = Duration::from_secs(3);
/// Limits the rate of store reads that callers can cause.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);
/// A process that has missed more changes than this reads the whole collection again.
const MAX_LOGGED_CHANGES: usize = 128;
const PAGE_SIZE: usize = 1000;

/// The records of type `T`. It does not contact the store before its first use.
pub struct CollectionCache<T> {
    storage: Storage,
    /// Every authentication reads it, so a change replaces it instead of locking it.
    records: ArcSwap<HashMap<String, Arc<Versioned<T>>>>,
    /// When the last successful refresh started. All earlier commits are in `records`.
    read_at: ArcSwapOption<Instant>,
    /// Locked for the duration of a refresh.
    refresh_state: Arc<Mutex<RefreshState>>,
}

#[derive(Default)]
struct RefreshState {
    /// The number of logged changes that the copy includes, or `None` before the first read.
    change_count: Option<u64>,
    started_at: Option<Instant>,
    /// The error of the last refresh, and when it occurred.
    failure: Option<(Instant, StoreError)>,
}

/// The changes to one collection, whose name is the id of this record.
#[derive(Clone, Default, Serialize, Deserialize)]
struct ChangeLog {
    count: u64,
    /// The ids of the most recently changed records, newest first.
    latest: VecDeque<String>,
}

impl RecordType for ChangeLog {
    const COLLECTION: Collection = Collection("mcp_change_logs");
}

impl ChangeLog {
    /// Returns the ids that changed after the first `seen_count` changes, if the log has them all.
    fn list_changed_ids(&self, seen_count: u64) -> Option<BTreeSet<&String>> {
        let new_count = usize::try_from(self.count.checked_sub(seen_count)?).ok()?;
        (new_count <= self.latest.len()).then(|| self.latest.iter().take(new_count).collect())
    }
}

impl<T: RecordType + Send + Sync + 'static> CollectionCache<T> {
    pub fn new(storage: Storage) -> Arc<Self> {
        Arc::new(Self {
            storage,
            records: ArcSwap::default(),
            read_at: ArcSwapOption::empty(),
            refresh_state: Arc::default(),
        })
    }

    /// Returns `write`, together with the write that announces it to every cache.
    pub async fn plan_logged_write(
        &self,
        write: RecordWrite,
    ) -> Result<Vec<RecordWrite>, StoreError> {
        let stored = self.storage.store.get::<ChangeLog>(T::COLLECTION.0).await?;
        let mut log = stored.as_ref().map_or_default(|stored| stored.value.clone());
        log.count += 1;
        log.latest.push_front(write.key.id.clone());
        log.latest.truncate(MAX_LOGGED_CHANGES);
        Ok(vec![write, RecordWrite::build_upsert(T::COLLECTION.0, stored.as_ref(), &log, None)])
    }

    /// Returns the record `id` as of the last refresh. Call [`Self::ensure_fresh`] first.
    pub fn get_record(&self, id: &str) -> Option<Arc<Versioned<T>>> {
        self.records.load().get(id).cloned()
    }

    /// Returns the records that satisfy `is_selected` as of the last refresh, in unspecified order.
    pub fn list_records(
        &self,
        is_selected: impl Fn(&Versioned<T>) -> bool,
    ) -> Vec<Arc<Versioned<T>>> {
        self.records.load().values().filter(|record| is_selected(record)).cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.records.load().is_empty()
    }

    /// Resolves once the copy is at most 3 seconds old. It waits for the store only if polling has
    /// not kept it so.
    pub async fn ensure_fresh(self: &Arc<Self>) -> Result<(), StoreError> {
        if self.get_read_time().is_some_and(|read_at| read_at.elapsed() < MAX_AGE) {
            return Ok(());
        }
        Box::pin(self.refresh_if_older(MAX_AGE, MIN_REFRESH_INTERVAL)).await
    }

    /// Resolves once the copy includes every earlier commit. Concurrent callers share one read.
    pub async fn refresh_records(self: &Arc<Self>) -> Result<(), StoreError> {
        self.refresh_if_older(Duration::ZERO, Duration::ZERO).await
    }

    /// As [`Self::refresh_records`], for untrusted callers: at most 10 reads start in a second.
    pub async fn refresh_with_throttle(self: &Arc<Self>) -> Result<(), StoreError> {
        self.refresh_if_older(Duration::ZERO, MIN_REFRESH_INTERVAL).await
    }

    /// Refreshes the copy every second, from its first use. An error reaches the callers of
    /// [`Self::ensure_fresh`] once the copy is too old.
    pub async fn run_polling(self: &Arc<Self>) -> Infallible {
        loop {
            sleep(POLL_INTERVAL).await;
            let is_in_use = self.get_read_time().is_some();
            if is_in_use {
                drop(self.refresh_records().await);
            }
        }
    }

    fn get_read_time(&self) -> Option<Instant> {
        self.read_at.load().as_deref().copied()
    }

    async fn refresh_if_older(
        self: &Arc<Self>,
        max_age: Duration,
        min_interval: Duration,
    ) -> Result<(), StoreError> {
        let requested_at = Instant::now();
        let mut state = Arc::clone(&self.refresh_state).lock_owned().await;
        if self.get_read_time().is_some_and(|read_at| read_at + max_age > requested_at) {
            return Ok(());
        }
        if let Some((failed_at, error)) = &state.failure
            && *failed_at > requested_at
        {
            return Err(error.clone());
        }
        // A task finishes the refresh even if the caller that started it is cancelled.
        let cache = Arc::clone(self);
        let task = tokio::spawn(async move {
            if let Some(started_at) = state.started_at.filter(|time| time.elapsed() < min_interval)
            {
                sleep_until(started_at + min_interval).await;
            }
            let started_at = *state.started_at.insert(Instant::now());
            let result = cache.read_changes(state.change_count).await;
            state.failure = result.as_ref().err().map(|error| (Instant::now(), error.clone()));
            state.change_count = result?;
            cache.read_at.store(Some(Arc::new(started_at)));
            Ok(())
        });
        task.await.unwrap_or_else(|error| Err(StoreError::from_other(error)))
    }

    /// Applies the changes after the first `seen_count`, and returns the new count.
    async fn read_changes(&self, seen_count: Option<u64>) -> Result<Option<u64>, StoreError> {
        let store = &self.storage.store;
        if seen_count.is_none() {
            if !store.is_created() {
                return Ok(None);
            }
            // Every authentication reads such a cache, so an incomplete copy serves no caller.
            crate::copy::require_complete_store(&self.storage).await?;
        }
        let log = store.get::<ChangeLog>(T::COLLECTION.0).await?.map_or_default(|log| log.value);
        match seen_count.and_then(|count| log.list_changed_ids(count)) {
            Some(ids) if ids.is_empty() => {}
            Some(ids) => self.read_records(ids).await?,
            None => self.read_collection().await?,
        }
        Ok(Some(log.count))
    }

    async fn read_records(&self, ids: BTreeSet<&String>) -> Result<(), StoreError> {
        let keys = ids.iter().map(|id| PrimaryKey::new::<T>(*id)).collect();
        let stored_records = self.storage.store.read(keys).await?;
        let (mut records, now) = (HashMap::clone(&self.records.load()), self.storage.now());
        // The deletion of an expired record is not logged.
        records.retain(|_, record| record.is_live(now));
        for (id, stored) in ids.into_iter().zip(stored_records) {
            match stored {
                Some(stored) => {
                    records.insert(id.clone(), Arc::new(Versioned::decode(id, stored)?))
                }
                None => records.remove(id),
            };
        }
        self.records.store(Arc::new(records));
        Ok(())
    }

    async fn read_collection(&self) -> Result<(), StoreError> {
        let (mut records, mut after) = (HashMap::new(), None);
        loop {
            let page =
                self.storage.store.list_by_prefix::<T>("", after.as_deref(), PAGE_SIZE).await?;
            after = page.last().filter(|_| page.len() == PAGE_SIZE).map(|last| last.id.clone());
            records.extend(page.into_iter().map(|record| (record.id.clone(), Arc::new(record))));
            if after.is_none() {
                self.records.store(Arc::new(records));
                return Ok(());
            }
        }
    }
}
