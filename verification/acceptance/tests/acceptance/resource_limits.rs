//! No caller, and no slow peer, can starve the others.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::harness::*;

#[test]
fn max_open_calls_is_enforced_per_principal() {
    let upstream = Upstream::start_default();
    let limit = json!({"calls": 3, "per": "1h"});
    let gateway = Deployment::from_upstream(&upstream)
        .with_policy_value("/grants/0/limits", limit)
        .with_flags(&["--max-open-calls", "2"])
        .serve();
    let (legacy, modern) =
        (gateway.connect_client(ANA, Legacy), gateway.connect_client(ANA, Modern));
    let open = [
        legacy.start_steps(&[build_wait_step("gate")]),
        modern.start_steps(&[build_wait_step("gate")]),
    ];
    upstream.wait_for_call(2);
    assert_eq!(modern.call_tool(ECHO).expect_refusal_code(), "overloaded");
    assert_eq!(gateway.connect_client(BO, Modern).call_tool(ECHO).expect_text(), "done");

    upstream.open_gate("gate");
    assert!(open.iter().all(|call| call.wait_for_response().expect_text() == "done"));
    assert_eq!(modern.call_tool(ECHO).expect_text(), "done");
}

#[test]
fn cancelled_call_releases_its_permit() {
    for era in Era::BOTH {
        let upstream = Upstream::start_default();
        let gateway =
            Deployment::from_upstream(&upstream).with_flags(&["--max-open-calls", "1"]).serve();
        let ana = gateway.connect_client(ANA, era);
        let call = ana.start_steps(&[build_wait_step("never")]);
        upstream.wait_for_call(1);
        call.cancel();
        wait_until("the next call is served", || !ana.call_tool(ECHO).is_failure());
    }
}

#[test]
fn call_awaiting_input_at_legacy_upstream_counts_as_open() {
    let upstream = Upstream::start_default();
    let gateway =
        Deployment::from_upstream(&upstream).with_flags(&["--max-open-calls", "1"]).serve();
    let ana = gateway.connect_client(ANA, Modern);
    let call = ana.start_steps(&[build_elicitation_step("Name?")]);
    let input_request = call.wait_for_input_request();
    assert_eq!(ana.call_tool(ECHO).expect_refusal_code(), "overloaded");
    assert!(
        call.send_input_response(&input_request, &build_accept_response("Ada"))
            .wait_for_response()
            .expect_text()
            .contains("Ada")
    );
}

#[test]
fn max_streams_is_enforced_per_principal_across_eras() {
    let gateway = Deployment::from_upstream(&Upstream::start_default())
        .with_flags(&["--max-streams", "2"])
        .serve();
    let (first, second, modern) = (
        gateway.connect_client(ANA, Legacy),
        gateway.connect_client(ANA, Legacy),
        gateway.connect_client(ANA, Modern),
    );
    let (stream, _second_stream) = (first.watch_resources(&[]), modern.watch_resources(&[]));
    let listen = modern.build_request(
        "subscriptions/listen",
        json!({"notifications": {"toolsListChanged": true}}),
    );
    assert_eq!(
        (second.open_stream().get_status(), modern.build_post(&listen).send().get_status()),
        (429, 429)
    );
    assert_eq!(gateway.connect_client(BO, Legacy).open_stream().get_status(), 200);

    drop(stream);
    wait_until("the closed stream releases its permit", || {
        second.open_stream().get_status() == 200
    });
}

#[test]
fn max_sessions_evicts_principals_least_recently_used_idle_session() {
    let upstream = Upstream::start_default();
    let gateway = Deployment::from_upstream(&upstream).with_flags(&["--max-sessions", "3"]).serve();
    let (bo_client, busy) = (gateway.connect_subscriber(BO), gateway.connect_subscriber(ANA));
    let call = busy.start_steps(&[build_wait_step("gate")]);
    upstream.wait_for_call(1);
    let (used, unused) = (gateway.connect_subscriber(ANA), gateway.connect_subscriber(ANA));
    used.list_tools();
    let newest = gateway.connect_subscriber(ANA);

    let statuses = [&bo_client, &busy, &used, &unused, &newest]
        .map(|client| client.build_call_post().send().get_status());
    assert_eq!(statuses, [200, 200, 200, 404, 200]);
    upstream.open_gate("gate");
    call.wait_for_response().expect_text();
}

#[test]
fn bytes_in_flight_are_bounded_and_released() {
    let upstream = Upstream::start_default();
    let gateway = Deployment::from_upstream(&upstream)
        .with_flags(&[
            "--max-body",
            "1MiB",
            "--max-result",
            "1MiB",
            "--max-bytes-in-flight",
            "4MiB",
        ])
        .serve();
    let [ana, bo, admin] = [ANA, BO, ADMIN].map(|caller| gateway.connect_client(caller, Modern));
    let large_steps = [
        ScriptStep::SetText("x".repeat(900_000)),
        build_wait_step("gate"),
        ScriptStep::SetText("done".into()),
    ];
    let is_overloaded = |client: &Client| {
        client.start_steps(&large_steps).wait_for_response().raw.contains("overloaded")
    };

    let ana_call = ana.start_steps(&large_steps);
    upstream.wait_for_call(1);
    assert!(is_overloaded(&ana), "one principal must not exhaust --max-bytes-in-flight");
    let bo_call = bo.start_steps(&large_steps);
    upstream.wait_for_call(2);
    assert!(is_overloaded(&admin));
    assert_eq!(admin.call_tool(ECHO).expect_text(), "done");

    upstream.open_gate("gate");
    assert!(
        [ana_call, bo_call].iter().all(|call| call.wait_for_response().expect_text() == "done")
    );
    for _ in 0..5 {
        assert_eq!(admin.run_steps(&large_steps).expect_text(), "done");
    }
}

