//! CPU affinity and process accounting on Linux.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{fs, process};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy)]
pub(crate) struct CoreAssignment {
    /// The core of the load generator and the upstream.
    pub(crate) load: u32,
    relay: u32,
    /// The additional core of a multi-threaded relay. With two cores, it equals `load`.
    second_relay: u32,
}

impl CoreAssignment {
    /// Pins this process to the first allowed core, and assigns the last to the relay.
    pub(crate) fn pin_current_process() -> Result<Self> {
        let current_process = ProcessHandle(process::id());
        let allowed = current_process
            .read_status_field("Cpus_allowed_list:")
            .context("the benchmark needs Linux")?;
        let cores = Self::from_cpu_list(&allowed)
            .with_context(|| format!("cannot parse the Cpus_allowed_list `{allowed}`"))?;
        if std::thread::available_parallelism()?.get() == 1 {
            eprintln!(
                "warning: with one core the relay competes with the load, and `threads` has one worker thread"
            );
        }
        let pinned = process::Command::new("taskset")
            .args([
                "--all-tasks",
                "--pid",
                "--cpu-list",
                &cores.load.to_string(),
                &current_process.0.to_string(),
            ])
            .output()
            .context("cannot run taskset, which is part of util-linux")?;
        ensure!(pinned.status.success(), "{}", String::from_utf8_lossy(&pinned.stderr));
        Ok(cores)
    }

    /// Assigns the cores of `cpu_list`, which has the list format of `cpuset(7)`.
    fn from_cpu_list(cpu_list: &str) -> Option<Self> {
        let mut cores = Vec::<u32>::new();
        for range in cpu_list.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cores.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
        }
        let (load, relay) = (*cores.first()?, cores.pop()?);
        Some(Self { load, relay, second_relay: cores.pop().unwrap_or(relay) })
    }

    /// Builds a command that runs `program` on the relay's core, or on two cores if
    /// `is_multi_threaded`: the gateway starts a worker thread for each. `taskset` execs it, so
    /// the process id is the relay's.
    pub(crate) fn build_relay_command(
        self,
        program: &Path,
        is_multi_threaded: bool,
    ) -> tokio::process::Command {
        let first_core = if is_multi_threaded { self.second_relay } else { self.relay };
        let cpu_list = format!("{first_core},{}", self.relay);
        let mut command = tokio::process::Command::new("taskset");
        command.args(["--cpu-list", &cpu_list]).arg(program).kill_on_drop(true);
        command
    }
}

/// Raises `RLIMIT_NOFILE`. This process has two sockets per open call, and nginx inherits the
/// limit.
pub(crate) fn raise_descriptor_limit() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = Some(maximum.unwrap_or(u64::MAX).min(65_536));
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

/// The user and system time that a process has used, without its children.
pub(crate) struct CpuTimes {
    /// The time of each live thread by its id, in nanosecond resolution.
    threads: HashMap<OsString, Duration>,
    /// The time of all threads including exited ones, in clock ticks.
    total_ticks: u64,
}

