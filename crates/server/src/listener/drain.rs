//! Decides when a connection can be closed during a shutdown without losing a request.
//!
//! An HTTP/1 client may send a request on an idle connection at the moment that it is closed, and a
//! proxy then reports a 502. So a connection is closed by `Connection: close` on its next response,
//! or else once clients have stopped sending requests.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, WaitForCancellationFuture};

use super::activity::ConnectionActivity;

/// How long a closed listener must have had no request before it closes an idle connection.
const IDLE_PERIOD: Duration = Duration::from_millis(500);

/// The shutdown state that the connections of one listener share.
#[derive(Default)]
pub(super) struct DrainState {
    is_keep_alive_disabled: AtomicBool,
    /// Set before `closed_token` is cancelled. Unlike the token, it is read without a lock.
    is_closed: AtomicBool,
    closed_token: CancellationToken,
    /// Updated only while keep-alive is disabled.
    last_request_at: Mutex<Option<Instant>>,
}

impl DrainState {
    pub(super) fn disable_keep_alive(&self) {
        self.is_keep_alive_disabled.store(true, Release);
    }

    pub(super) fn is_keep_alive_disabled(&self) -> bool {
        self.is_keep_alive_disabled.load(Acquire)
    }

    /// Records that the listening socket is closed, which starts the idle period.
    pub(super) fn mark_closed(&self) {
        *self.last_request_at.lock() = Some(Instant::now());
        self.is_closed.store(true, Release);
        self.closed_token.cancel();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }

    pub(super) fn wait_until_closed(&self) -> WaitForCancellationFuture<'_> {
        self.closed_token.cancelled()
    }

    /// Restarts the idle period. This cannot go on indefinitely, since each response closes its
    /// connection.
    pub(super) fn record_request(&self) {
        if self.is_keep_alive_disabled() {
            *self.last_request_at.lock() = Some(Instant::now());
        }
    }

    /// Resolves once the listener is closed, and both it and the connection of `activity` have been
    /// idle for [`IDLE_PERIOD`].
    pub(super) async fn wait_until_idle(&self, activity: &ConnectionActivity) {
        self.wait_until_closed().await;
        loop {
            let listener_idle_time = self.last_request_at.lock().map_or_default(|at| at.elapsed());
            let idle_time = activity.get_idle_time().min(listener_idle_time);
            let Some(remaining) = IDLE_PERIOD.checked_sub(idle_time) else { return };
            sleep(remaining).await;
        }
    }
}
