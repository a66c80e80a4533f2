//! `--max-bytes-in-flight` refuses requests, and makes results wait.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use crate::harness::*;

/// More than the socket buffers hold for a client that does not read.
const UNREAD_RESULT_SIZE: usize = 8_000_000;

fn build_deployment(upstream: &Upstream, max_bytes_in_flight: &str) -> Deployment {
    Deployment::from_upstream(upstream).with_flags(&["--max-bytes-in-flight", max_bytes_in_flight])
}

/// Sends a call whose result has `size` bytes of text, and reads nothing.
fn send_raw_call(gateway: &Gateway, caller: Caller, size: usize) -> TcpStream {
    let arguments = build_script_arguments(&[ScriptStep::FillText(size)]);
    let params = json!({"name": ECHO, "arguments": arguments});
    let body =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string();
    let head = build_raw_post(caller, &format!("content-length: {}", body.len()));
    let mut stream = gateway.open_socket();
    stream.write_all(&[head, body.into()].concat()).unwrap();
    stream
}

/// As [`send_raw_call`], and waits until the response has begun.
fn create_unread_result(gateway: &Gateway, caller: Caller) -> TcpStream {
    let stream = send_raw_call(gateway, caller, UNREAD_RESULT_SIZE);
    stream.peek(&mut [0]).unwrap();
    stream
}

/// Connects at the only revision that has batches.
fn connect_batch_client(gateway: &Gateway) -> Client {
    gateway.create_uninitialized_client(ANA, Legacy).with_revision("2025-03-26").connect()
}

/// Returns a call for each of `sizes`, whose result has that many bytes of text.
fn build_batch(client: &Client, sizes: &[usize]) -> Vec<Value> {
    let build_call = |size: &usize| {
        let arguments = build_script_arguments(&[ScriptStep::FillText(*size)]);
        client.build_request("tools/call", json!({"name": ECHO, "arguments": arguments}))
    };
    sizes.iter().map(build_call).collect()
}

#[track_caller]
fn assert_result_arrives(mut stream: TcpStream, size: usize) {
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.len() > size, "{response:.1000}");
}

#[test]
fn concurrent_results_beyond_the_limit_all_arrive() {
    for_each_upstream(|upstream| {
        let gateway = build_deployment(upstream, "512KiB").serve();
        let clients = [ANA, BO].map(|caller| gateway.connect_client(caller, Modern));
        let steps = [build_wait_step("gate"), ScriptStep::FillText(300_000)];
        let calls: Vec<_> = (0..8).map(|index| clients[index % 2].start_steps(&steps)).collect();
        upstream.wait_for_call(calls.len());
        upstream.open_gate("gate");
        for call in calls {
            assert_eq!(call.wait_for_response().expect_text().len(), 300_000);
        }
    });
}

#[test]
fn unread_results_of_two_principals_do_not_delay_a_third() {
    let upstream = Upstream::start(Modern, Json);
    let gateway = build_deployment(&upstream, "16000000").serve();
    let _unread = [ANA, BO].map(|caller| create_unread_result(&gateway, caller));
    let admin = gateway.connect_client(ADMIN, Modern);
    assert_eq!(admin.run_steps(&[ScriptStep::FillText(100_000)]).expect_text().len(), 100_000);
}

#[test]
fn result_waits_for_memory_beyond_the_upstream_timeout() {
    let check_transport = |transport_kind| {
        let upstream = Upstream::start(Modern, transport_kind);
        let deployment = build_deployment(&upstream, "1MiB");
        let gateway = deployment.serve();
        let unread = create_unread_result(&gateway, ANA);
        reload_policy(&gateway, &deployment.with_policy_value("/upstreams/0/timeout", "3s"));
        let waiting = send_raw_call(&gateway, ANA, 200_000);
        upstream.wait_for_call(2);
        waiting.set_read_timeout(Some(Duration::from_secs(4))).unwrap();
        assert!(waiting.peek(&mut [0]).is_err(), "the result must wait for the unread one");

        waiting.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        assert_result_arrives(unread, UNREAD_RESULT_SIZE);
        assert_result_arrives(waiting, 200_000);
    };
    thread::scope(|scope| {
        scope.spawn(|| check_transport(Json));
        check_transport(Stdio);
    });
}

#[test]
fn shared_process_is_read_for_a_principal_that_has_memory_left() {
    let upstream = Upstream::start(Modern, Stdio);
    let gateway = build_deployment(&upstream, "16MiB")
        .with_policy_value("/upstreams/0/isolation", "account")
        .serve();
    let unread = create_unread_result(&gateway, ANA);
    let waiting = send_raw_call(&gateway, ANA, 3_000_000);
    upstream.wait_for_call(2);
    let bo = gateway.connect_client(BO, Modern);
    assert_eq!(bo.run_steps(&[ScriptStep::FillText(100_000)]).expect_text().len(), 100_000);
    assert_result_arrives(waiting, 3_000_000);
    assert_result_arrives(unread, UNREAD_RESULT_SIZE);
}

