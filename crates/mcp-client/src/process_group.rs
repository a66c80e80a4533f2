//! A child and its descendants, as one process group.

use std::io;
use std::time::Duration;

use rustix::process::{
    Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpgid,
};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

/// How long a shutdown waits after each of its steps: closing stdin, SIGTERM and SIGKILL.
pub(crate) const SHUTDOWN_STEP_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it kills every process of the group.
pub struct ProcessGroup {
    pub leader: Child,
    /// `None` once the group is empty, because the system may then reuse its id.
    id: Option<Pid>,
}

impl ProcessGroup {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let leader = command.process_group(0).spawn()?;
        let id = leader.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(Self { leader, id })
    }

    /// Waits for the leader to exit, then sends SIGTERM, and then SIGKILL. Close its stdin first.
    pub async fn shut_down(mut self) {
        drop(timeout(SHUTDOWN_STEP_TIMEOUT, self.leader.wait()).await);
        for signal in [Signal::TERM, Signal::KILL] {
            self.send_signal(signal);
            drop(timeout(SHUTDOWN_STEP_TIMEOUT, self.reap_processes()).await);
        }
        self.id = None;
    }

    fn send_signal(&self, signal: Signal) {
        if let Some(id) = self.id {
            let _ = kill_process_group(id, signal);
        }
    }

    async fn reap_processes(&mut self) {
        drop(self.leader.wait().await);
        while let Some(id) = self.id {
            // As process 1 of a container, the gateway inherits the group's orphans.
            while let Ok(Some(_)) = waitpgid(id, WaitOptions::NOHANG) {}
            if test_kill_process_group(id).is_err() {
                self.id = None;
            } else {
                sleep(Duration::from_millis(10)).await;
            }
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.send_signal(Signal::KILL);
    }
}
