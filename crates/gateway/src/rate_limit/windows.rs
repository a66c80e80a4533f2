//! The counting algorithm: fixed windows, each of which starts at its first call.

use std::time::Duration;

use foldhash::HashMap;
use jiff::Timestamp;

use super::backend::{AcquireRequest, AcquireResult, CountedCall, CountedWindow, ReleasedUnits};
use super::limiter::{AcquiredUnits, Counter, CounterKey, CounterUsage, ExhaustedLimit};

#[derive(Default)]
pub(super) struct CounterWindows(pub(super) HashMap<CounterKey, CounterWindow>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CounterWindow {
    pub(super) count: u64,
    /// Also identifies this window among the counter's windows.
    pub(super) ends_at: Timestamp,
}

impl CounterWindows {
    pub(super) fn try_acquire(
        &mut self,
        counters: &[Counter],
        now: Timestamp,
    ) -> Result<AcquiredUnits, ExhaustedLimit> {
        for counter in counters {
            self.inherit_window(counter, now);
        }
        if let Some(exhausted) = self.find_exhausted_limit(counters, now) {
            return Err(exhausted);
        }
        let units = counters.iter().map(|counter| {
            let window = self
                .0
                .entry(counter.key.clone())
                .or_insert(CounterWindow { count: 0, ends_at: now });
            if window.ends_at <= now {
                *window = CounterWindow::new(now, counter.window);
            }
            window.count += 1;
            (counter.key.clone(), window.ends_at)
        });
        Ok(AcquiredUnits(units.collect()))
    }

    /// Acquires the units of `request`, and then each of its blocks that fits half of the limit.
    pub(super) fn apply_request(&mut self, request: &AcquireRequest) -> AcquireResult {
        let units = self.try_acquire(&request.counters, request.now)?;
        let blocks = request.counters.iter().zip(&request.block_sizes);
        let windows = blocks.zip(units.0).map(|((counter, &size), (key, ends_at))| {
            let window = (self.0.get_mut(&key))
                .filter(|window| size > 0 && window.count + size <= counter.calls / 2);
            let block_time_left = window.map(|window| {
                window.count += size;
                ends_at.duration_since(Timestamp::now()).try_into().unwrap_or_default()
            });
            CountedWindow { ends_at, block_time_left }
        });
        Ok(CountedCall(windows.collect()))
    }

    pub(super) fn release(&mut self, units: &ReleasedUnits) {
        if let Some(window) = self.0.get_mut(&units.key)
            && window.ends_at == units.window_ends_at
        {
            window.count = window.count.saturating_sub(units.count);
        }
    }

    /// Gives a `counter` that has no open window a copy of its predecessors' fullest open one.
    fn inherit_window(&mut self, counter: &Counter, now: Timestamp) {
        let find_open = |key: &CounterKey| self.0.get(key).filter(|window| now < window.ends_at);
        if counter.predecessors == [None; 2] || find_open(&counter.key).is_some() {
            return;
        }
        let windows = counter.list_predecessor_keys().filter_map(|key| find_open(&key));
        if let Some(&window) = windows.max_by_key(|window| window.count) {
            self.0.insert(counter.key.clone(), window);
        }
    }

    fn find_exhausted_limit(&self, counters: &[Counter], now: Timestamp) -> Option<ExhaustedLimit> {
        let find_open =
            |counter: &Counter| self.0.get(&counter.key).filter(|window| now < window.ends_at);
        let is_full = |counter: &Counter| {
            find_open(counter).map_or(0, |window| window.count) >= counter.calls
        };
        let counter_index = counters.iter().position(is_full)?;
        let mut ends_at = (counters.iter().filter(|counter| is_full(counter)))
            .map(|counter| Some(find_open(counter).filter(|_| counter.calls > 0)?.ends_at));
        let last = ends_at.try_fold(now, |last, ends_at| Some(last.max(ends_at?)));
        Some(ExhaustedLimit {
            counter_index,
            retry_after: last.map(|last| last.duration_since(now).unsigned_abs()),
        })
    }
}

impl CounterWindow {
    pub(super) fn get_usage_at(self, now: Timestamp) -> CounterUsage {
        let usage = CounterUsage { count: self.count, resets_at: Some(self.ends_at) };
        if now < self.ends_at { usage } else { CounterUsage::default() }
    }

    /// Returns an empty window that ends on a whole millisecond, the precision of the store.
    fn new(now: Timestamp, length: Duration) -> Self {
        let ends_at = now
            .checked_add(length)
            .and_then(|ends_at| Timestamp::from_millisecond(ends_at.as_millisecond()));
        Self { count: 0, ends_at: ends_at.unwrap_or(Timestamp::MAX) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_starts_at_first_call_and_lasts_its_length() {
        let key = CounterKey { limit: mcpizer_policy_engine::CounterKey(1), principal: None };
        let limit =
            [Counter { key, calls: 1, window: Duration::from_mins(1), predecessors: [None; 2] }];
        let mut windows = CounterWindows::default();
        let mut acquire_at =
            |second| windows.try_acquire(&limit, Timestamp::from_second(second).unwrap());

        acquire_at(100).unwrap();
        let exhausted =
            ExhaustedLimit { counter_index: 0, retry_after: Some(Duration::from_secs(1)) };
        assert_eq!(acquire_at(159).unwrap_err(), exhausted);
        acquire_at(160).unwrap();
    }
}
