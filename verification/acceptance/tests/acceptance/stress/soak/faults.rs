//! The faults that a soak injects. Each is cleared before the next starts.

use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::dependencies::{MockServices, SoakDependencies};
use super::replicas::ReplicaSet;
use crate::harness::*;
use crate::stress::count_occurrences;
use crate::stress::processes::{SuspendedProcesses, list_children, signal_all};

const SECOND: Duration = Duration::from_secs(1);
/// Exceeds the `timeout` of each upstream.
const UPSTREAM_FREEZE: Duration = Duration::from_secs(4);
/// Exceeds the timeouts of the counters and of the audit store.
const DATABASE_FREEZE: Duration = Duration::from_secs(7);
/// Exceeds the lifetime of an exchanged token.
const MOCK_OUTAGE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum InjectedFault {
    KillUpstream(usize),
    FreezeUpstream(usize),
    KillRedis,
    FreezeRedis,
    RestartPostgres,
    FreezePostgres,
    FailTokenExchange,
    FailWebhookReceiver,
}

const FAULT_SEQUENCE: [InjectedFault; 12] = [
    InjectedFault::KillUpstream(1),
    InjectedFault::KillRedis,
    InjectedFault::FreezeUpstream(1),
    InjectedFault::RestartPostgres,
    InjectedFault::KillUpstream(2),
    InjectedFault::FailWebhookReceiver,
    InjectedFault::FreezeRedis,
    InjectedFault::FreezeUpstream(0),
    InjectedFault::KillUpstream(0),
    InjectedFault::FreezePostgres,
    InjectedFault::FailTokenExchange,
    InjectedFault::FreezeUpstream(2),
];

pub(super) fn inject_faults(
    dependencies: &mut SoakDependencies,
    mocks: &MockServices,
    replicas: &ReplicaSet,
    deadline: Instant,
) {
    let has_redis = dependencies.redis.is_some();
    let faults = FAULT_SEQUENCE.into_iter().filter(|fault| {
        has_redis || !matches!(fault, InjectedFault::KillRedis | InjectedFault::FreezeRedis)
    });
    let faults = faults.cycle().take_while(|_| Instant::now() < deadline);
    let fault_counts = count_occurrences(faults.inspect(|fault| {
        sleep(SECOND / 2);
        fault.inject_fault(dependencies, mocks, replicas);
        sleep(3 * SECOND / 2);
    }));
    println!("faults: {fault_counts:?}");
}

impl InjectedFault {
    fn inject_fault(
        self,
        dependencies: &mut SoakDependencies,
        mocks: &MockServices,
        replicas: &ReplicaSet,
    ) {
        let SoakDependencies { upstreams, redis, postgres, postgres_crashes } = dependencies;
        let list_pids = |upstream: &Upstream| match upstream.get_process_id() {
            Some(server) => vec![server],
            None => replicas.list_server_pids(),
        };
        match self {
            Self::KillUpstream(index) => {
                signal_all(&list_pids(&upstreams[index]), Signal::KILL);
                sleep(SECOND);
                upstreams[index].restart_process();
            }
            Self::FreezeUpstream(index) => {
                let _suspended = SuspendedProcesses::new(list_pids(&upstreams[index]));
                sleep(UPSTREAM_FREEZE);
            }
            Self::KillRedis => {
                let redis = redis.as_mut().unwrap();
                redis.kill_server().unwrap();
                sleep(SECOND);
                redis.restart_server().unwrap();
            }
            Self::FreezeRedis => {
                let redis = redis.as_ref().unwrap();
                redis.suspend_server().unwrap();
                sleep(DATABASE_FREEZE);
                redis.resume_server().unwrap();
            }
            Self::RestartPostgres => {
                let started_at = Instant::now();
                if redis.is_some() {
                    postgres.crash_server().unwrap();
                    postgres_crashes.push(started_at..Instant::now());
                } else {
                    // A crash may lose the latest counts. A fast shutdown aborts the open
                    // transactions too, but loses no commit.
                    let server = postgres.process_id().unwrap();
                    send_signal(server, Signal::INT);
                    wait_until("PostgreSQL exits", || !is_running(server));
                    // This ends its supervisor, which would otherwise remove the data directory.
                    postgres.crash_server().unwrap();
                }
                sleep(SECOND);
                postgres.restart_server().unwrap();
            }
            Self::FreezePostgres => {
                let server = postgres.process_id().unwrap();
                let _suspended = [
                    SuspendedProcesses::new(vec![server]),
                    SuspendedProcesses::new(list_children(server)),
                ];
                sleep(DATABASE_FREEZE);
            }
            Self::FailTokenExchange => {
                mocks.is_exchange_failing.store(true, Ordering::SeqCst);
                sleep(MOCK_OUTAGE);
                mocks.is_exchange_failing.store(false, Ordering::SeqCst);
            }
            Self::FailWebhookReceiver => {
                mocks.webhook_receiver.set_status(503);
                sleep(MOCK_OUTAGE);
                mocks.webhook_receiver.set_status(200);
            }
        }
    }
}

/// Cycles through four policies: a changed setting, a changed transport, an invalid policy, and the
/// original.
pub(super) fn trigger_reloads(replicas: &ReplicaSet, deadline: Instant) {
    let build_variant =
        |pointer, value: Value| replicas.deployment.clone().with_policy_value(pointer, value);
    let policies = [
        build_variant("/upstreams/0/timeout", json!("3s")),
        build_variant("/upstreams/2/transport/env", json!({"CHANGED": "yes"})),
        build_variant("/grants/0/using", json!("nobody")),
        replicas.deployment.clone(),
    ];
    let mut reload_count = 0;
    while Instant::now() < deadline {
        replicas.reload_policy(&policies[reload_count % policies.len()]);
        reload_count += 1;
        sleep(Duration::from_millis(2700));
    }
    replicas.reload_policy(&replicas.deployment);
    println!("reloads: {reload_count}");
}
