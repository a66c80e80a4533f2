//! Rate limits: fixed-window counters in memory, or in a backend that processes share.

mod backend;
mod batched;
mod blocks;
mod enforcer;
mod limiter;
mod memory;
mod names;
mod store_backend;
mod windows;

pub use backend::{
    AcquireRequest, AcquireResult, CountedCall, CountedWindow, CounterBackend, ReleasedUnits,
};
pub use batched::BatchedRateLimiter;
pub use enforcer::RateLimitEnforcer;
pub(crate) use enforcer::{RateLimitCheck, RateLimitReservation};
pub use limiter::{
    AcquiredUnits, Counter, CounterError, CounterKey, CounterUsage, ExhaustedLimit, RateLimitError,
    RateLimiter,
};
pub use memory::MemoryRateLimiter;
pub use names::{CounterName, Namespace, NamespaceLengthError};
pub use store_backend::StoreBackend;
