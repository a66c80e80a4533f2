//! Tracks what a connection is waiting for, which determines the timeout that applies to it.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::head_scanner::HeadScanner;
use super::{BudgetExceeded, BudgetReservation, ResponseBody};

/// The state of one connection, shared by its stream, its requests and its timer.
pub(super) struct ConnectionActivity(Mutex<ActivityState>);

struct ActivityState {
    /// When the current wait for the peer started.
    wait_started_at: Instant,
    /// The requests whose response body has not ended.
    request_count: usize,
    /// The response chunks that hyper holds and has not written completely.
    unwritten_chunk_count: usize,
    /// False before the first request, and again once the idle timeout has passed.
    is_keep_alive: bool,
    /// The HTTP/1 request head that is being read.
    head: HeadScanner,
    head_reservation: BudgetReservation,
}

impl ActivityState {
    /// Starts a new wait, unless the peer has a response to read: only reading ends that wait.
    fn restart_wait(&mut self) {
        if self.unwritten_chunk_count == 0 {
            self.wait_started_at = Instant::now();
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum TimeoutKind {
    Idle,
    SlowPeer,
}

impl ConnectionActivity {
    pub(super) fn new(accepted_at: Instant) -> Arc<Self> {
        Arc::new(Self(Mutex::new(ActivityState {
            wait_started_at: accepted_at,
            request_count: 0,
            unwritten_chunk_count: 0,
            is_keep_alive: false,
            head: HeadScanner::default(),
            head_reservation: BudgetReservation::default(),
        })))
    }

    /// Returns the timeout that applies now and how much of it has elapsed.
    ///
    /// None applies while a handler runs. The handler times the request body itself.
    pub(super) fn get_current_wait(&self) -> Option<(TimeoutKind, Duration)> {
        let state = self.0.lock();
        let kind = if state.unwritten_chunk_count > 0 {
            TimeoutKind::SlowPeer
        } else if state.request_count > 0 {
            return None;
        } else if state.is_keep_alive && state.head.byte_count == 0 {
            TimeoutKind::Idle
        } else {
            TimeoutKind::SlowPeer
        };
        Some((kind, state.wait_started_at.elapsed()))
    }

    /// Returns how long the connection has had no request, or zero if one has started.
    pub(super) fn get_idle_time(&self) -> Duration {
        let state = self.0.lock();
        let is_idle = state.request_count == 0
            && state.unwritten_chunk_count == 0
            && state.head.byte_count == 0;
        if is_idle { state.wait_started_at.elapsed() } else { Duration::ZERO }
    }

    /// Gives an idle connection one slow-peer timeout to complete its graceful shutdown.
    pub(super) fn end_keep_alive(&self) {
        let mut state = self.0.lock();
        state.is_keep_alive = false;
        state.restart_wait();
    }

    /// Returns how many bytes of the next HTTP/1 request head have been read.
    pub(super) fn get_head_size(&self) -> usize {
        self.0.lock().head.byte_count
    }

    /// Records bytes that were read from an HTTP/1 connection. Returns the new head size.
    pub(super) fn record_read(&self, bytes: &[u8]) -> usize {
        let mut state = self.0.lock();
        if state.request_count == 0 {
            if state.head.byte_count == 0 && state.is_keep_alive {
                state.restart_wait();
            }
            state.head.scan_bytes(bytes);
        }
        state.head.byte_count
    }

    /// Charges the unfinished head to the memory budget.
    pub(super) fn reserve_head_memory(&self) -> Result<(), BudgetExceeded> {
        let state = &mut *self.0.lock();
        state.head_reservation.grow_to(state.head.byte_count)
    }

    /// Records that a request head is complete.
    pub(super) fn begin_request(self: &Arc<Self>) -> StartedRequest {
        let mut state = self.0.lock();
        state.request_count += 1;
        state.is_keep_alive = true;
        state.head_reservation = BudgetReservation::default();
        StartedRequest {
            guard: RequestGuard(Arc::clone(self)),
            head: mem::take(&mut state.head),
            is_concurrent: state.request_count > 1,
        }
    }
}

pub(super) struct StartedRequest {
    pub(super) guard: RequestGuard,
    pub(super) head: HeadScanner,
    pub(super) is_concurrent: bool,
}

/// Counts a request as in flight until it is dropped.
pub(super) struct RequestGuard(Arc<ConnectionActivity>);

impl Drop for RequestGuard {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.request_count -= 1;
        state.restart_wait();
    }
}

/// A response body that reports the progress of its transmission.
pub(super) struct TrackedBody {
    pub(super) body: ResponseBody,
    pub(super) guard: RequestGuard,
}

impl Body for TrackedBody {
    type Data = TrackedChunk;
    type Error = <ResponseBody as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<TrackedChunk>, Self::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        frame.map_ok(|frame| frame.map_data(|bytes| TrackedChunk::new(bytes, &self.guard.0)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A chunk of a response. hyper advances it as the peer reads, so a stall shows here whether its
/// cause is a full socket buffer or HTTP/2 flow control.
pub(super) struct TrackedChunk {
    bytes: Bytes,
    activity: Arc<ConnectionActivity>,
}

impl TrackedChunk {
    fn new(bytes: Bytes, activity: &Arc<ConnectionActivity>) -> Self {
        let mut state = activity.0.lock();
        state.restart_wait();
        state.unwritten_chunk_count += 1;
        Self { bytes, activity: Arc::clone(activity) }
    }
}

impl Buf for TrackedChunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        // The drop records the last write.
        if count > 0 && !self.bytes.is_empty() {
            self.activity.0.lock().wait_started_at = Instant::now();
        }
    }
}

impl Drop for TrackedChunk {
    fn drop(&mut self) {
        let mut state = self.activity.0.lock();
        state.unwritten_chunk_count -= 1;
        state.wait_started_at = Instant::now();
    }
}
