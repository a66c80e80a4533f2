//! HTTP/2 towards upstreams, negotiated through ALPN.

use crate::harness::*;

fn build_proxied_deployment(upstream: &Upstream, url: &str, certificate: &str) -> Deployment {
    let deployment =
        Deployment::from_upstream(upstream).with_policy_value("/upstreams/0/transport/url", url);
    deployment.write_file("ca.pem", certificate);
    deployment.with_env("SSL_CERT_FILE", "ca.pem")
}

fn start_proxied_gateway(upstream: &Upstream, max_streams: u32) -> (Gateway, Http2Proxy) {
    let proxy = Http2Proxy::start(upstream, max_streams);
    (build_proxied_deployment(upstream, &proxy.url, &proxy.certificate).serve(), proxy)
}

/// nginx sends `GOAWAY` after every third request, so calls also cross graceful shutdowns.
#[test]
fn each_http_transport_works_through_http2_server_needs_nginx() {
    for_each_upstream(|upstream| {
        if upstream.transport_kind == Stdio {
            return;
        }
        let nginx = Http2Nginx::start(upstream);
        let gateway = build_proxied_deployment(upstream, &nginx.url, &nginx.certificate).serve();
        let client = gateway.connect_client(ANA, Modern);
        assert_eq!(client.run_steps(&[ScriptStep::FillText(700_000)]).expect_text().len(), 700_000);
        let calls: Vec<_> = (0..10).map(|_| client.start_steps(&[])).collect();
        assert!(calls.iter().all(|call| call.wait_for_response().expect_text() == "done"));

        let deliveries = upstream.list_calls();
        assert_eq!(deliveries.len(), 11);
        for delivery in deliveries {
            assert_eq!(delivery.get_header("x-protocol"), Some("HTTP/2.0"));
            assert!(delivery.get_header("authorization").unwrap().contains(SECRET));
        }
    });
}

#[test]
fn concurrent_calls_share_connection_up_to_stream_limit() {
    for (max_streams, expected_connection_count) in [(100, 1), (3, 2)] {
        let upstream = Upstream::start(Modern, Json);
        let (gateway, proxy) = start_proxied_gateway(&upstream, max_streams);
        let client = gateway.connect_client(ANA, Modern);
        assert_eq!(client.call_tool(ECHO).expect_text(), "done");
        let start_call = |index: usize| {
            let call = client.start_steps(&[build_wait_step("gate")]);
            upstream.wait_for_call(index + 2);
            call
        };
        let calls: Vec<_> = (0..5).map(start_call).collect();
        upstream.open_gate("gate");
        assert!(calls.iter().all(|call| call.wait_for_response().expect_text() == "done"));
        assert_eq!(proxy.count_call_connections(), expected_connection_count);
    }
}

/// Each result exceeds its stream's window, so the waiting ones must not block the connection.
#[test]
fn results_that_wait_for_memory_share_a_connection() {
    let upstream = Upstream::start(Modern, Sse);
    let proxy = Http2Proxy::start(&upstream, 100);
    let gateway = build_proxied_deployment(&upstream, &proxy.url, &proxy.certificate)
        .with_flags(&["--max-bytes-in-flight", "1MiB"])
        .serve();
    let clients = [ANA, BO].map(|caller| gateway.connect_client(caller, Modern));
    assert_eq!(clients[0].call_tool(ECHO).expect_text(), "done");
    let steps = [build_wait_step("gate"), ScriptStep::FillText(800_000)];
    let calls: Vec<_> = (0..6).map(|index| clients[index % 2].start_steps(&steps)).collect();
    upstream.wait_for_call(calls.len() + 1);
    upstream.open_gate("gate");
    assert!(calls.iter().all(|call| call.wait_for_response().expect_text().len() == 800_000));
    assert_eq!(proxy.count_call_connections(), 1);
}

#[test]
fn call_is_retried_only_if_its_stream_was_refused() {
    for (fault, is_retried) in [
        (Http2Fault::RefuseStream, true),
        (Http2Fault::ResetAfterDelivery, false),
        (Http2Fault::GoAwayAfterDelivery, false),
    ] {
        let upstream = Upstream::start(Modern, Json);
        let (gateway, proxy) = start_proxied_gateway(&upstream, 100);
        let client = gateway.connect_client(ANA, Modern);
        proxy.fail_next_call(fault);
        let response = client.call_tool(ECHO);
        if is_retried {
            assert_eq!(response.expect_text(), "done");
        } else {
            assert_eq!(response.expect_refusal_code(), "upstream_unavailable", "{fault:?}");
        }
        assert_eq!(upstream.list_calls().len(), 1, "{fault:?}");
        wait_until("a later call succeeds", || !client.call_tool(ECHO).is_failure());
    }
}
