//! Accounts for the bytes of the messages in flight.
//!
//! A request that does not fit is refused. A result waits, because its call has run. Results that
//! are partly read could fill the budget and then wait for each other, so two permits guarantee
//! progress: one result of each principal may exceed that principal's share, and one of those may
//! exceed the budget.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

use crate::deadline::CallDeadline;
use crate::error::{CapacityLimit, UpstreamError};

/// Messages of up to this many bytes need no reservation: the limits on calls and uploads bound
/// them.
pub const SMALL_MESSAGE_BYTES: usize = 64 * 1024;
/// The limit divided by this is what a principal gets even when the budget is exhausted.
const GUARANTEE_DIVISOR: usize = 256;
/// The limit divided by this is what a principal's results without a permit may use.
const RESULT_DIVISOR: usize = 8;
/// A release wakes only one waiting result, so the others try again at this interval.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// The bytes that all principals may have in flight.
pub struct MemoryBudget {
    limit: usize,
    used_bytes: AtomicUsize,
    /// Its permit gives [`ReservationTier::OverLimit`].
    queue: WaitQueue,
}

/// One principal's part of a [`MemoryBudget`].
pub struct MemoryShare {
    budget: Arc<MemoryBudget>,
    usage: Mutex<ShareUsage>,
    /// Its permit gives [`ReservationTier::Priority`].
    queue: WaitQueue,
}

#[derive(Clone, Copy, Default)]
struct ShareUsage {
    total_bytes: usize,
    /// The bytes of the reservations in [`ReservationTier::Result`].
    result_bytes: usize,
}

/// The results that wait for released memory, or for the one permit to exceed a limit.
struct WaitQueue {
    semaphore: Semaphore,
    released: Notify,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum ReservationTier {
    #[default]
    Request,
    Result,
    /// A result that holds its share's permit, and is limited only by the budget.
    Priority,
    /// A result that also holds the budget's permit, and has no limit.
    OverLimit,
}

/// The bytes of one message, released on drop. The default has no budget, and always grows.
#[derive(Default)]
pub struct MemoryReservation {
    share: Option<Arc<MemoryShare>>,
    byte_count: usize,
    tier: ReservationTier,
}

/// The reservation of a result that is being read, and the deadline of its call.
pub struct ResultMemory<'a> {
    pub(crate) reservation: &'a mut MemoryReservation,
    pub(crate) deadline: Option<&'a CallDeadline>,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used_bytes: AtomicUsize::new(0), queue: WaitQueue::new() })
    }

    pub fn get_used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    /// Returns whether a principal that holds `share_bytes` leaves at least as many bytes free.
    fn is_within_fair_share(&self, share_bytes: usize, used_bytes: usize) -> bool {
        share_bytes.saturating_add(used_bytes) <= self.limit
    }

    fn is_within_guarantee(&self, byte_count: usize) -> bool {
        byte_count <= self.limit / GUARANTEE_DIVISOR
    }

    /// Returns whether a reservation of `size` in `tier` may lead to `usage` and `used_bytes`.
    fn can_admit(
        &self,
        tier: ReservationTier,
        size: usize,
        usage: ShareUsage,
        used_bytes: usize,
    ) -> bool {
        let is_within_fair_share = self.is_within_fair_share(usage.total_bytes, used_bytes);
        match tier {
            // A principal's only message may exceed its share, or the largest could never arrive.
            ReservationTier::Request => {
                is_within_fair_share
                    || self.is_within_guarantee(usage.total_bytes)
                    || (usage.total_bytes == size && used_bytes <= self.limit)
            }
            ReservationTier::Result => {
                (is_within_fair_share && usage.result_bytes <= self.limit / RESULT_DIVISOR)
                    || self.is_within_guarantee(usage.result_bytes)
            }
            ReservationTier::Priority => used_bytes <= self.limit || self.is_within_guarantee(size),
            ReservationTier::OverLimit => true,
        }
    }
}

impl MemoryShare {
    pub fn new(budget: Arc<MemoryBudget>) -> Arc<Self> {
        Arc::new(Self { budget, usage: Mutex::default(), queue: WaitQueue::new() })
    }

    /// Returns a new share of the same budget.
    pub(crate) fn create_sibling(&self) -> Arc<Self> {
        Self::new(Arc::clone(&self.budget))
    }
}

impl WaitQueue {
    fn new() -> Self {
        Self { semaphore: Semaphore::new(1), released: Notify::new() }
    }
}

impl MemoryReservation {
    /// Returns an empty reservation against `share`.
    pub fn new(share: Arc<MemoryShare>) -> Self {
        Self { share: Some(share), byte_count: 0, tier: ReservationTier::Request }
    }

    pub fn is_empty(&self) -> bool {
        self.byte_count == 0
    }

    pub(crate) fn share(&self) -> Option<&Arc<MemoryShare>> {
        self.share.as_ref()
    }

    /// Reserves `size` bytes for a message whose call has not run or can be repeated, or else refuses it.
    pub fn try_grow(&mut self, size: usize) -> Result<(), UpstreamError> {
        let is_covered = size <= self.byte_count.max(SMALL_MESSAGE_BYTES);
        if is_covered || self.try_update_usage(size, ReservationTier::Request) {
            Ok(())
        } else {
            Err(UpstreamError::Overloaded(CapacityLimit::BytesInFlight))
        }
    }

    /// As [`Self::try_grow`], for `copy_count` copies of a request of `size` bytes. The copies
    /// never put a single request over the limit.
    pub fn try_grow_request(
        &mut self,
        size: usize,
        copy_count: usize,
    ) -> Result<(), UpstreamError> {
        let Some(share) = self.share.as_ref().filter(|_| size > SMALL_MESSAGE_BYTES) else {
            return Ok(());
        };
        let max_bytes = share.budget.limit.max(size);
        self.try_grow(size.saturating_mul(copy_count).min(max_bytes))
    }

