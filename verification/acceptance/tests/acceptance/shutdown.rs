//! A shutdown loses no request: `--shutdown-delay`, `--shutdown-timeout` and rolling restarts.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::harness::*;

const HEALTH_REQUEST: &[u8] = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n";

fn wait_until_port_closes(gateway: &Gateway) {
    wait_until("the port is closed", || TcpStream::connect(("127.0.0.1", gateway.port())).is_err());
}

/// Stops the load when it is dropped, also if the test panics.
struct LoadGuard<'a>(&'a AtomicBool);

impl Drop for LoadGuard<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn rolling_restarts_fail_no_call_and_repeat_none_needs_nginx() {
    let upstream = Upstream::start(Modern, Json);
    let deployment = Deployment::from_upstream(&upstream).without_env("MCPIZER_SHUTDOWN_DELAY");
    let ports = [find_unused_port(), find_unused_port()];
    let start_replica =
        |port: u16| deployment.clone().with_flags(&["--port", &port.to_string()]).serve();
    let mut replicas = ports.map(start_replica);
    let proxy = ReverseProxy::start_balancer(&ports);
    let client = replicas[0].connect_client(ANA, Modern);
    let call_counts = [const { AtomicUsize::new(0) }; 8];
    let is_finished = AtomicBool::new(false);
    // A call that one replica has refused must reach the other before that one stops.
    let wait_for_calls = || {
        for call_count in &call_counts {
            let expected_count = call_count.load(Relaxed) + 2;
            wait_until("calls succeed", || call_count.load(Relaxed) >= expected_count);
        }
    };
    thread::scope(|scope| {
        let _guard = LoadGuard(&is_finished);
        for call_count in &call_counts {
            scope.spawn(|| {
                while !is_finished.load(Relaxed) {
                    let exchange = client.build_call_post().with_port(proxy.port).send();
                    assert_eq!(exchange.get_status(), 200);
                    assert_eq!(exchange.read_body().expect_text(), "done");
                    call_count.fetch_add(1, Relaxed);
                }
            });
        }
        for index in [0, 1, 0, 1] {
            wait_for_calls();
            assert_eq!(replicas[index].stop_process().code, Some(0));
            replicas[index] = start_replica(ports[index]);
        }
        wait_for_calls();
    });
    let call_count: usize = call_counts.iter().map(|count| count.load(Relaxed)).sum();
    assert_eq!(upstream.list_calls().len(), call_count);
}

#[test]
fn connections_in_the_backlog_get_a_response() {
    let gateway = Deployment::from_upstream(&Upstream::start_default()).serve();
    gateway.process.send_signal(Signal::STOP);
    let mut sockets: Vec<_> = (0..400).map(|_| gateway.open_socket()).collect();
    for socket in &mut sockets {
        socket.write_all(HEALTH_REQUEST).unwrap();
    }
    gateway.process.send_signal(Signal::TERM);
    gateway.process.send_signal(Signal::CONT);
    for mut socket in sockets {
        let mut status_line = [0; 12];
        socket.read_exact(&mut status_line).unwrap();
        assert_eq!(&status_line, b"HTTP/1.1 200");
    }
    assert_eq!(gateway.process.wait_for_exit().code, Some(0));
}

#[test]
fn request_on_an_open_connection_is_served_after_the_port_closes() {
    let upstream = Upstream::start_default();
    // An attempt fails if this thread is not scheduled within the idle period of 500 ms.
    wait_until("the request gets a response that closes its connection", || {
        let gateway = Deployment::from_upstream(&upstream).serve();
        let (mut socket, mut response) = (gateway.open_socket(), String::new());
        gateway.process.send_signal(Signal::TERM);
        wait_until_port_closes(&gateway);
        thread::sleep(Duration::from_millis(100));
        socket.write_all(HEALTH_REQUEST).and_then(|()| socket.read_to_string(&mut response)).is_ok()
            && response.starts_with("HTTP/1.1 200")
            && response.contains("connection: close")
    });
}

#[test]
fn readiness_fails_while_calls_are_served_until_a_second_signal() {
    let upstream = Upstream::start_default();
    let gateway =
        Deployment::from_upstream(&upstream).with_flags(&["--shutdown-delay", "1h"]).serve();
    assert_eq!(gateway.get_readiness_status(), 200);
    gateway.process.send_signal(Signal::TERM);
    wait_until("`/ready` fails", || gateway.get_readiness_status() == 503);
    wait_until("keep-alive is disabled", || {
        let health = gateway.build_request("GET", "/health").send();
        assert_eq!(health.get_status(), 200);
        health.get_header("connection").is_some_and(|value| value == "close")
    });
    assert_eq!(gateway.connect_client(ANA, Legacy).call_tool(ECHO).expect_text(), "done");
    assert_eq!(gateway.stop_process().code, Some(0));
}

