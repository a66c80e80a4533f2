//! The phases of a graceful shutdown, in order: the delay, in which only `/ready` fails; the drain
//! of in-flight calls; the error responses to the remaining calls; and the abort of all tasks.

use std::convert::Infallible;
use std::future::pending;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mcpizer_gateway::LimitedResource;
use mcpizer_runtime::ShutdownSignals;
use tokio::signal::unix::SignalKind;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::McpServer;

/// The default of `--shutdown-delay` once `/ready` has been requested.
const DEFAULT_DELAY: Duration = Duration::from_secs(5);
/// How long the error responses of aborted calls may take to be written.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);
const SHARD_COUNT: usize = 32;

/// A cancellation token with one shard for each thread, so that calls share no lock.
#[derive(Default)]
pub(crate) struct ShardedToken([CancellationToken; SHARD_COUNT]);

impl ShardedToken {
    /// Returns the current thread's shard.
    pub(crate) fn get_shard(&self) -> &CancellationToken {
        static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD_INDEX: usize = THREAD_COUNT.fetch_add(1, Relaxed));
        self.0.get(THREAD_INDEX.with(|index| index % SHARD_COUNT)).unwrap_or(&self.0[0])
    }

    fn cancel(&self) {
        self.0.iter().for_each(CancellationToken::cancel);
    }
}

impl McpServer {
    /// Starts the shutdown at the first signal. A signal during the shutdown aborts the calls.
    pub(crate) async fn handle_signals(
        &self,
        signals: &ShutdownSignals,
        is_http: bool,
    ) -> Infallible {
        let signal = signals.wait_for_signal().await;
        // The end of stdin has started the shutdown otherwise.
        if !self.shutdown_token.is_cancelled() {
            let has_delay = is_http && signal == SignalKind::terminate();
            tokio::join!(
                async {
                    if has_delay {
                        self.run_shutdown_delay().await;
                    }
                    self.shutdown_token.cancel();
                },
                async {
                    signals.wait_for_signal().await;
                    self.abort_calls();
                },
            );
        }
        self.abort_calls();
        pending().await
    }

    /// Fails `/ready` and keeps serving, so that a load balancer can remove this replica.
    async fn run_shutdown_delay(&self) {
        let default_delay = self.is_probed.load(Relaxed).then_some(DEFAULT_DELAY);
        let delay = self.shutdown_delay.or(default_delay).unwrap_or_default();
        if !delay.is_zero() {
            self.readiness_token.cancel();
            tracing::info!("shutting down: the listener closes in {delay:?} (--shutdown-delay)");
            self.shutdown_token.run_until_cancelled(sleep(delay)).await;
        }
    }

    /// Ends each in-flight call with the error `shutting_down`.
    fn abort_calls(&self) {
        let call_count = self.gateway.count_in_use(LimitedResource::Call);
        if call_count > 0 && !self.call_abort_token.get_shard().is_cancelled() {
            tracing::warn!(call_count, "shutting down: aborting the calls that are in flight");
        }
        self.shutdown_token.cancel();
        self.call_abort_token.cancel();
    }

    /// Waits up to `--shutdown-timeout` for all tasks, then aborts the remaining ones.
    pub(crate) async fn drain_tasks(&self) {
        self.shutdown_token.cancel();
        self.tasks.close();
        let drain = timeout(self.shutdown_timeout, self.tasks.wait());
        self.call_abort_token.get_shard().run_until_cancelled(drain).await;
        self.abort_calls();
        drop(timeout(RESPONSE_TIMEOUT, self.tasks.wait()).await);
        self.abort_token.cancel();
        self.tasks.wait().await;
    }
}