#[test]
fn results_of_a_batch_that_exceed_the_limit_arrive_separately() {
    let upstream = Upstream::start(Modern, Json);
    let gateway = build_deployment(&upstream, "512KiB").serve();
    let ana = connect_batch_client(&gateway);
    let batch = build_batch(&ana, &[600_000; 3]);
    let messages = ana.build_post(&json!(batch)).send().read_messages();
    let sizes: Vec<_> = messages.iter().map(|message| message.expect_text().len()).collect();
    assert_eq!(sizes, [600_000; 3]);
}

#[test]
fn results_of_a_batch_that_exceed_the_limit_reach_a_json_only_client_in_one_array() {
    let upstream = Upstream::start(Modern, Json);
    let gateway = build_deployment(&upstream, "1MiB").serve();
    let ana = connect_batch_client(&gateway);
    for sizes in [&[1_100_000][..], &[1_100_000, 1_100_001], &[1, 1_100_000, 2, 1_100_001]] {
        let batch = build_batch(&ana, sizes);
        let exchange =
            ana.build_post(&json!(batch)).with_header("accept", "application/json").send();
        assert_eq!(exchange.get_header("content-type").as_deref(), Some("application/json"));
        let responses: Vec<Value> = serde_json::from_str(&exchange.read_body().raw).unwrap();
        assert_eq!(responses.len(), sizes.len());
        for (request, size) in batch.iter().zip(sizes) {
            let response = responses.iter().find(|response| response["id"] == request["id"]);
            let text = response.unwrap()["result"]["content"][0]["text"].as_str();
            assert_eq!(text.map(str::len), Some(*size));
        }
    }
}

#[test]
fn request_counts_once_for_each_copy_on_http_and_stdio() {
    let filter =
        json!({"id": "cards", "on": ["arguments"], "detect": ["payment-card"], "action": "redact"});
    for (client_transport, filters, admitted_count) in [
        (ClientTransport::Http, json!([]), 4),
        (ClientTransport::Http, json!([filter]), 2),
        (ClientTransport::Stdio, json!([]), 4),
    ] {
        let upstream = Upstream::start_default();
        let gateway = build_deployment(&upstream, "1700000")
            .with_policy_value("/filters", filters)
            .serve_on(client_transport);
        let ana = gateway.connect_client(ANA, Modern);
        let steps = [ScriptStep::SetText("x".repeat(100_000)), build_wait_step("gate")];
        let calls: Vec<_> = (0..admitted_count).map(|_| ana.start_steps(&steps)).collect();
        upstream.wait_for_call(admitted_count);
        assert!(ana.run_steps(&steps).raw.contains("overloaded"));
        upstream.open_gate("gate");
        assert!(calls.iter().all(|call| call.wait_for_response().expect_text().len() == 100_000));
    }
}

#[test]
fn batch_on_stdio_is_refused_beyond_the_limit() {
    let upstream = Upstream::start_default();
    let gateway = build_deployment(&upstream, "500000").serve_on(ClientTransport::Stdio);
    let ana = connect_batch_client(&gateway);
    let text_step = ScriptStep::SetText("x".repeat(100_000));
    let arguments = build_script_arguments(std::slice::from_ref(&text_step));
    let _open_call = ana.start_steps(&[text_step, build_wait_step("gate")]);
    upstream.wait_for_call(1);
    let request = ana.build_request("tools/call", json!({"name": ECHO, "arguments": arguments}));
    let batch = json!([request]).to_string();
    let response = ana.send_bytes(request, batch.as_bytes()).wait_for_any_response();
    assert!(response.raw.contains("overloaded"), "{:.1000}", response.raw);
    assert_eq!(upstream.list_calls().len(), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn idle_gateway_returns_the_memory_of_a_burst() {
    let upstream = Upstream::start(Modern, Json);
    let gateway = Deployment::from_upstream(&upstream).serve();
    let read_mebibytes = || read_status_field(gateway.process.get_id(), "RssAnon:").unwrap() >> 10;
    let idle_mebibytes = read_mebibytes();
    let streams = [(); 4].map(|()| create_unread_result(&gateway, ANA));
    assert!(read_mebibytes() > idle_mebibytes + 24);
    drop(streams);
    wait_until("the memory is returned", || read_mebibytes() < idle_mebibytes + 12);
}
