//! End-to-end tests of the benchmark. They assert no performance threshold.

#![cfg(test)]
#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::{Command, Output};

fn run_benchmark(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mcpizer-bench"));
    command.args(["--rounds", "1", "--seconds", "0.1"]).args(arguments).output().unwrap()
}

/// Returns the scenarios that have a row for `relay`.
fn list_measured_scenarios(output: &Output, relay: &str) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let table = String::from_utf8_lossy(&output.stdout);
    // An empty line precedes the summary.
    let lines = table.lines().take_while(|line| !line.is_empty());
    let rows = lines.map(|row| row.split('|').map(str::trim).collect::<Vec<_>>());
    rows.filter(|cells| cells[2] == relay).map(|cells| cells[1]).collect::<Vec<_>>().join(" ")
}

const ALL_SCENARIOS: &str = "small single open-loop tls http2 threads protected everything legacy legacy-client legacy-upstream sse large large-legacy large-sse large-stdio condition openapi filter large-filter resource list stdio-client stdio-upstream cold-stdio cold-strict cold-network memory guarded labelled redis jwt api-key audit-file shadow audit-store principals tools upstreams search search-model crowd personal exchange assertion connection connections panel panel-search panel-consent panel-accounts panel-approvals panel-approval panel-history panel-drafts unkeyed keyed replay replays cold-replays";

#[test]
fn baseline_needs_nginx_and_passes_every_scenario() {
    assert_eq!(
        list_measured_scenarios(&run_benchmark(&["--only", "nginx"]), "nginx"),
        ALL_SCENARIOS
    );
}

#[test]
fn gateway_needs_redis_and_passes_every_scenario() {
    let gateway = Path::new(env!("CARGO_BIN_EXE_mcpizer-bench")).with_file_name("mcpizer");
    let output = run_benchmark(&["--only", "mcpizer", "--gateway", gateway.to_str().unwrap()]);
    assert_eq!(list_measured_scenarios(&output, "mcpizer"), ALL_SCENARIOS);
}

#[test]
fn benchmark_fails_if_gateway_does_not_start() {
    let output = run_benchmark(&["small", "--only", "mcpizer", "--gateway", "/nowhere/mcpizer"]);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(stderr.contains("small failed through mcpizer"), "{stderr}");
    assert!(stderr.contains("/nowhere/mcpizer"), "{stderr}");
}
