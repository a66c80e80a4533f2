//! The gateway under the system's limits on file descriptors, file size and memory.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::harness::*;

/// Hides the system's memory limits in a new mount namespace, behind `meminfo` and `cgroup/`.
const MOCK_MEMORY_SCRIPT: &str = r#"
    mount --bind meminfo /proc/meminfo &&
    for target in $(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET); do
        mount --bind cgroup "$target" || exit
    done && exec "$@""#;

fn wrap_command(deployment: Deployment, wrapper: &[&str]) -> Deployment {
    deployment.with_wrapper(wrapper.iter().map(ToString::to_string).collect())
}

/// Sets the soft limit of `process` on `resource`. `None` restores the test's own limit.
pub(crate) fn set_soft_limit(process: &Process, resource: Resource, limit: Option<u64>) {
    let (pid, inherited) = (Pid::from_raw(process.get_id().cast_signed()), getrlimit(resource));
    prlimit(pid, resource, Rlimit { current: limit.or(inherited.current), ..inherited }).unwrap();
}

/// Returns the status of `GET path` on a new connection, or `None` if that is closed. Panics if
/// the gateway does neither within [`TEST_TIMEOUT`].
fn request_status(port: u16, path: &str) -> Option<u16> {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).ok()?;
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.write_all(format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n").as_bytes()).ok()?;
    let mut status_line = [0; 12];
    let result = socket.read_exact(&mut status_line);
    result.inspect_err(|error| assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock)).ok()?;
    str::from_utf8(&status_line[9..]).unwrap().parse().ok()
}

fn wait_for_status(port: u16, path: &str, expected_status: u16) {
    wait_until(&format!("{path} returns {expected_status}"), || {
        request_status(port, path) == Some(expected_status)
    });
}

#[test]
fn exhausted_descriptors_are_logged_and_probes_get_a_response() {
    let upstream = Upstream::start_default();
    let gateway =
        Deployment::from_upstream(&upstream).with_flags(&["--slow-peer-timeout", "1h"]).serve();
    assert_eq!(gateway.get_readiness_status(), 200);
    set_soft_limit(&gateway.process, Resource::Nofile, Some(64));
    let mut sockets: Vec<_> = (0..200).map(|_| gateway.open_socket()).collect();
    gateway.process.wait_for_stderr("warning: rejecting connections: out of file descriptors");
    wait_until("a new connection gets 503", || {
        // This takes any descriptor that the gateway has closed in the meantime.
        sockets.push(gateway.open_socket());
        sleep(Duration::from_millis(300));
        request_status(gateway.port(), "/ready") == Some(503)
    });
    wait_for_status(gateway.port(), "/health", 200);

    drop(sockets);
    wait_for_status(gateway.port(), "/ready", 200);
    set_soft_limit(&gateway.process, Resource::Nofile, None);
    assert_eq!(gateway.connect_client(ANA, Modern).call_tool(ECHO).expect_text(), "done");
}

#[test]
fn default_connection_limit_leaves_descriptors_for_calls() {
    let upstream = Upstream::start(Legacy, Stdio);
    let deployment =
        Deployment::from_upstream(&upstream).with_flags(&["--slow-peer-timeout", "1h"]);
    let gateway = wrap_command(deployment, &["prlimit", "--nofile=240"]).serve();
    let connection = PersistentConnection::default();
    let health = gateway.build_request("GET", "/health").with_connection(&connection).send();
    assert_eq!(health.read_body().json["status"], "ok");
    let _sockets: Vec<_> = (0..400).map(|_| gateway.open_socket()).collect();
    let warning = gateway.process.wait_for_stderr("rejecting connections over the limit");
    assert!(warning.ends_with("max_connections=80"), "{warning}");

    // The call starts a process, which needs several descriptors.
    let call = gateway.connect_client(ANA, Modern).build_call_post().with_connection(&connection);
    assert_eq!(call.send().read_body().expect_text(), "done");
    wait_for_status(gateway.port(), "/health", 200);
    wait_for_status(gateway.port(), "/ready", 503);
    assert!(!gateway.stop_process().stderr.contains("out of file descriptors"));
}

