//! The schedules on which HTTP callers send their calls. Each function returns every call's latency.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::task::{JoinSet, yield_now};
use tokio::time::sleep;

/// The interval of the open loop, which gives 5,000 calls per second. It is longer in a debug
/// build, whose gateway could otherwise accumulate a backlog that exceeds the response timeout.
const OPEN_LOOP_INTERVAL: Duration =
    Duration::from_micros(if cfg!(debug_assertions) { 5000 } else { 200 });
/// The gateway checks a new server for catalog drift in the background, which must not overlap the
/// next cold start.
const COLD_START_DELAY: Duration = Duration::from_millis(20);

pub(super) trait Caller: Send + 'static {
    /// Sends one call and verifies its response. Returns the latency from `scheduled_at`, or
    /// without one from the actual send time.
    fn send_call(
        &mut self,
        scheduled_at: Option<Instant>,
    ) -> impl Future<Output = Result<Duration>> + Send;
}

/// Each caller sends its next call when it has verified the previous response.
pub(super) async fn run_closed_loop(
    callers: &mut Vec<impl Caller>,
    duration: Duration,
) -> Result<Vec<Duration>> {
    let (mut tasks, deadline) = (JoinSet::new(), Instant::now() + duration);
    for mut caller in callers.drain(..) {
        tasks.spawn(async move {
            let mut latencies = Vec::new();
            while Instant::now() < deadline {
                latencies.push(caller.send_call(None).await?);
            }
            anyhow::Ok((latencies, caller))
        });
    }
    let mut latencies = Vec::new();
    while let Some(output) = tasks.join_next().await {
        let (caller_latencies, caller) = output??;
        latencies.extend(caller_latencies);
        callers.push(caller);
    }
    Ok(latencies)
}

/// Schedules calls at a fixed rate. If every caller is busy, a call waits for one, and its latency
/// includes that time.
pub(super) async fn run_open_loop<C: Caller>(
    callers: &mut Vec<C>,
    duration: Duration,
) -> Result<Vec<Duration>> {
    let (mut tasks, mut latencies) = (JoinSet::<Result<(Duration, C)>>::new(), Vec::new());
    let mut scheduled_at = Instant::now();
    let deadline = scheduled_at + duration;
    while scheduled_at < deadline {
        let mut caller = if let Some(caller) = callers.pop() {
            caller
        } else {
            let (latency, caller) = tasks.join_next().await.context("`callers` is empty")???;
            latencies.push(latency);
            caller
        };
        // Tokio's timers have a resolution of 1 ms, which exceeds the latency of a call.
        while Instant::now() < scheduled_at {
            yield_now().await;
        }
        tasks.spawn(async move { Ok((caller.send_call(Some(scheduled_at)).await?, caller)) });
        scheduled_at += OPEN_LOOP_INTERVAL;
    }
    while let Some(output) = tasks.join_next().await {
        let (latency, caller) = output??;
        latencies.push(latency);
        callers.push(caller);
    }
    Ok(latencies)
}

/// Sends `call_count` calls one at a time, each to a relay that is idle.
pub(super) async fn run_cold_starts(
    callers: &mut [impl Caller],
    call_count: usize,
) -> Result<Vec<Duration>> {
    let caller = callers.first_mut().context("`callers` is empty")?;
    let mut latencies = Vec::new();
    for _ in 0..call_count {
        sleep(COLD_START_DELAY).await;
        latencies.push(caller.send_call(None).await?);
    }
    Ok(latencies)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVICE_TIME: Duration = OPEN_LOOP_INTERVAL.saturating_mul(2);

    struct SlowCaller;

    impl Caller for SlowCaller {
        async fn send_call(&mut self, scheduled_at: Option<Instant>) -> Result<Duration> {
            let start = scheduled_at.unwrap_or_else(Instant::now);
            sleep(SERVICE_TIME).await;
            Ok(start.elapsed())
        }
    }

    #[tokio::test]
    async fn run_open_loop_includes_queueing_time_in_latency() {
        let mut callers = vec![SlowCaller];
        let latencies = run_open_loop(&mut callers, 20 * OPEN_LOOP_INTERVAL).await.unwrap();
        assert_eq!((callers.len(), latencies.len()), (1, 20));
        for (call_index, latency) in (0_u32..).zip(latencies) {
            assert!(latency + call_index * OPEN_LOOP_INTERVAL >= (call_index + 1) * SERVICE_TIME);
        }
    }
}
