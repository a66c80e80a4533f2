//! The supervisor's descendants, as `/proc` lists them.

use std::fs;

use rustix::process::Pid;

use crate::SandboxError;

/// Fails if the kernel does not list children, without which no memory can be measured.
pub(super) fn check_support() -> Result<(), SandboxError> {
    fs::metadata("/proc/thread-self/children").map(drop).map_err(|_| SandboxError::Unsupported {
        key: "sandbox.memory".into(),
        feature: "a kernel with CONFIG_PROC_CHILDREN".into(),
        remedy: "remove `memory`, or use another kernel".into(),
    })
}

pub(crate) fn list_descendants() -> Vec<Pid> {
    let mut descendants = list_children("self");
    let mut index = 0;
    while let Some(pid) = descendants.get(index) {
        descendants.extend(list_children(&pid.as_raw_nonzero().to_string()));
        index += 1;
    }
    descendants
}

fn list_children(process: &str) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

/// Returns the anonymous, shared and swapped memory of all descendants, in bytes. The result is
/// exact only if it exceeds `threshold`.
pub(super) fn measure_memory(threshold: u64) -> u64 {
    let read_resident = |pid: &Pid| sum_fields(*pid, "status", &["RssAnon", "RssShmem", "VmSwap"]);
    let descendants = list_descendants();
    let resident = descendants.iter().filter_map(read_resident).sum();
    if resident <= threshold {
        return resident;
    }
    // That sum counts a page once for each process that shares it, as after a fork. Counting
    // proportionally is slow, and needs the right to trace the process.
    let read_proportional = |pid: &Pid| {
        sum_fields(*pid, "smaps_rollup", &["Pss_Anon", "Pss_Shmem", "SwapPss"])
            .or_else(|| read_resident(pid))
    };
    descendants.iter().filter_map(read_proportional).sum()
}

/// Returns the sum, in bytes, of the `fields` of a file in the process's `/proc` directory.
fn sum_fields(pid: Pid, file: &str, fields: &[&str]) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_nonzero())).ok()?;
    let parse_kibibytes = |line: &str| {
        let (_, value) = line.split_once(':').filter(|(name, _)| fields.contains(name))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    Some(text.lines().filter_map(parse_kibibytes).sum::<u64>() * 1024)
}