    /// Covers `size` bytes that are in memory already, even if they exceed the share or the budget.
    pub fn resize(&mut self, size: usize) {
        if size > SMALL_MESSAGE_BYTES {
            self.force_usage_update(size, self.tier);
        } else if self.byte_count > 0 || self.tier > ReservationTier::Result {
            self.force_usage_update(0, ReservationTier::Request);
        }
    }

    /// Reserves `size` bytes for a result, and returns whether they fit. A small `size` means that
    /// a new message has begun, and releases the previous one.
    pub(crate) fn try_reserve_result(&mut self, size: usize) -> bool {
        if size <= SMALL_MESSAGE_BYTES {
            self.resize(0);
            return true;
        }
        size <= self.byte_count
            || self.try_update_usage(size, self.tier.max(ReservationTier::Result))
    }

    /// Waits until `size` bytes are reserved for a result. This is cancel safe.
    pub async fn reserve_result(&mut self, size: usize) {
        while !self.try_reserve_result(size) {
            let Some(share) = self.share.clone() else { return };
            let (queue, next_tier) = if self.tier < ReservationTier::Priority {
                (&share.queue, ReservationTier::Priority)
            } else {
                (&share.budget.queue, ReservationTier::OverLimit)
            };
            let mut acquisition = pin!(queue.semaphore.acquire());
            loop {
                tokio::select! {
                    biased;
                    Ok(permit) = &mut acquisition => {
                        // Leaving the tier returns the permit.
                        permit.forget();
                        self.force_usage_update(self.byte_count, next_tier);
                        break;
                    }
                    _ = timeout(RETRY_INTERVAL, queue.released.notified()) => {}
                }
                if self.try_reserve_result(size) {
                    // The released memory may suffice for the next result too.
                    return queue.released.notify_one();
                }
            }
        }
    }

    /// Returns the permits of a complete result, unless it then exceeds its principal's share.
    ///
    /// A result that holds a permit must not wait for a second result, which may need that permit.
    pub fn try_release_permits(&mut self) -> bool {
        self.tier <= ReservationTier::Result
            || self.try_update_usage(self.byte_count, ReservationTier::Request)
    }

    /// Moves the bytes of a result to `share`, whatever its limits.
    pub(crate) fn move_to_share(&mut self, share: Arc<MemoryShare>) {
        let mut moved = Self::new(share);
        moved.force_usage_update(self.byte_count, ReservationTier::Result);
        *self = moved;
    }

    /// Charges a complete result to `owner`. While the budget is exceeded it keeps its share and its
    /// permits, since releasing them would admit further results without bound.
    pub(crate) fn assign_owner(&mut self, owner: &Arc<MemoryShare>) {
        let is_owned = self.share.as_ref().is_some_and(|share| Arc::ptr_eq(share, owner));
        if !is_owned && owner.budget.get_used_bytes() <= owner.budget.limit {
            self.move_to_share(Arc::clone(owner));
        }
    }

    fn try_update_usage(&mut self, size: usize, tier: ReservationTier) -> bool {
        self.update_usage_if(size, tier, |budget, usage, used_bytes| {
            budget.can_admit(tier, size, usage, used_bytes)
        })
    }

    fn force_usage_update(&mut self, size: usize, tier: ReservationTier) {
        self.update_usage_if(size, tier, |_, _, _| true);
    }

    /// Sets the size and the tier, if `is_allowed` accepts the resulting usage of the share and of
    /// the budget.
    fn update_usage_if(
        &mut self,
        size: usize,
        tier: ReservationTier,
        is_allowed: impl Fn(&MemoryBudget, ShareUsage, usize) -> bool,
    ) -> bool {
        let Some(share) = &self.share else { return true };
        let (budget, old_size, old_tier) = (&*share.budget, self.byte_count, self.tier);
        let count_result = |size, tier| if tier == ReservationTier::Result { size } else { 0 };
        let (old_result_size, result_size) =
            (count_result(old_size, old_tier), count_result(size, tier));
        {
            let mut usage = share.usage.lock();
            let new_usage = ShareUsage {
                total_bytes: usage.total_bytes - old_size + size,
                result_bytes: usage.result_bytes - old_result_size + result_size,
            };
            let update_total = |used_bytes: usize| {
                Some(used_bytes - old_size + size)
                    .filter(|used_bytes| is_allowed(budget, new_usage, *used_bytes))
            };
            if budget.used_bytes.try_update(Relaxed, Relaxed, update_total).is_err() {
                return false;
            }
            *usage = new_usage;
        }
        for (queue, permit_tier) in
            [(&budget.queue, ReservationTier::OverLimit), (&share.queue, ReservationTier::Priority)]
        {
            if old_tier >= permit_tier && tier < permit_tier {
                queue.semaphore.add_permits(1);
            }
            if size < old_size || result_size < old_result_size {
                queue.released.notify_one();
            }
        }
        (self.byte_count, self.tier) = (size, tier);
        true
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl<'a> ResultMemory<'a> {
    /// Returns the memory of a read that has no [`CallDeadline`].
    pub(crate) fn from_reservation(reservation: &'a mut MemoryReservation) -> Self {
        Self { reservation, deadline: None }
    }

    /// Waits until `size` bytes are reserved. The call does not time out meanwhile, since the
    /// upstream is not what delays it. This is cancel safe.
    pub(crate) async fn reserve_bytes(&mut self, size: usize) {
        if !self.reservation.try_reserve_result(size) {
            let _pause = self.deadline.map(CallDeadline::pause_timeout);
            Box::pin(self.reservation.reserve_result(size)).await;
        }
    }
}

#[cfg(test)]
mod tests;
