//! HTTP/2 with prior knowledge, against Node.js's client.

use super::{Http2Client, build_http2_call};
use crate::harness::*;

fn connect_client(gateway: &Gateway) -> Http2Client {
    Http2Client::connect(&format!("http://127.0.0.1:{}", gateway.port()), &json!({}))
}

#[test]
fn concurrent_calls_and_event_streams_share_one_connection() {
    let upstream = Upstream::start(Legacy, Sse);
    let gateway = Deployment::from_upstream(&upstream).serve();
    let client = connect_client(&gateway);
    let streamed_steps = [ScriptStep::Progress("half".into()), build_wait_step("gate")];
    client.send_request(&build_http2_call("streamed", ANA.key, &streamed_steps));
    upstream.wait_for_call(1);
    let large_text = "x".repeat(2 << 20);
    let large = client.fetch_response(&build_http2_call(
        "large",
        BO.key,
        &[ScriptStep::SetText(large_text.clone())],
    ));
    assert!(large.starts_with("200 {") && large.contains(&large_text));
    assert!(client.fetch_response(&build_http2_call("wrong", "wrong", &[])).starts_with("401"));
    upstream.open_gate("gate");
    let streamed = client.wait_for_response("streamed");
    assert!(streamed.contains("notifications/progress") && streamed.contains("done"), "{streamed}");
}

#[test]
fn authority_is_checked_like_host_header() {
    let upstream = Upstream::start_default();
    let gateway = Deployment::from_upstream(&upstream).serve();
    let client = connect_client(&gateway);
    for (authority, expected) in [("other.example", "403"), ("localhost", "200")] {
        let mut call = build_http2_call(authority, ANA.key, &[]);
        call["headers"][":authority"] = json!(authority);
        assert!(client.fetch_response(&call).starts_with(expected), "{authority}");
        let headers = json!({":path": "/health", ":authority": authority});
        let probe = json!({"id": format!("probe-{authority}"), "headers": headers});
        assert!(client.fetch_response(&probe).starts_with(expected), "{authority}");
    }
    assert_eq!(upstream.list_calls().len(), 1);
}

#[test]
fn streams_headers_and_bodies_are_limited() {
    let flags = ["--max-body", "1000", "--slow-peer-timeout", "2s"];
    let gateway = Deployment::from_upstream(&Upstream::start_default()).with_flags(&flags).serve();
    let client = connect_client(&gateway);
    let settings = client.0.wait_for_stdout("settings");
    assert!(settings.contains(r#""maxConcurrentStreams":100,"#), "{settings}");
    for (id, field_size, expected) in [("small", 31_000, "200"), ("large", 33_000, "431")] {
        let headers = json!({":path": "/health", "padding": "a".repeat(field_size)});
        let response = client.fetch_response(&json!({"id": id, "headers": headers}));
        assert!(response.starts_with(expected), "{response}");
    }
    let oversized =
        build_http2_call("oversized", ANA.key, &[ScriptStep::SetText("x".repeat(1000))]);
    assert!(client.fetch_response(&oversized).starts_with("413"));
    let mut unfinished = build_http2_call("unfinished", ANA.key, &[]);
    unfinished["mode"] = json!("unfinished");
    assert!(client.fetch_response(&unfinished).starts_with("408"));
}

#[test]
fn unfinished_streams_are_charged_to_memory_budget() {
    let upstream = Upstream::start_default();
    let gateway = Deployment::from_upstream(&upstream).with_sign_in().serve();
    let (headers, body) =
        (json!({":method": "POST", ":path": "/oauth/token"}), "x".repeat(128 << 10));
    let form = json!({"id": "form", "headers": headers, "body": body, "mode": "unfinished"});
    // Each connection takes 13 MiB of the 16 MiB.
    let [_first, second] = [(); 2].map(|()| {
        let client = connect_client(&gateway);
        (0..99).for_each(|_| client.send_request(&form));
        assert!(client.fetch_response(&build_http2_call("call", BO.key, &[])).contains("done"));
        client
    });
    assert!(second.wait_for_response("form").starts_with("503"));
}

#[test]
fn response_to_head_has_no_body() {
    let gateway = Deployment::from_upstream(&Upstream::start_default()).serve();
    let client = connect_client(&gateway);
    for (path, expected) in [("/health", "200 "), ("/mcp", "405 ")] {
        let request = json!({"id": path, "headers": {":method": "HEAD", ":path": path}});
        assert_eq!(client.fetch_response(&request), expected);
    }
}

#[test]
fn stream_reset_cancels_modern_call() {
    let upstream = Upstream::start_default();
    let gateway = Deployment::from_upstream(&upstream).serve();
    let client = connect_client(&gateway);
    let params =
        json!({"name": ECHO, "arguments": build_script_arguments(&[build_wait_step("never")])});
    let mut call = build_http2_call("call", ANA.key, &[]);
    call["body"] = gateway
        .create_uninitialized_client(ANA, Modern)
        .build_request("tools/call", params)
        .to_string()
        .into();
    call["headers"]["mcp-protocol-version"] = json!(Modern.get_revision());
    call["headers"]["mcp-method"] = json!("tools/call");
    call["headers"]["mcp-name"] = json!(ECHO);
    client.send_request(&call);
    let delivery = upstream.wait_for_call(1);
    client.send_request(&json!({"id": "call", "mode": "cancel"}));
    wait_until("the upstream call is cancelled", || upstream.is_cancelled(&delivery));
}

#[test]
fn client_that_withholds_flow_control_credit_is_disconnected() {
    let upstream = Upstream::start_default();
    let gateway =
        Deployment::from_upstream(&upstream).with_flags(&["--slow-peer-timeout", "2s"]).serve();
    let client = connect_client(&gateway);
    let mut call = build_http2_call("call", ANA.key, &[ScriptStep::FillText(4_000_000)]);
    call["mode"] = json!("unread");
    client.send_request(&call);
    upstream.wait_for_call(1);
    client.0.wait_for_stdout("disconnected");
}

#[test]
fn idle_connection_gets_goaway() {
    let upstream = Upstream::start_default();
    let gateway =
        Deployment::from_upstream(&upstream).with_flags(&["--idle-timeout", "1s"]).serve();
    let client = connect_client(&gateway);
    let call = build_http2_call("call", ANA.key, &[ScriptStep::SleepMs(1500)]);
    assert!(client.fetch_response(&call).contains("done"));
    client.0.wait_for_stdout("goaway");
}

#[test]
fn shutdown_drains_open_stream() {
    let upstream = Upstream::start_default();
    let gateway = Deployment::from_upstream(&upstream).serve();
    let client = connect_client(&gateway);
    client.send_request(&build_http2_call("call", ANA.key, &[build_wait_step("gate")]));
    upstream.wait_for_call(1);
    gateway.process.send_signal(Signal::TERM);
    client.0.wait_for_stdout("goaway");
    upstream.open_gate("gate");
    assert!(client.wait_for_response("call").contains("done"));
    assert_eq!(gateway.process.wait_for_exit().code, Some(0));
}

#[test]
fn stream_at_the_shutdown_timeout_gets_an_error_response() {
    let upstream = Upstream::start_default();
    let gateway =
        Deployment::from_upstream(&upstream).with_flags(&["--shutdown-timeout", "0"]).serve();
    let client = connect_client(&gateway);
    client.send_request(&build_http2_call("call", ANA.key, &[build_wait_step("never")]));
    upstream.wait_for_call(1);
    gateway.process.send_signal(Signal::TERM);
    let response = client.wait_for_response("call");
    assert!(response.starts_with("200 ") && response.contains("shutting_down"), "{response}");
}
