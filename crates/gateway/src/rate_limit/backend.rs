//! The port for the storage of counters that processes share.

use std::error::Error;
use std::fmt::Display;
use std::time::Duration;

use jiff::Timestamp;
use quick_cache::unsync::Cache;
use tokio::sync::oneshot;

use super::limiter::{
    AcquiredUnits, Counter, CounterKey, CounterUsage, ExhaustedLimit, RateLimitError,
};

/// The storage of shared counters. `Display` names it for the operator, without a password.
pub trait CounterBackend: Display + Send + 'static {
    type Error: Error + Send + Sync + 'static;

    /// Releases the units in `released`, then applies each of `requests` atomically, in order.
    ///
    /// An operation that failed or was dropped may still have been applied, so it is never retried.
    fn apply_batch(
        &mut self,
        released: &[ReleasedUnits],
        requests: &[AcquireRequest],
    ) -> impl Future<Output = Result<Vec<AcquireResult>, Self::Error>> + Send;

    /// Deletes the windows of `counters`.
    fn delete_counters(
        &mut self,
        counters: &[CounterKey],
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Returns the current usage of each of `counters`.
    fn get_counts(
        &mut self,
        counters: &[CounterKey],
    ) -> impl Future<Output = Result<Vec<CounterUsage>, Self::Error>> + Send;
}

pub type AcquireResult = Result<CountedCall, ExhaustedLimit>;

/// One call that waits for its units.
pub struct AcquireRequest {
    pub counters: Vec<Counter>,
    /// For each counter, the units to count in addition to the call's, if the window then stays
    /// within half of the limit.
    pub block_sizes: Vec<u64>,
    pub now: Timestamp,
    pub(super) result_sender: oneshot::Sender<Result<AcquiredUnits, RateLimitError>>,
}

/// The window of each counter of a call that was counted.
pub struct CountedCall(pub Vec<CountedWindow>);

pub struct CountedWindow {
    pub ends_at: Timestamp,
    /// If the requested block was counted too, the time until `ends_at` by the backend's clock.
    pub block_time_left: Option<Duration>,
}

/// Units to subtract from one window, if it is still open.
pub struct ReleasedUnits {
    pub key: CounterKey,
    pub window_ends_at: Timestamp,
    pub count: u64,
}

impl ReleasedUnits {
    pub(super) fn from_call(units: AcquiredUnits) -> impl Iterator<Item = Self> {
        units.0.into_iter().map(|(key, window_ends_at)| Self { key, window_ends_at, count: 1 })
    }
}

impl AcquireRequest {
    /// Clears the predecessors of each counter that `checked_at` has an entry for within its
    /// window.
    pub(super) fn skip_checked_predecessors(&mut self, checked_at: &Cache<CounterKey, Timestamp>) {
        for counter in &mut self.counters {
            let is_recent =
                |at: &Timestamp| self.now.duration_since(*at).unsigned_abs() < counter.window;
            if checked_at.get(&counter.key).is_some_and(is_recent) {
                counter.predecessors = [None; 2];
            }
        }
    }
}
