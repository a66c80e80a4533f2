//! The per-principal limits on concurrency and memory, which prevent one principal from starving
//! the others.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mcpizer_mcp_client::{
    CapacityLimit, MemoryBudget, MemoryReservation, MemoryShare, UpstreamError,
};

use crate::principal_map::PrincipalMap;

/// A lower bound for the limit on uploads, so that the request that cancels a call is accepted.
const MIN_UPLOAD_LIMIT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResourceLimits {
    /// The open calls of one principal. Its subscriptions have a separate limit of the same size.
    pub max_open_calls: usize,
    /// The notification streams of one principal.
    pub max_streams: usize,
    /// The requests and results of all principals, with their copies.
    pub max_bytes_in_flight: usize,
    /// The receipts, drafts and approvals of one principal.
    pub max_stored_bytes: u64,
    /// How long the result of a call with an idempotency key is stored. `None` is for ever.
    pub result_retention: Option<std::time::Duration>,
}

/// The [`PrincipalLimiter`] of each active principal.
pub(crate) struct PrincipalLimiters {
    limits: ResourceLimits,
    budget: Arc<MemoryBudget>,
    limiters: PrincipalMap<PrincipalLimiter>,
}

/// Counts the resources that one principal holds.
#[derive(Clone)]
pub struct PrincipalLimiter(Arc<PrincipalUsage>);

struct PrincipalUsage {
    limits: ResourceLimits,
    permit_counts: [AtomicUsize; 4],
    memory_share: Arc<MemoryShare>,
}

#[derive(Clone, Copy)]
pub enum LimitedResource {
    Call,
    Stream,
    Subscription,
    /// A request whose body has not fully arrived. It is not a call yet.
    Upload,
}

/// One unit of a [`LimitedResource`], released on drop.
pub struct ConcurrencyPermit(PrincipalLimiter, LimitedResource);

impl PrincipalLimiters {
    pub(crate) fn new(limits: ResourceLimits) -> Self {
        Self {
            limits,
            budget: MemoryBudget::new(limits.max_bytes_in_flight),
            limiters: PrincipalMap::default(),
        }
    }

    pub(crate) fn get_limiter(&self, principal_id: &str) -> PrincipalLimiter {
        let mut limiters = self.limiters.lock_shard(principal_id);
        if let Some(limiter) = limiters.get(principal_id) {
            return limiter.clone();
        }
        let limiter = PrincipalLimiter(Arc::new(PrincipalUsage {
            limits: self.limits,
            permit_counts: Default::default(),
            memory_share: MemoryShare::new(Arc::clone(&self.budget)),
        }));
        limiters.insert(principal_id.into(), limiter.clone());
        limiter
    }

    pub(crate) fn count_in_use(&self, resource: LimitedResource) -> usize {
        self.limiters.sum_values(|limiter| limiter.get_counter(resource).load(Relaxed))
    }

    pub(crate) fn get_bytes_in_flight(&self) -> usize {
        self.budget.get_used_bytes()
    }

    /// Removes the limiters that no caller, permit or reservation refers to.
    pub(crate) fn evict_idle(&self) {
        self.limiters.retain(|PrincipalLimiter(usage)| {
            Arc::strong_count(usage) > 1 || Arc::strong_count(&usage.memory_share) > 1
        });
    }
}

impl PrincipalLimiter {
    /// Returns a permit for one more `resource`, or [`UpstreamError::Overloaded`] at its limit.
    pub fn try_acquire(
        &self,
        resource: LimitedResource,
    ) -> Result<ConcurrencyPermit, UpstreamError> {
        let ResourceLimits { max_open_calls, max_streams, .. } = self.0.limits;
        let (limit, limit_kind) = match resource {
            LimitedResource::Call => (max_open_calls, CapacityLimit::OpenCalls),
            LimitedResource::Stream => (max_streams, CapacityLimit::OpenStreams),
            LimitedResource::Subscription => (max_open_calls, CapacityLimit::Subscriptions),
            LimitedResource::Upload => {
                (max_open_calls.max(MIN_UPLOAD_LIMIT), CapacityLimit::Uploads)
            }
        };
        let previous_count = self.get_counter(resource).fetch_add(1, Relaxed);
        let permit = ConcurrencyPermit(self.clone(), resource);
        if previous_count < limit { Ok(permit) } else { Err(UpstreamError::Overloaded(limit_kind)) }
    }

    /// Returns an empty reservation for one message.
    pub fn reserve_memory(&self) -> MemoryReservation {
        MemoryReservation::new(Arc::clone(&self.0.memory_share))
    }

    fn get_counter(&self, resource: LimitedResource) -> &AtomicUsize {
        let [calls, streams, subscriptions, uploads] = &self.0.permit_counts;
        match resource {
            LimitedResource::Call => calls,
            LimitedResource::Stream => streams,
            LimitedResource::Subscription => subscriptions,
            LimitedResource::Upload => uploads,
        }
    }
}

impl Drop for ConcurrencyPermit {
    fn drop(&mut self) {
        self.0.get_counter(self.1).fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn create_limiters() -> PrincipalLimiters {
        PrincipalLimiters::new(ResourceLimits {
            max_open_calls: 1,
            max_streams: 1,
            max_bytes_in_flight: 8 * MIB,
            max_stored_bytes: 0,
            result_retention: None,
        })
    }

    fn try_reserve(limiter: &PrincipalLimiter, size: usize) -> Option<MemoryReservation> {
        let mut reservation = limiter.reserve_memory();
        reservation.try_grow(size).ok().map(|()| reservation)
    }

    #[test]
    fn permit_counts_for_one_principal_until_it_is_dropped() {
        let limiters = create_limiters();
        let acquire_call = |id| limiters.get_limiter(id).try_acquire(LimitedResource::Call);
        let permit = acquire_call("a").unwrap();
        limiters.evict_idle();
        assert!(acquire_call("a").is_err());
        assert!(acquire_call("b").is_ok());
        drop(permit);
        assert!(acquire_call("a").is_ok());
    }

    #[test]
    fn reservation_counts_for_its_principal_after_an_eviction() {
        let limiters = create_limiters();
        let reservation = try_reserve(&limiters.get_limiter("a"), 4 * MIB).unwrap();
        limiters.evict_idle();
        assert!(try_reserve(&limiters.get_limiter("a"), MIB).is_none());
        assert!(try_reserve(&limiters.get_limiter("b"), MIB).is_some());
        drop(reservation);
        assert_eq!(limiters.get_bytes_in_flight(), 0);
    }
}
