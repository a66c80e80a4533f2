//! The contract of `RateLimiter`, tested on every backend.

#![cfg(test)]

/// Runs each test on each backend, in a module named after the backend.
macro_rules! contract_tests {
    ($($backend:ident),+: $tests:tt) => { $(contract_tests!($backend $tests);)+ };
    ($backend:ident [$($test:ident),+ $(,)?]) => {
        mod $backend {$(
            #[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                super::$test(&super::TestBackend::$backend()).await;
            }
        )+}
    };
}

mod blocks;
mod format;
mod sharing;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mcpizer_gateway::rate_limit::{
    AcquiredUnits, BatchedRateLimiter, Counter, CounterKey, CounterUsage, ExhaustedLimit,
    MemoryRateLimiter, Namespace, RateLimitError, RateLimiter, StoreBackend,
};
use mcpizer_rate_limit_redis::RedisBackend;
use mcpizer_test_redis::Redis;
use mcpizer_test_stores::TestStore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const HOUR: Duration = Duration::from_hours(1);

/// The storage of the counters under test.
enum TestBackend {
    Memory(Arc<MemoryRateLimiter>),
    Store(TestStore),
    Redis(Redis),
}

impl TestBackend {
    fn memory() -> Self {
        Self::Memory(Arc::default())
    }

    fn sqlite() -> Self {
        Self::Store(TestStore::start_sqlite())
    }

    fn needs_postgres() -> Self {
        Self::Store(TestStore::start_postgres())
    }

    fn needs_firestore() -> Self {
        Self::Store(TestStore::start_firestore())
    }

    fn needs_redis() -> Self {
        Self::Redis(Redis::start().unwrap())
    }

    /// Returns the rate limiter of one more process on this backend.
    fn start_limiter(&self) -> Arc<dyn RateLimiter> {
        self.start_limiter_in(Namespace::default())
    }

    fn start_limiter_in(&self, namespace: Namespace) -> Arc<dyn RateLimiter> {
        match self {
            Self::Memory(limiter) => limiter.clone(),
            Self::Store(store) => Arc::new(BatchedRateLimiter::start(StoreBackend::new(
                store.open().store,
                namespace,
            ))),
            Self::Redis(redis) => Arc::new(BatchedRateLimiter::start(RedisBackend::new(
                redis.get_url().parse().unwrap(),
                namespace,
            ))),
        }
    }
}

fn build_counter(limit: u128, calls: u64, window: Duration) -> Counter {
    let key = CounterKey { limit: mcpizer_policy_engine::CounterKey(limit), principal: None };
    Counter { key, calls, window, predecessors: [None; 2] }
}

fn with_principal(principal: &str, mut counter: Counter) -> Counter {
    counter.key.principal = Some(principal.into());
    counter
}

async fn acquire_units(
    limiter: &Arc<dyn RateLimiter>,
    counters: &[Counter],
) -> Result<AcquiredUnits, ExhaustedLimit> {
    limiter.try_acquire(counters, Timestamp::now()).await.map_err(|error| match error {
        RateLimitError::Exhausted(exhausted) => exhausted,
        RateLimitError::Unavailable(cause) => panic!("{cause}"),
    })
}

/// Acquires units until a counter is exhausted, and returns the number of successful calls.
async fn exhaust_counters(limiter: &Arc<dyn RateLimiter>, counters: &[Counter]) -> u32 {
    let mut calls = 0;
    while acquire_units(limiter, counters).await.is_ok() {
        calls += 1;
        assert!(calls < 1000, "the limit was not enforced within 1000 calls");
    }
    calls
}

