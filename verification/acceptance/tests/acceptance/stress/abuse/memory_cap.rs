//! Makes the kernel enforce a limit on a gateway's memory.
//!
//! `RLIMIT_DATA` covers every private writable mapping, and unlike a cgroup needs no privilege. An
//! allocation beyond it fails, which aborts the gateway.

use std::process::Command;

use crate::harness::*;

const CAP_KIBIBYTES: u64 = 768 * 1024;

/// Returns `deployment` with the cap. Panics if this system does not enforce it.
pub(super) fn apply_memory_cap(deployment: Deployment) -> Deployment {
    let script = format!(r#"ulimit -S -d {CAP_KIBIBYTES} && exec "$@""#);
    let wrapper = ["sh", "-c", &script, "sh"].map(String::from);
    let can_allocate = |kibibytes: u64| {
        let mut command = Command::new(&wrapper[0]);
        command.args(&wrapper[1..]).args(["dd", "if=/dev/zero", "of=/dev/null", "count=1"]);
        command.arg(format!("bs={kibibytes}k")).output().unwrap().status.success()
    };
    assert!(can_allocate(1024), "cannot run `dd` under `ulimit -d {CAP_KIBIBYTES}`");
    assert!(
        !can_allocate(CAP_KIBIBYTES),
        "the kernel does not enforce `ulimit -d {CAP_KIBIBYTES}`"
    );
    // By default mimalloc maps a writable gibibyte at once, all of which would count.
    deployment.with_wrapper(wrapper.into()).with_env("MIMALLOC_ARENA_EAGER_COMMIT", "0")
}
