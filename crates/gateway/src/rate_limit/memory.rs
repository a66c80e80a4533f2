//! A rate limiter whose counters are lost when the process exits.

use std::future::ready;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::backend::ReleasedUnits;
use super::limiter::{
    AcquiredUnits, Counter, CounterError, CounterKey, CounterUsage, RateLimitError, RateLimiter,
};
use super::windows::CounterWindows;

#[derive(Default)]
pub struct MemoryRateLimiter(Mutex<CounterWindows>);

impl RateLimiter for MemoryRateLimiter {
    fn try_acquire<'a>(
        &'a self,
        counters: &'a [Counter],
        now: Timestamp,
    ) -> BoxFuture<'a, Result<AcquiredUnits, RateLimitError>> {
        let mut windows = self.0.lock();
        // Expired windows are evicted only when the map would grow, which amortizes the scan.
        if windows.0.len() + counters.len() > windows.0.capacity() {
            windows.0.retain(|_, window| now < window.ends_at);
            let additional = windows.0.len() + counters.len();
            windows.0.reserve(additional);
        }
        Box::pin(ready(windows.try_acquire(counters, now).map_err(RateLimitError::Exhausted)))
    }

    fn get_counts(
        &self,
        counters: Vec<CounterKey>,
    ) -> BoxFuture<'_, Result<Vec<CounterUsage>, CounterError>> {
        let (windows, now) = (self.0.lock(), Timestamp::now());
        let get_usage =
            |counter| windows.0.get(counter).map_or_default(|window| window.get_usage_at(now));
        Box::pin(ready(Ok(counters.iter().map(get_usage).collect())))
    }

    fn delete_counters(&self, keys: Vec<CounterKey>) -> BoxFuture<'_, Result<(), CounterError>> {
        let mut windows = self.0.lock();
        for key in &keys {
            windows.0.remove(key);
        }
        Box::pin(ready(Ok(())))
    }

    fn release(&self, units: AcquiredUnits) {
        let mut windows = self.0.lock();
        ReleasedUnits::from_call(units).for_each(|units| windows.release(&units));
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(ready(()))
    }
}