#[test]
fn slow_sender_is_disconnected() {
    let gateway = Deployment::from_upstream(&Upstream::start_default())
        .with_flags(&["--slow-peer-timeout", "1s"])
        .serve();
    let head = build_raw_post(ANA, "content-length: 100");
    let prefixes = [Vec::new(), head[..20].to_vec(), [&head[..], b"{\"jsonrpc\""].concat()];
    let peers = prefixes.map(|prefix| {
        let mut stream = gateway.open_socket();
        stream.write_all(&prefix).unwrap();
        stream
    });
    assert_eq!(gateway.connect_client(BO, Modern).list_tools(), ["up__echo"]);
    for mut peer in peers {
        peer.read_to_end(&mut Vec::new()).expect("the gateway closes the connection");
    }
}

/// Opens `count` connections that send only `bytes`. Returns them and the first response status.
fn send_partial_requests(
    gateway: &Gateway,
    count: usize,
    bytes: &[u8],
) -> (Vec<TcpStream>, String) {
    let open = |_| {
        let mut stream = gateway.open_socket();
        stream.write_all(bytes).ok();
        stream.set_nonblocking(true).unwrap();
        stream
    };
    let (connections, mut line): (Vec<_>, _) = ((0..count).map(open).collect(), [0; 12]);
    wait_until("a connection is refused", || {
        connections.iter().any(|mut peer| peer.read_exact(&mut line).is_ok())
    });
    (connections, String::from_utf8_lossy(&line[9..]).into_owned())
}

#[test]
fn incomplete_anonymous_requests_use_bounded_memory_and_block_no_caller() {
    let upstream = Upstream::start_default();
    let gateway = Deployment::from_upstream(&upstream).with_sign_in().serve();
    let (bo, padding) = (gateway.connect_client(BO, Modern), "x".repeat(120_000));
    for prefix in [
        format!("POST /mcp HTTP/1.1\r\nx: {padding}"),
        format!("POST /oauth/token HTTP/1.1\r\nx: {padding}\r\ncontent-length: 1\r\n\r\n"),
        format!("POST /oauth/token HTTP/1.1\r\ncontent-length: 130000\r\n\r\n{padding}"),
    ] {
        let (connections, status) = send_partial_requests(&gateway, 200, prefix.as_bytes());
        assert_eq!(status, "503");
        assert_eq!(bo.run_steps(&[ScriptStep::SetText(padding.clone())]).expect_text(), padding);
        drop(connections);
        let large_form =
            gateway.build_request("POST", "/oauth/token").with_header("x", &padding).with_body("a");
        wait_until("the memory reservation is released", || {
            matches!(large_form.clone().send().get_status(), 400 | 401)
        });
    }
}

#[test]
fn incomplete_requests_are_limited_per_principal() {
    let upstream = Upstream::start_default();
    let gateway = Deployment::from_upstream(&upstream).serve();
    let (connections, status) =
        send_partial_requests(&gateway, 1025, &build_raw_post(ANA, "content-length: 100"));
    assert_eq!(status, "429");
    assert_eq!(gateway.connect_client(BO, Modern).call_tool(ECHO).expect_text(), "done");
    drop(connections);
}

#[test]
fn slow_reader_is_disconnected() {
    let upstream = Upstream::start(Legacy, Stdio);
    let gateway = Deployment::from_upstream(&upstream)
        .with_policy_value("/upstreams/0/isolation", "account")
        .with_flags(&["--slow-peer-timeout", "1s"])
        .serve();
    let params = json!({"name": ECHO, "arguments": build_script_arguments(&[ScriptStep::FillText(12_000_000)])});
    let body =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string();
    let mut peer = gateway.open_socket();
    peer.write_all(
        &[build_raw_post(ANA, &format!("content-length: {}", body.len())), body.into()].concat(),
    )
    .unwrap();
    peer.read_exact(&mut [0]).unwrap();

    assert_eq!(gateway.connect_client(BO, Modern).call_tool(ECHO).expect_text(), "done");
    wait_until("the gateway closes the connection", || peer.write_all(b"\r\n").is_err());
}

#[test]
fn slow_peer_timeout_ignores_idle_stream_and_long_call() {
    let upstream = Upstream::start_default();
    let gateway =
        Deployment::from_upstream(&upstream).with_flags(&["--slow-peer-timeout", "1s"]).serve();
    let ana = gateway.connect_client(ANA, Legacy);
    let stream = ana.watch_resources(&["note://public/a"]);
    assert_eq!(ana.run_steps(&[ScriptStep::SleepMs(2500)]).expect_text(), "done");
    upstream
        .send_notification("notifications/resources/updated", &json!({"uri": "note://public/a"}));
    stream.wait_for_notification("notifications/resources/updated");
}

#[test]
fn batch_is_refused_if_responses_could_exceed_memory_budget() {
    let upstream = Upstream::start_default();
    let gateway =
        Deployment::from_upstream(&upstream).with_flags(&["--max-bytes-in-flight", "1MiB"]).serve();
    let ana =
        gateway.create_uninitialized_client(ANA, Legacy).with_revision("2025-03-26").connect();
    let status = |count| {
        let lists: Vec<_> =
            (0..count).map(|_| ana.build_request("tools/list", json!({}))).collect();
        ana.build_post(&json!(lists)).send().get_status()
    };
    assert_eq!([status(100), status(10)], [429, 200]);
}
