//! The deadline of a call, which progress extends.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::coop;
use tokio::time::{Instant, sleep_until};

/// Progress extends no call beyond this duration.
const MAX_CALL_DURATION: Duration = Duration::from_hours(1);

pub(crate) struct CallDeadline {
    inactivity_timeout: Duration,
    started_at: Instant,
    /// `None` while the inactivity timeout is paused.
    last_progress_at: Mutex<Option<Instant>>,
}

/// Restarts the inactivity timeout of its deadline on drop.
pub(crate) struct TimeoutPause<'a>(&'a CallDeadline);

impl Drop for TimeoutPause<'_> {
    fn drop(&mut self) {
        self.0.record_progress();
    }
}

impl CallDeadline {
    /// Returns the deadline of a call whose first round began at `started_at`.
    pub(crate) fn new(inactivity_timeout: Duration, started_at: Instant) -> Self {
        Self { inactivity_timeout, started_at, last_progress_at: Mutex::new(Some(Instant::now())) }
    }

    /// Restarts the inactivity timeout.
    pub(crate) fn record_progress(&self) {
        *self.last_progress_at.lock() = Some(Instant::now());
    }

    /// Suspends the inactivity timeout, but not the limit on the call's duration.
    pub(crate) fn pause_timeout(&self) -> TimeoutPause<'_> {
        *self.last_progress_at.lock() = None;
        TimeoutPause(self)
    }

    /// Waits until the deadline has passed, and returns the timeout that was exceeded.
    pub(crate) async fn wait_until_expired(&self) -> Duration {
        loop {
            let (awaited_expiry, _) = self.compute_expiry();
            // An upstream that sends continuously exhausts the task's coop budget, which would
            // block this timer.
            coop::unconstrained(sleep_until(awaited_expiry)).await;
            let (expiry, timeout) = self.compute_expiry();
            if expiry == awaited_expiry {
                return timeout;
            }
        }
    }

    fn compute_expiry(&self) -> (Instant, Duration) {
        let last_progress_at = self.last_progress_at.lock().unwrap_or_else(Instant::now);
        (last_progress_at + self.inactivity_timeout, self.inactivity_timeout)
            .min((self.started_at + MAX_CALL_DURATION, MAX_CALL_DURATION))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep};

    use super::*;

    /// Runs a call that reports progress each minute. Returns the exceeded timeout and the elapsed
    /// minutes.
    async fn run_with_progress(report_count: u32) -> (Duration, u64) {
        let started_at = Instant::now();
        let deadline = CallDeadline::new(Duration::from_mins(5), started_at);
        let report_progress = async {
            for _ in 0..report_count {
                sleep(Duration::from_mins(1)).await;
                deadline.record_progress();
            }
            std::future::pending().await
        };
        let timeout = tokio::select! {
            timeout = deadline.wait_until_expired() => timeout,
            timeout = report_progress => timeout,
        };
        (timeout, started_at.elapsed().as_secs() / 60)
    }

    #[tokio::test(start_paused = true)]
    async fn progress_extends_deadline_up_to_one_hour() {
        assert_eq!(run_with_progress(0).await, (Duration::from_mins(5), 5));
        assert_eq!(run_with_progress(10).await, (Duration::from_mins(5), 15));
        assert_eq!(run_with_progress(100).await, (MAX_CALL_DURATION, 60));
    }

    #[tokio::test(start_paused = true)]
    async fn paused_timeout_restarts_when_the_pause_ends() {
        let started_at = Instant::now();
        let deadline = CallDeadline::new(Duration::from_mins(5), started_at);
        let pause_timeout = async {
            let _pause = deadline.pause_timeout();
            sleep(Duration::from_mins(12)).await;
        };
        tokio::join!(pause_timeout, deadline.wait_until_expired());
        assert_eq!(started_at.elapsed().as_secs() / 60, 17);
    }

    #[tokio::test(start_paused = true)]
    async fn deadline_expires_when_coop_budget_is_exhausted() {
        let deadline = CallDeadline::new(Duration::from_mins(5), Instant::now());
        tokio::spawn(advance(Duration::from_mins(6)));
        let read_continuously = async {
            for _ in 0..1_000_000 {
                coop::consume_budget().await;
            }
        };
        let timeout = tokio::select! {
            biased;
            () = read_continuously => None,
            timeout = deadline.wait_until_expired() => Some(timeout),
        };
        assert_eq!(timeout, Some(Duration::from_mins(5)));
    }
}