#[test]
fn listener_closes_after_the_delay() {
    let deployment = Deployment::from_upstream(&Upstream::start_default());
    let gateway = deployment.with_flags(&["--shutdown-delay", "1s"]).serve();
    let started_at = Instant::now();
    assert_eq!(gateway.stop_process().code, Some(0));
    assert!(started_at.elapsed().as_secs() >= 1);
}

#[test]
fn default_delay_applies_only_after_a_readiness_probe() {
    let deployment =
        Deployment::from_upstream(&Upstream::start_default()).without_env("MCPIZER_SHUTDOWN_DELAY");
    let output = deployment.serve().stop_process();
    assert!(!output.stderr.contains("--shutdown-delay"), "{output:?}");

    let gateway = deployment.serve();
    assert_eq!(gateway.get_readiness_status(), 200);
    gateway.process.send_signal(Signal::TERM);
    gateway.process.wait_for_stderr("the listener closes in 5s (--shutdown-delay)");
}

#[test]
fn sigint_and_stdio_have_no_delay() {
    let deployment = Deployment::from_upstream(&Upstream::start_default())
        .with_flags(&["--shutdown-delay", "1h"]);
    for (client_transport, signal) in
        [(ClientTransport::Http, Signal::INT), (ClientTransport::Stdio, Signal::TERM)]
    {
        let gateway = deployment.serve_on(client_transport);
        gateway.connect_client(ANA, Legacy).list_tools();
        gateway.process.send_signal(signal);
        assert_eq!(gateway.process.wait_for_exit().code, Some(0));
    }
}

#[test]
fn call_at_the_timeout_gets_an_error_response() {
    for (client_transport, era) in [
        (ClientTransport::Http, Modern),
        (ClientTransport::Http, Legacy),
        (ClientTransport::Stdio, Legacy),
    ] {
        let upstream = Upstream::start(Legacy, Stdio);
        let gateway = Deployment::from_upstream(&upstream)
            .with_flags(&["--shutdown-timeout", "0"])
            .serve_on(client_transport);
        let ana = gateway.connect_client(ANA, era);
        let steps = [build_wait_step("never")];
        let call = ana.start_steps(&steps);
        let params = json!({"name": "up__greet", "arguments": build_script_arguments(&steps)});
        let prompt = ana.start_request("prompts/get", params);
        let child = upstream.wait_for_call(1).pid;
        wait_until("the prompt is sent", || !upstream.list_received("prompts/get").is_empty());

        let output = gateway.stop_process();
        let (call, prompt) = (call.wait_for_response(), prompt.wait_for_response());
        assert_eq!([&call, &prompt].map(Message::expect_refusal_code), ["shutting_down"; 2]);
        assert!(call.expect_result()["isError"] == true && call.raw.contains("may have run"));
        assert_eq!(prompt.expect_error_code(), -31403);
        assert_eq!(output.code, Some(0), "{output:?}");
        assert!(output.stderr.contains("in flight call_count=2"), "{output:?}");
        let results = parse_records(&output.stderr, "result");
        assert_eq!(
            Vec::from_iter(results.iter().map(|result| &result["status"])),
            ["cancelled"; 2]
        );
        assert!(is_reaped(child));
    }
}

#[test]
fn second_signal_ends_a_keyed_call_and_its_retry_is_not_sent() {
    let upstream = Upstream::start(Legacy, Stdio);
    let deployment = Deployment::from_upstream(&upstream)
        .with_policy_value("/upstreams/0/tools/0/idempotency", "required")
        .with_flags(&["--shutdown-timeout", "1h"]);
    let mut arguments = build_script_arguments(&[build_wait_step("never")]);
    arguments["idempotencyKey"] = json!("key");
    let params = json!({"name": ECHO, "arguments": arguments});
    let gateway = deployment.serve();
    let ana = gateway.connect_client(ANA, Modern);
    let call = ana.start_request("tools/call", params.clone());
    upstream.wait_for_call(1);
    gateway.process.send_signal(Signal::TERM);
    wait_until_port_closes(&gateway);
    assert_eq!(gateway.stop_process().code, Some(0));
    assert_eq!(call.wait_for_response().expect_refusal_code(), "shutting_down");

    let retry = deployment.serve().connect_client(ANA, Modern).send_request("tools/call", params);
    assert_eq!((retry.expect_refusal_code(), upstream.list_calls().len()), ("outcome_unknown", 1));
}
