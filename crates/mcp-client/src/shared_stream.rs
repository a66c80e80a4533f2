//! Applies the memory budget to a stream that carries the results of several calls, such as a
//! process's stdout.
//!
//! A message's id may be at its end, so its principal is unknown while it is read. Unless all
//! waiting calls have one principal, it is charged to a share of the stream's own, and then moves
//! to its owner. So one principal's results never use up another's share.

use std::sync::Arc;
use std::time::Duration;

use mcpizer_protocol::framing::MessageFrame;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::memory::{MemoryReservation, MemoryShare, SMALL_MESSAGE_BYTES};
use crate::transport::ChannelInbox;

/// How often a paused stream extends its calls' timeouts, the shortest of which is one second.
const PAUSE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct SharedStreamReceiver {
    inbox: ChannelInbox,
    /// Covers the message that is being read.
    reservation: MemoryReservation,
    stream_share: Option<Arc<MemoryShare>>,
    /// Cancelled when the stream is about to be closed. Its remaining messages then wait for nothing.
    drain_token: CancellationToken,
}

impl SharedStreamReceiver {
    pub(crate) fn new(inbox: ChannelInbox) -> Self {
        let (reservation, drain_token) = Default::default();
        Self { inbox, reservation, stream_share: None, drain_token }
    }

    pub(crate) fn get_drain_token(&self) -> CancellationToken {
        self.drain_token.clone()
    }

    /// Waits until there is memory for a message that has reached `size` bytes.
    pub(crate) async fn reserve_bytes(&mut self, size: usize) {
        if size > SMALL_MESSAGE_BYTES && self.reservation.is_empty() {
            self.reservation = select_share(&self.inbox, &mut self.stream_share)
                .map_or_default(MemoryReservation::new);
        }
        if !self.reservation.try_reserve_result(size) {
            Box::pin(self.wait_for_memory(size)).await;
        }
    }

    pub(crate) async fn deliver_frame(&mut self, frame: MessageFrame) {
        self.reserve_bytes(frame.get_buffered_len()).await;
        self.inbox.deliver_frame(frame, std::mem::take(&mut self.reservation));
    }

    async fn wait_for_memory(&mut self, size: usize) {
        let Self { inbox, reservation, stream_share, drain_token } = self;
        while let Some(share) = reservation.share().cloned() {
            let other_share = async {
                loop {
                    inbox.report_pause();
                    sleep(PAUSE_CHECK_INTERVAL).await;
                    if let Some(selected) = select_share(inbox, stream_share)
                        && !Arc::ptr_eq(&selected, &share)
                    {
                        return selected;
                    }
                }
            };
            tokio::select! {
                biased;
                () = reservation.reserve_result(size) => break,
                () = drain_token.cancelled() => {
                    reservation.resize(size);
                    break;
                }
                other_share = other_share => reservation.move_to_share(other_share),
            }
        }
        inbox.report_pause();
    }
}

/// Returns the share of the waiting calls if they all have the same, and otherwise `stream_share`.
fn select_share(
    inbox: &ChannelInbox,
    stream_share: &mut Option<Arc<MemoryShare>>,
) -> Option<Arc<MemoryShare>> {
    let shares = inbox.list_memory_shares();
    let first = shares.first()?;
    Some(Arc::clone(if shares.iter().all(|share| Arc::ptr_eq(share, first)) {
        first
    } else {
        stream_share.get_or_insert_with(|| first.create_sibling())
    }))
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use tokio::time::timeout;

    use super::*;
    use crate::error::UpstreamError;
    use crate::memory::MemoryBudget;
    use crate::transport::ChannelListener;

    const MIB: usize = 1 << 20;

    /// Two principals wait. Every message belongs to the first, whose client reads nothing.
    struct MockSession {
        shares: [Arc<MemoryShare>; 2],
        unread_results: Mutex<Vec<MemoryReservation>>,
    }

    impl ChannelListener for MockSession {
        fn handle_frame(&self, _: MessageFrame, mut reservation: MemoryReservation) {
            reservation.assign_owner(&self.shares[0]);
            self.unread_results.lock().push(reservation);
        }

        fn list_memory_shares(&self) -> Vec<Arc<MemoryShare>> {
            self.shares.to_vec()
        }

        fn handle_pause(&self) {}

        fn handle_stderr_line(&self, _: &str) {}

        fn handle_close(&self, _: &UpstreamError) {}

        fn handle_session_loss(&self) {}
    }

    #[tokio::test(start_paused = true)]
    async fn paused_stream_leaves_other_shares_free_and_loses_nothing_when_drained() {
        let budget = MemoryBudget::new(32 * MIB);
        let shares = [(); 2].map(|()| MemoryShare::new(Arc::clone(&budget)));
        let session = Arc::new(MockSession { shares, unread_results: Mutex::default() });
        let listener: Arc<dyn ChannelListener> = session.clone();
        let mut receiver = SharedStreamReceiver::new(ChannelInbox::new(Arc::downgrade(&listener)));
        let drain_token = receiver.get_drain_token();
        let mut delivery = Box::pin(async {
            for _ in 0..6 {
                receiver.deliver_frame(MessageFrame::Complete(vec![0; 7 * MIB])).await;
            }
        });
        assert!(timeout(Duration::from_secs(5), &mut delivery).await.is_err());
        assert_eq!(session.unread_results.lock().len(), 5);
        assert!(MemoryReservation::new(Arc::clone(&session.shares[1])).try_reserve_result(100_000));

        drain_token.cancel();
        timeout(Duration::from_secs(5), delivery).await.unwrap();
        assert_eq!(budget.get_used_bytes(), 6 * 7 * MIB);
    }
}
