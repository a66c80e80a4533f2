//! Reads the memory limits of this process, and how much of each is in use.
//!
//! The figures come from Linux's `/proc` and cgroup files. Other systems report no limit.

mod cgroup;

use std::path::Path;
use std::{fmt, fs};

use rustix::process::{Resource, getrlimit};

/// The bounds on the part of a limit that [`read_usable_bytes`] withholds.
const MIN_HEADROOM_BYTES: u64 = 16 << 20;
const MAX_HEADROOM_BYTES: u64 = 64 << 20;

/// What imposes a [`MemoryLimit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitSource {
    PhysicalMemory,
    Cgroup,
    /// `RLIMIT_AS`.
    AddressSpace,
    /// `RLIMIT_DATA`.
    DataSegment,
}

impl fmt::Display for LimitSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PhysicalMemory => "the physical memory",
            Self::Cgroup => "the cgroup's memory limit",
            Self::AddressSpace => "the address space limit (`ulimit -v`)",
            Self::DataSegment => "the data segment limit (`ulimit -d`)",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimit {
    pub source: LimitSource,
    pub limit_bytes: u64,
    /// The part of the limit that is unused, or that the kernel can reclaim.
    pub available_bytes: u64,
}

impl MemoryLimit {
    fn from_usage(source: LimitSource, limit_bytes: u64, used_bytes: u64) -> Self {
        Self { source, limit_bytes, available_bytes: limit_bytes.saturating_sub(used_bytes) }
    }

    fn get_usable_bytes(self) -> u64 {
        let headroom_bytes = (self.limit_bytes / 16).clamp(MIN_HEADROOM_BYTES, MAX_HEADROOM_BYTES);
        self.available_bytes.saturating_sub(headroom_bytes)
    }
}

impl fmt::Display for MemoryLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {} MiB", self.source, self.limit_bytes >> 20)
    }
}

/// Returns the bytes that this process and its children may use together: the lowest of the
/// physical memory and the limits of its cgroups.
pub fn read_total_memory() -> Option<u64> {
    read_shared_limits().map(|limit| limit.limit_bytes).min()
}

/// Returns the limit that leaves this process the fewest available bytes.
pub fn read_strictest_limit() -> Option<MemoryLimit> {
    read_shared_limits().chain(read_resource_limits()).min_by_key(|limit| limit.available_bytes)
}

/// Returns the bytes that one large task may allocate. The remainder of the strictest limit is left
/// to the rest of the process. It first calls [`release_freed_memory`].
pub fn read_usable_bytes() -> usize {
    release_freed_memory();
    let limit = read_strictest_limit();
    limit.and_then(|limit| limit.get_usable_bytes().try_into().ok()).unwrap_or(usize::MAX)
}

/// Returns freed memory to the kernel. The allocator would hold that for a second, and not use it
/// for blocks of other sizes, which adds half to the peak of loading a policy.
pub fn release_freed_memory() {
    mimalloc::collect(true);
}

/// Returns the limits that this process shares with its children.
fn read_shared_limits() -> impl Iterator<Item = MemoryLimit> {
    let physical_memory =
        read_file(Path::new("/proc/meminfo")).and_then(|meminfo| parse_physical_memory(&meminfo));
    cgroup::read_limits(read_file).into_iter().chain(physical_memory)
}

fn parse_physical_memory(meminfo: &str) -> Option<MemoryLimit> {
    let free_swap_kib = parse_field(meminfo, "SwapFree:").unwrap_or_default();
    Some(MemoryLimit {
        source: LimitSource::PhysicalMemory,
        limit_bytes: parse_field(meminfo, "MemTotal:")? << 10,
        available_bytes: (parse_field(meminfo, "MemAvailable:")? + free_swap_kib) << 10,
    })
}

fn read_resource_limits() -> impl Iterator<Item = MemoryLimit> {
    [(LimitSource::AddressSpace, Resource::As), (LimitSource::DataSegment, Resource::Data)]
        .into_iter()
        .filter_map(|(source, resource)| {
            let limit_bytes = getrlimit(resource).current?;
            let status = read_file(Path::new("/proc/self/status"))?;
            Some(MemoryLimit::from_usage(source, limit_bytes, parse_usage(&status, source)?))
        })
}

/// Returns the bytes that the process uses of a resource limit, which counts mapped memory.
///
/// The allocator maps large arenas in advance and can still use them, so the mapped size is only an
/// upper bound. The resident size omits alignment, spare capacity and stacks, so it gets a margin.
fn parse_usage(status: &str, source: LimitSource) -> Option<u64> {
    const UNTOUCHED_BASE_KIB: u64 = 32 << 10;
    let (mapped_kib, resident_kib) =
        (parse_field(status, "VmData:")?, parse_field(status, "RssAnon:")?);
    let mut used_kib = mapped_kib.min(UNTOUCHED_BASE_KIB + resident_kib + resident_kib / 2);
    if source == LimitSource::AddressSpace {
        used_kib += parse_field(status, "VmSize:")?.saturating_sub(mapped_kib);
    }
    Some(used_kib << 10)
}

fn read_file(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok()
}

/// Returns the number that follows `name` at the start of a line of `text`.
fn parse_field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_swap_is_available_but_not_part_of_the_physical_memory() {
        let meminfo = "MemTotal:  4096 kB\nMemFree: 1 kB\nMemAvailable: 1024 kB\nSwapFree: 1024 kB";
        let expected = MemoryLimit::from_usage(LimitSource::PhysicalMemory, 4 << 20, 2 << 20);
        assert_eq!(parse_physical_memory(meminfo), Some(expected));
        assert_eq!(parse_physical_memory("MemTotal: 4096 kB"), None);
    }

    #[test]
    fn usage_is_the_lower_of_the_mapped_size_and_the_resident_size_with_a_margin() {
        let status = "VmSize:\t 104448 kB\nRssAnon:\t 2048 kB\nVmData:\t 102400 kB\n";
        assert_eq!(parse_usage(status, LimitSource::AddressSpace), Some(37 << 20));
        assert_eq!(parse_usage(status, LimitSource::DataSegment), Some(35 << 20));
        let status = status.replace("2048", "92160");
        assert_eq!(parse_usage(&status, LimitSource::DataSegment), Some(100 << 20));
    }
}