#[test]
fn readiness_fails_while_stderr_cannot_be_written() {
    let (upstream, port) = (Upstream::start_default(), find_unused_port());
    let deployment = Deployment::from_upstream(&upstream);
    let args = ["serve", "policy.yaml", "--catalog=catalog.yaml", "--usage=memory", "--http"];
    // The file size limit fails a write as a full disk does.
    let script = r#"exec "$@" 2>>stderr.log"#;
    let deployment = wrap_command(deployment, &["sh", "-c", script, "sh"])
        .with_env("MCPIZER_PORT", &port.to_string());
    let process = deployment.spawn_command(&args);
    wait_for_status(port, "/ready", 200);
    let call_tool = || {
        let call =
            json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": ECHO}});
        let request = HttpRequest::new(port, "POST", "/mcp").with_caller(ANA);
        request.with_body(call.to_string()).send().read_body()
    };
    set_soft_limit(&process, Resource::Fsize, Some(1));
    assert_eq!(call_tool().expect_refusal_code(), "audit_unavailable");
    assert_eq!(
        [request_status(port, "/ready"), request_status(port, "/health")],
        [Some(503), Some(200)]
    );

    set_soft_limit(&process, Resource::Fsize, None);
    wait_for_status(port, "/ready", 200);
    assert_eq!(call_tool().expect_text(), "done");
}

/// Serves `caller_count` principals, on a system with 8 GiB and a cgroup limit of `cgroup_limit`.
fn serve_with_memory(
    upstream: &Upstream,
    caller_count: usize,
    cgroup_limit: &str,
) -> (Gateway, Vec<Client>) {
    let mut deployment = Deployment::from_upstream(upstream)
        .with_policy_value("/upstreams/0/transport/sandbox", false)
        .with_metrics();
    let mut callers = Vec::new();
    for index in 0..caller_count {
        let (name, variable) = (format!("user{index}").leak(), format!("KEY_{index}"));
        let key = format!("key-of-{name}-7c1e95b04a3f").leak();
        let secret = json!({"ref": format!("env://{variable}")});
        let issuer = json!({"id": name, "kind": "static-key", "subject": name, "secret": secret});
        let grant = json!({"to": {"issuer": name}, "capabilities": ["use"], "using": "service"});
        deployment = (deployment.with_env(&variable, key))
            .with_policy_value("/principals/issuers/-", issuer)
            .with_policy_value("/grants/-", grant);
        callers.push(Caller { name, key });
    }
    deployment.write_file("meminfo", "MemTotal: 8388608 kB\nMemAvailable: 8388608 kB\n");
    fs::create_dir(deployment.get_path("cgroup")).unwrap();
    deployment.write_file("cgroup/memory.max", cgroup_limit);
    deployment.write_file("cgroup/memory.limit_in_bytes", cgroup_limit);
    let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOCK_MEMORY_SCRIPT, "sh"];
    let gateway = wrap_command(deployment, &wrapper).serve();
    let clients = callers.iter().map(|caller| gateway.connect_client(*caller, Modern)).collect();
    (gateway, clients)
}

#[track_caller]
fn assert_eviction_count(gateway: &Gateway, expected_count: usize) {
    let metrics = gateway.build_metrics_request("GET", "/metrics").send().read_body().raw;
    let series = r#"mcpizer_upstream_evictions_total{upstream="up",reason="limit"}"#;
    assert!(metrics.contains(&format!("{series} {expected_count}\n")), "{metrics}");
}

#[test]
fn thirty_three_principals_keep_their_processes_in_8_gib() {
    let upstream = Upstream::start(Legacy, Stdio);
    let (gateway, clients) = serve_with_memory(&upstream, 33, "max");
    for client in clients.iter().chain(&clients) {
        client.call_tool(ECHO).expect_text();
    }
    assert_eq!(upstream.list_launches().len(), 33);
    assert_eviction_count(&gateway, 0);
}

#[test]
fn cgroup_limit_lowers_the_default_and_evictions_are_logged_and_counted() {
    let upstream = Upstream::start(Legacy, Stdio);
    let (gateway, clients) = serve_with_memory(&upstream, 7, &(1664 << 20).to_string());
    for client in &clients {
        client.call_tool(ECHO).expect_text();
    }
    let warning = gateway.process.wait_for_stderr("reached the limit of 5 (`maxProcesses`)");
    assert!(warning.starts_with("warning: evicting"), "{warning}");
    assert_eviction_count(&gateway, 2);
}
