//! The global allocator.

use std::time::Duration;

const RELEASE_INTERVAL: Duration = Duration::from_secs(1);

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Returns the current thread's freed memory to the kernel. mimalloc does that only while it allocates
/// or frees whole pages, so an idle process would keep the memory of its last burst.
pub(crate) async fn release_memory_periodically() {
    loop {
        tokio::time::sleep(RELEASE_INTERVAL).await;
        mimalloc::collect(false);
    }
}
