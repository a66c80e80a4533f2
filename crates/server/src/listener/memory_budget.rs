//! The process-wide memory budget for unfinished requests of unauthenticated clients.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The bytes of each request that are not counted, so that an exhausted budget blocks no
/// ordinary request.
const EXEMPT_SIZE: usize = 8 * 1024;
const BUDGET_SIZE: usize = 16 << 20;

static RESERVED_SIZE: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug, thiserror::Error)]
#[error("the memory budget of 16 MiB for unfinished requests is exhausted")]
pub(crate) struct BudgetExceeded;

/// One unfinished request's part of the budget, which is released on drop.
#[derive(Default)]
pub(crate) struct BudgetReservation {
    reserved_size: usize,
    overhead_size: usize,
}

impl BudgetReservation {
    /// Creates an empty reservation. A request that `is_concurrent` with others on its connection
    /// gets no exemption and is also charged for its task, so HTTP/2 streams cannot multiply the
    /// exempt bytes.
    pub(crate) fn new(is_concurrent: bool) -> Self {
        Self { reserved_size: 0, overhead_size: if is_concurrent { 2 * EXEMPT_SIZE } else { 0 } }
    }

    /// Grows the reservation to cover a request that has reached `request_size` bytes.
    pub(crate) fn grow_to(&mut self, request_size: usize) -> Result<(), BudgetExceeded> {
        let increment =
            (request_size + self.overhead_size).saturating_sub(EXEMPT_SIZE + self.reserved_size);
        if increment > 0 {
            let add = |total: usize| Some(total + increment).filter(|total| *total <= BUDGET_SIZE);
            RESERVED_SIZE.try_update(Relaxed, Relaxed, add).map_err(|_| BudgetExceeded)?;
            self.reserved_size += increment;
        }
        Ok(())
    }
}

impl Drop for BudgetReservation {
    fn drop(&mut self) {
        if self.reserved_size > 0 {
            RESERVED_SIZE.fetch_sub(self.reserved_size, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exhausted_budget_admits_only_small_requests_that_are_not_concurrent() {
        let mut large = BudgetReservation::new(false);
        large.grow_to(EXEMPT_SIZE + BUDGET_SIZE).unwrap();
        assert!(BudgetReservation::new(false).grow_to(EXEMPT_SIZE).is_ok());
        assert!(BudgetReservation::new(false).grow_to(EXEMPT_SIZE + 1).is_err());
        assert!(BudgetReservation::new(true).grow_to(0).is_err());
        drop(large);
        assert!(BudgetReservation::new(true).grow_to(EXEMPT_SIZE).is_ok());
    }
}