impl CpuTimes {
    /// Returns the CPU time used since `earlier`. The sum over the threads is exact unless one has
    /// exited since, and then the lower bound from `total_ticks` limits the error.
    pub(crate) fn duration_since(&self, earlier: &Self) -> Duration {
        let thread_times = self.threads.iter().map(|(thread_id, time)| {
            time.saturating_sub(earlier.threads.get(thread_id).copied().unwrap_or_default())
        });
        // User and system time are each rounded down to a tick.
        let tick_count = self.total_ticks.saturating_sub(earlier.total_ticks + 2);
        let lower_bound = tick_count * 1_000_000 / rustix::param::clock_ticks_per_second();
        thread_times.sum::<Duration>().max(Duration::from_micros(lower_bound))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ProcessHandle(pub(crate) u32);

impl ProcessHandle {
    pub(crate) fn read_cpu_times(self) -> Result<CpuTimes> {
        let total_ticks = parse_cpu_ticks(&self.read_proc_file("stat")?)
            .with_context(|| format!("cannot parse the CPU time in /proc/{}/stat", self.0))?;
        let mut threads = HashMap::new();
        for task in fs::read_dir(format!("/proc/{}/task", self.0))? {
            let task = task?;
            // The read fails if the thread has just exited.
            if let Ok(schedstat) = fs::read_to_string(task.path().join("schedstat")) {
                let nanoseconds = schedstat.split(' ').next().unwrap_or_default().parse()?;
                threads.insert(task.file_name(), Duration::from_nanos(nanoseconds));
            }
        }
        ensure!(
            !threads.is_empty(),
            "cannot read /proc/{}/task/*/schedstat, which needs a kernel with CONFIG_SCHED_INFO",
            self.0
        );
        Ok(CpuTimes { threads, total_ticks })
    }

    /// Returns the peak resident set size.
    pub(crate) fn read_peak_kibibytes(self) -> Result<u32> {
        Ok(self.read_status_field("VmHWM:")?.trim_end_matches(" kB").parse()?)
    }

    pub(crate) fn terminate_process(self) -> Result<()> {
        use rustix::process::{Pid, Signal, kill_process};
        let pid = Pid::from_raw(self.0.try_into()?).context("the process id must not be 0")?;
        Ok(kill_process(pid, Signal::TERM)?)
    }

    fn read_status_field(self, label: &str) -> Result<String> {
        let status = self.read_proc_file("status")?;
        let value = status.lines().find_map(|line| line.strip_prefix(label));
        Ok(value
            .with_context(|| format!("/proc/PID/status has no `{label}` field"))?
            .trim()
            .to_owned())
    }

    fn read_proc_file(self, file: &str) -> Result<String> {
        let path = format!("/proc/{}/{file}", self.0);
        fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
    }
}

/// Sums `utime` and `stime`, fields 14 and 15 in `proc_pid_stat(5)`. Field 2, the name, may contain
/// spaces.
fn parse_cpu_ticks(stat: &str) -> Option<u64> {
    let (_, from_third) = stat.rsplit_once(')')?;
    let mut times = from_third.split_whitespace().skip(11).map(str::parse::<u64>);
    Some(times.next()?.ok()? + times.next()?.ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_cpu_times(thread_micros: &[(&str, u64)], total_ticks: u64) -> CpuTimes {
        let threads = (thread_micros.iter())
            .map(|&(thread_id, micros)| (thread_id.into(), Duration::from_micros(micros)));
        CpuTimes { threads: threads.collect(), total_ticks }
    }

    #[test]
    fn duration_since_sums_threads_and_bounds_time_of_exited_threads() {
        let earlier = build_cpu_times(&[("1", 100), ("2", 5000)], 0);
        let later = build_cpu_times(&[("1", 130), ("3", 7)], 2);
        assert_eq!(later.duration_since(&earlier), Duration::from_micros(37));
        let later = build_cpu_times(&[("1", 130)], rustix::param::clock_ticks_per_second() + 2);
        assert_eq!(later.duration_since(&earlier), Duration::from_secs(1));
    }

    #[test]
    fn from_cpu_list_shares_load_core_only_below_three_cores() {
        for (cpu_list, expected) in
            [("3", [3, 3, 3]), ("0-1", [0, 0, 1]), ("0-7", [0, 6, 7]), ("1-2,5", [1, 2, 5])]
        {
            let cores = CoreAssignment::from_cpu_list(cpu_list).unwrap();
            assert_eq!([cores.load, cores.second_relay, cores.relay], expected);
        }
    }

    #[test]
    fn parse_cpu_ticks_sums_user_and_system_time_without_children() {
        let stat = "71 (a (b) c) S 1 71 71 0 -1 4194560 500 0 3 0 120 45 7000 9000 20 0 1 0";
        assert_eq!(parse_cpu_ticks(stat), Some(165));
    }
}
