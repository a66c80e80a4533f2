//! The limit on the processes of one stdio upstream.

use std::sync::LazyLock;

use mcpizer_policy_engine::Upstream;

/// The memory that the default assumes for a process.
const BYTES_PER_PROCESS: u64 = 128 << 20;
/// The memory that the default leaves to the gateway, for its messages and connections.
const GATEWAY_BYTES: u64 = 1 << 30;
const MIN_DEFAULT: u64 = 4;
const MAX_DEFAULT: u64 = 1024;
/// The default on a system that does not report its memory.
const FALLBACK_DEFAULT: u64 = 32;

/// Computed once, since a different limit would make a reload restart the processes.
static DEFAULT_MAX_PROCESSES: LazyLock<u64> = LazyLock::new(|| {
    mcpizer_memory::read_total_memory().map_or(FALLBACK_DEFAULT, |total_bytes| {
        (total_bytes.saturating_sub(GATEWAY_BYTES) / BYTES_PER_PROCESS)
            .clamp(MIN_DEFAULT, MAX_DEFAULT)
    })
});

/// Returns the `maxProcesses` of `upstream`, or the default for this process's memory limit.
pub fn resolve_max_processes(upstream: &Upstream) -> u64 {
    upstream.max_processes.as_ref().map_or_else(|| *DEFAULT_MAX_PROCESSES, |limit| limit.value)
}
