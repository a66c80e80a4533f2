//! The two replicas of a soak, and their restarts.

use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::observations::ReplicaExit;
use crate::harness::*;
use crate::stress::processes::{ResourceUsage, list_children, list_descendants};

/// The time between the start of one replica and the shutdown of the other.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);
/// Covers a shutdown that waits for the timeout of each frozen dependency.
const EXIT_TIMEOUT: Duration = Duration::from_mins(1);
const EXPORT_TIMEOUT: Duration = Duration::from_mins(10);

/// Two gateways that share a policy, an audit file, counters and a store.
pub(super) struct ReplicaSet {
    pub(super) deployment: Deployment,
    /// A restarted replica listens on its previous port.
    pub(super) ports: [u16; 2],
    /// The lock also guards the policy file, so that no replica starts with an invalid one.
    gateways: Mutex<[Arc<Gateway>; 2]>,
}

impl ReplicaSet {
    /// The first replica listens on the port of the public URL.
    pub(super) fn start(deployment: Deployment) -> Self {
        let gateways = [deployment.serve(), serve_on_port(&deployment, find_unused_port())];
        let ports = gateways.each_ref().map(Gateway::port);
        Self { deployment, ports, gateways: Mutex::new(gateways.map(Arc::new)) }
    }

    pub(super) fn get_gateway(&self, index: usize) -> Arc<Gateway> {
        Arc::clone(&self.gateways.lock().unwrap()[index])
    }

    pub(super) fn reload_policy(&self, next: &Deployment) {
        let gateways = self.gateways.lock().unwrap();
        next.write_files();
        gateways.iter().for_each(|gateway| gateway.process.send_signal(Signal::HUP));
    }

    /// Returns the processes of both replicas' stdio servers and their sandboxes.
    pub(super) fn list_server_pids(&self) -> Vec<u32> {
        let gateways = self.gateways.lock().unwrap();
        gateways.iter().flat_map(|gateway| list_descendants(gateway.process.get_id())).collect()
    }

    /// Restarts one replica at a time until `deadline`.
    pub(super) fn restart_in_turn(&self, deadline: Instant) -> Vec<ReplicaExit> {
        let mut exits = Vec::new();
        while exits.is_empty() || Instant::now() < deadline {
            sleep(RESTART_INTERVAL);
            let index = exits.len() % self.ports.len();
            exits.push(self.stop_replica(index));
            let mut gateways = self.gateways.lock().unwrap();
            gateways[index] = Arc::new(serve_on_port(&self.deployment, self.ports[index]));
        }
        exits
    }

    /// Sends SIGTERM, and waits until the replica and its descendants have exited.
    pub(super) fn stop_replica(&self, index: usize) -> ReplicaExit {
        let gateway = self.get_gateway(index);
        let mut orphan_pids = list_descendants(gateway.process.get_id());
        gateway.process.send_signal(Signal::TERM);
        let ProcessOutput { code, stdout, stderr } =
            gateway.process.wait_for_exit_within(EXIT_TIMEOUT);
        poll_until(TEST_TIMEOUT, || {
            orphan_pids.retain(|pid| is_running(*pid));
            orphan_pids.is_empty()
        });
        ReplicaExit { code, output: stdout + &stderr, orphan_pids }
    }

    /// Returns each replica's resource usage, once its idle children have exited or the wait has
    /// timed out.
    pub(super) fn measure_idle_usage(&self) -> [ResourceUsage; 2] {
        [0, 1].map(|index| {
            let pid = self.get_gateway(index).process.get_id();
            poll_until(TEST_TIMEOUT, || list_children(pid).is_empty());
            ResourceUsage::from_pid(pid)
        })
    }

    /// Returns each record of the audit store as a line of JSON.
    pub(super) fn export_audit_store(&self) -> String {
        let search = self.deployment.spawn_command(&["audit", "search", "--format", "jsonl"]);
        let output = search.wait_for_exit_within(EXPORT_TIMEOUT);
        assert_eq!(output.code, Some(0), "{}", output.stderr);
        output.stdout
    }
}

fn serve_on_port(deployment: &Deployment, port: u16) -> Gateway {
    deployment.clone().without_fixed_port().with_flags(&["--port", &port.to_string()]).serve()
}