async fn wait_until(mut condition: impl AsyncFnMut() -> bool) {
    let poll_loop = async {
        while !condition().await {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(Duration::from_secs(30), poll_loop).await.unwrap();
}

contract_tests!(memory, sqlite, needs_postgres, needs_firestore, needs_redis: [
    batch_larger_than_one_commit_counts_each_call_once,
    counts_are_separate_per_limit_and_principal,
    rejected_call_acquires_no_units,
    reports_first_exhausted_limit_and_longest_retry_delay,
    count_is_preserved_when_limit_changes,
    get_counts_reads_open_windows_without_acquiring,
    release_affects_only_the_original_window,
    concurrent_processes_acquire_exactly_the_limit,
]);

async fn batch_larger_than_one_commit_counts_each_call_once(backend: &TestBackend) {
    let (limiter, shared_counter) = (backend.start_limiter(), build_counter(1, 450, HOUR));
    let principal_counter = |n: usize| with_principal(&n.to_string(), build_counter(2, 1, HOUR));
    let limits: Vec<_> = (0..500).map(|n| [principal_counter(n), shared_counter.clone()]).collect();
    let results =
        futures_util::future::join_all(limits.iter().map(|limits| acquire_units(&limiter, limits)))
            .await;
    assert_eq!(results.iter().position(Result::is_err), Some(450));
    for units in results.into_iter().flatten().skip(1) {
        limiter.release(units);
    }
    assert_eq!(
        (
            exhaust_counters(&limiter, &[principal_counter(0)]).await,
            exhaust_counters(&limiter, &[principal_counter(449)]).await
        ),
        (0, 1)
    );
    assert_eq!(limiter.get_counts(vec![shared_counter.key]).await.unwrap()[0].count, 1);
}

async fn counts_are_separate_per_limit_and_principal(backend: &TestBackend) {
    let (limiter, limit) = (backend.start_limiter(), build_counter(1, 3, HOUR));
    let per_principal = ["a:b", "a:B", "a:b/ü *\0", &"long".repeat(9999)];
    let per_principal = per_principal.map(|principal| with_principal(principal, limit.clone()));
    for counter in per_principal.into_iter().chain([limit, build_counter(2, 3, HOUR)]) {
        assert_eq!(exhaust_counters(&limiter, &[counter]).await, 3);
    }
}

async fn rejected_call_acquires_no_units(backend: &TestBackend) {
    let (limiter, larger_limit) = (backend.start_limiter(), build_counter(1, 5, HOUR));
    assert_eq!(
        exhaust_counters(&limiter, &[larger_limit.clone(), build_counter(2, 2, HOUR)]).await,
        2
    );
    assert_eq!(exhaust_counters(&limiter, &[larger_limit]).await, 3);
}

async fn reports_first_exhausted_limit_and_longest_retry_delay(backend: &TestBackend) {
    let (limiter, century) = (backend.start_limiter(), HOUR * 24 * 36_500);
    let mut limits = vec![
        build_counter(1, u64::MAX, HOUR),
        build_counter(2, 1, HOUR),
        build_counter(3, 1, century),
        build_counter(4, 1, HOUR),
    ];
    acquire_units(&limiter, &limits).await.unwrap();
    let exhausted = acquire_units(&limiter, &limits).await.unwrap_err();
    let elapsed = century.checked_sub(exhausted.retry_after.unwrap()).unwrap();
    assert!(exhausted.counter_index == 1 && elapsed < Duration::from_mins(1), "{exhausted:?}");

    limits.push(build_counter(5, 0, HOUR));
    let expected = ExhaustedLimit { counter_index: 1, retry_after: None };
    assert_eq!(acquire_units(&limiter, &limits).await.unwrap_err(), expected);
}

async fn count_is_preserved_when_limit_changes(backend: &TestBackend) {
    let limiter = backend.start_limiter();
    for (calls, remaining) in [(3, 3), (2, 0), (5, 2)] {
        assert_eq!(exhaust_counters(&limiter, &[build_counter(1, calls, HOUR)]).await, remaining);
    }
}

async fn get_counts_reads_open_windows_without_acquiring(backend: &TestBackend) {
    let (limiter, limit) = (backend.start_limiter(), build_counter(1, 3, HOUR));
    let short_limit = build_counter(2, 1, Duration::from_millis(50));
    let units = acquire_units(&limiter, &[limit.clone(), short_limit.clone()]).await.unwrap();
    let open = CounterUsage { count: 1, resets_at: Some(units.0[0].1) };
    let expected = [open, CounterUsage::default(), CounterUsage::default()];
    let keys =
        [&limit, &short_limit, &build_counter(3, 1, HOUR)].map(|counter| counter.key.clone());
    wait_until(async || limiter.get_counts(keys.to_vec()).await.unwrap() == expected).await;
    assert_eq!(exhaust_counters(&limiter, &[limit]).await, 2);
}

async fn release_affects_only_the_original_window(backend: &TestBackend) {
    let (limiter, limit) = (backend.start_limiter(), [build_counter(1, 1, HOUR)]);
    let expired_units =
        acquire_units(&limiter, &[build_counter(1, 1, Duration::from_millis(50))]).await.unwrap();
    wait_until(async || {
        acquire_units(&limiter, &limit).await.map(|unit| limiter.release(unit)).is_ok()
    })
    .await;
    assert_eq!(exhaust_counters(&limiter, &limit).await, 1);
    limiter.release(expired_units);
    assert_eq!(exhaust_counters(&limiter, &limit).await, 0);
}

async fn concurrent_processes_acquire_exactly_the_limit(backend: &TestBackend) {
    let processes = [(); 4].map(|()| backend.start_limiter());
    let callers = processes.iter().cycle().zip(0..40).map(|(limiter, number)| {
        let (limiter, principal) = (Arc::clone(limiter), number % 5);
        let principal_counter = with_principal(&principal.to_string(), build_counter(1, 150, HOUR));
        async move {
            (
                principal,
                exhaust_counters(&limiter, &[principal_counter, build_counter(2, 700, HOUR)]).await,
            )
        }
    });
    let mut units = [0; 5];
    for (principal, calls) in callers.collect::<JoinSet<_>>().join_all().await {
        units[principal] += calls;
    }
    assert_eq!(units.iter().sum::<u32>(), 700);
    for (principal, units) in units.into_iter().enumerate() {
        let principal_counter = with_principal(&principal.to_string(), build_counter(1, 150, HOUR));
        assert_eq!(units + exhaust_counters(&processes[0], &[principal_counter]).await, 150);
    }
}
