//! Two replicas under mixed traffic, while each of their dependencies fails in sequence, and then
//! while they are also restarted behind nginx.

mod checker;
mod credentials;
mod dependencies;
mod faults;
mod injected_violations;
mod observations;
mod policy;
mod replicas;
mod secret_scan;
mod traffic;

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use mcpizer_acceptance::ReceivedMessage;

use super::count_occurrences;
use super::processes::ResourceUsage;
use crate::harness::*;
use dependencies::{CounterBackend, MockServices, SoakDependencies};
use observations::SoakObservations;
use policy::LARGE_LIMIT;
use replicas::ReplicaSet;
use traffic::TrafficAgent;

/// A connection pool closes an idle connection after just under a minute.
const RELEASE_TIMEOUT: Duration = Duration::from_mins(1);
/// Covers the claim of an event whose release failed, and the backoff of a failing webhook.
const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(100);
/// A soak of at least this duration must exhaust [`LARGE_LIMIT`].
const FULL_SOAK_DURATION: Duration = Duration::from_mins(10);

#[test]
#[ignore = "run by verification/stress soak"]
fn soak_with_store_counters_finds_no_violation_needs_postgres_needs_nginx() {
    assert_soak_passes(CounterBackend::Store);
}

#[test]
#[ignore = "run by verification/stress soak"]
fn soak_with_redis_counters_finds_no_violation_needs_redis_needs_postgres_needs_nginx() {
    assert_soak_passes(CounterBackend::Redis);
}

fn assert_soak_passes(counter_backend: CounterBackend) {
    let duration = super::get_duration();
    let observations = run_soak(counter_backend, Some(duration / 2), duration / 2);
    observations.print_summary();
    let findings: Vec<_> = checker::iter_findings(&observations).collect();
    let violation_counts = count_occurrences(findings.iter().map(|(violation, _)| violation));
    assert!(
        findings.is_empty(),
        "{violation_counts:?}: {:#?}",
        &findings[..findings.len().min(20)]
    );
    let has_exhausted_large_limit = observations.calls.iter().any(|call| {
        call.identity.call_limit == Some(LARGE_LIMIT) && call.has_reply("limit_exhausted")
    });
    assert!(
        has_exhausted_large_limit || duration < FULL_SOAK_DURATION,
        "no principal reached the limit of {LARGE_LIMIT} calls in {duration:?}"
    );
}

/// Runs the phase without restarts, if it has a duration, and then the phase with restarts.
fn run_soak(
    counter_backend: CounterBackend,
    steady_duration: Option<Duration>,
    restart_duration: Duration,
) -> SoakObservations {
    let (mut dependencies, mocks) =
        (SoakDependencies::start(counter_backend), MockServices::start());
    let replicas = ReplicaSet::start(policy::build_deployment(&dependencies, &mocks));
    let mut agents = TrafficAgent::create_all(&replicas, &mocks.issuer);
    let mut inject_faults = |deadline| {
        thread::scope(|scope| {
            scope.spawn(|| faults::trigger_reloads(&replicas, deadline));
            faults::inject_faults(&mut dependencies, &mocks, &replicas, deadline);
        });
    };

    let resource_usage = match steady_duration {
        Some(duration) => run_steady_phase(&mut agents, &replicas, duration, &mut inject_faults),
        None => replicas.measure_idle_usage().map(|usage| [usage; 2]).into(),
    };

    let (restarts_started_at, mut exits) = (Instant::now(), Vec::new());
    let nginx = ReverseProxy::start_balancer(&replicas.ports);
    run_workload(&mut agents, [nginx.port; 2], restart_duration, |deadline| {
        thread::scope(|scope| {
            scope.spawn(|| exits = replicas.restart_in_turn(deadline));
            inject_faults(deadline);
        });
    });

    let mut observations = SoakObservations {
        refresh_statuses: agents.iter().flat_map(|agent| agent.refresh_statuses.clone()).collect(),
        calls: agents.into_iter().flat_map(|agent| agent.calls).collect(),
        deliveries: Vec::new(),
        audit_file: String::new(),
        audit_store: String::new(),
        webhook_events: BTreeSet::new(),
        exits,
        postgres_crashes: dependencies.postgres_crashes.clone(),
        restarts_started_at,
        resource_usage,
    };
    let promised_events = checker::list_promised_events(&observations);
    poll_until(WEBHOOK_TIMEOUT, || {
        observations.webhook_events = mocks.list_webhook_events();
        promised_events.is_subset(&observations.webhook_events)
    });

    observations.exits.extend([0, 1].map(|index| replicas.stop_replica(index)));
    let (stale_calls, deliveries): (Vec<_>, _) =
        dependencies.upstreams.iter().flat_map(Upstream::list_calls).partition(has_stale_session);
    println!("calls rejected for a stale session: {}", stale_calls.len());
    SoakObservations {
        deliveries,
        audit_file: replicas.deployment.read_audit_files().concat(),
        audit_store: replicas.export_audit_store(),
        ..observations
    }
}

/// Runs a warm-up for a quarter of `duration`, rotates the API keys, and then injects faults.
/// Returns each replica's resource usage after the warm-up and at the end.
fn run_steady_phase(
    agents: &mut [TrafficAgent<'_>],
    replicas: &ReplicaSet,
    duration: Duration,
    inject_faults: impl FnOnce(Instant),
) -> Vec<[ResourceUsage; 2]> {
    run_workload(agents, replicas.ports, duration / 4, |_| ());
    for agent in &mut *agents {
        agent.credential.rotate_api_key(&replicas.deployment);
    }
    let baseline = replicas.measure_idle_usage();

    run_workload(agents, replicas.ports, duration * 3 / 4, inject_faults);
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        let usage: Vec<[ResourceUsage; 2]> =
            baseline.into_iter().zip(replicas.measure_idle_usage()).map(Into::into).collect();
        if !usage.iter().any(checker::has_grown) || Instant::now() > deadline {
            return usage;
        }
        thread::sleep(Duration::from_secs(1));
    }
}

/// Has every agent call `ports` for `duration`, then asserts that each is served on every route.
fn run_workload(
    agents: &mut [TrafficAgent<'_>],
    ports: [u16; 2],
    duration: Duration,
    run_concurrently: impl FnOnce(Instant),
) {
    let deadline = Instant::now() + duration;
    thread::scope(|scope| {
        for agent in &mut *agents {
            scope.spawn(move || agent.run_calls(ports, deadline));
        }
        run_concurrently(deadline);
    });
    thread::scope(|scope| {
        for agent in agents {
            scope.spawn(move || agent.assert_served_on_all_routes());
        }
    });
}

/// Returns whether `call` has the session id of an earlier process. A restarted server responds
/// with 404 and runs nothing, so the gateway may retry that call. The scripted server's session ids
/// start with its process id.
fn has_stale_session(call: &ReceivedMessage) -> bool {
    call.get_header("mcp-session-id").is_some_and(|id| !id.starts_with(&format!("{}.", call.pid)))
}
