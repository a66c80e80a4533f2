//! The unread events of one request.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use mcpizer_protocol::message::RpcOutcome;
use mcpizer_protocol::{Id, InputRequest, Object};
use parking_lot::Mutex;

use crate::error::UpstreamError;
use crate::memory::MemoryReservation;
use crate::notification::NotificationKind;

/// Beyond this size, notifications are dropped: a slow caller must not stall a shared session.
const MAX_UNREAD_BYTES: usize = 4 << 20;
/// The size that is counted for an empty message.
const EVENT_OVERHEAD_BYTES: usize = 256;

/// A message or an error that concerns one request.
pub(crate) enum UpstreamEvent {
    Notification(NotificationKind, Object),
    InputRequest(Id, InputRequest),
    Response(RpcOutcome),
    Error(UpstreamError),
}

/// A bounded queue of events, with a single reader.
#[derive(Default)]
pub(crate) struct Mailbox(Mutex<EventQueue>);

#[derive(Default)]
struct EventQueue {
    events: VecDeque<UpstreamEvent>,
    byte_count: usize,
    reader: Option<Waker>,
    /// Covers a large response that has arrived on a shared stream.
    response_reservation: MemoryReservation,
    /// Whether the shared stream has waited for memory since the reader last woke.
    was_stream_paused: bool,
}

/// Why [`Mailbox::wait_for_event`] has resolved.
#[derive(PartialEq, Eq)]
pub(crate) enum WakeCause {
    Event,
    /// The stream on which the response is expected waits for memory.
    StreamPause,
}

impl Mailbox {
    /// Queues `event`, and returns whether it fit. A response or an error always fits.
    pub(crate) fn try_push(&self, event: UpstreamEvent) -> bool {
        let mut queue = self.0.lock();
        let size = event.estimate_size();
        if size > 0 && queue.byte_count > MAX_UNREAD_BYTES {
            return false;
        }
        queue.byte_count += size;
        queue.events.push_back(event);
        queue.reader.take().into_iter().for_each(Waker::wake);
        true
    }

    pub(crate) fn pop(&self) -> Option<UpstreamEvent> {
        let mut queue = self.0.lock();
        let event = queue.events.pop_front()?;
        queue.byte_count -= event.estimate_size();
        Some(event)
    }

    pub(crate) fn set_reservation(&self, reservation: MemoryReservation) {
        self.0.lock().response_reservation = reservation;
    }

    pub(crate) fn take_reservation(&self) -> MemoryReservation {
        std::mem::take(&mut self.0.lock().response_reservation)
    }

    pub(crate) fn report_pause(&self) {
        let mut queue = self.0.lock();
        queue.was_stream_paused = true;
        queue.reader.take().into_iter().for_each(Waker::wake);
    }

    /// Resolves once the mailbox is not empty, or after [`Self::report_pause`].
    pub(crate) fn wait_for_event(&self) -> impl Future<Output = WakeCause> {
        poll_fn(|context| {
            let mut queue = self.0.lock();
            if !queue.events.is_empty() {
                return Poll::Ready(WakeCause::Event);
            }
            if std::mem::take(&mut queue.was_stream_paused) {
                return Poll::Ready(WakeCause::StreamPause);
            }
            queue.reader.get_or_insert_with(|| context.waker().clone()).clone_from(context.waker());
            Poll::Pending
        })
    }
}

impl UpstreamEvent {
    fn estimate_size(&self) -> usize {
        match self {
            // Updates are redundant, and a thousand subscriptions may be unread at once, so few are
            // queued.
            Self::Notification(NotificationKind::ResourceUpdated, params) => {
                params.source().len().max(MAX_UNREAD_BYTES / 32)
            }
            Self::Notification(_, params) | Self::InputRequest(_, InputRequest { params, .. }) => {
                EVENT_OVERHEAD_BYTES + params.source().len()
            }
            Self::Response(_) | Self::Error(_) => 0,
        }
    }
}
