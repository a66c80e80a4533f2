//! `--recorder otlp`

use std::time::Duration;

use mcpizer_acceptance::collector::convert_attributes;

use crate::harness::*;

const TOKEN: &str = "collector-token-4e81b7c2d09a";

fn build_deployment(upstream: &Upstream, collector: &OtlpCollector) -> Deployment {
    Deployment::from_upstream(upstream)
        .with_collector(collector)
        .with_env("OTEL_EXPORTER_OTLP_HEADERS", &format!("Authorization=Bearer%20{TOKEN}"))
}

/// Makes one decision that has no result, and returns the gateway's stderr.
fn run_denied_call(deployment: &Deployment, collector: &OtlpCollector, exports: usize) -> String {
    let gateway = deployment.serve();
    gateway.connect_client(ANA, Modern).call_tool("up__wipe").expect_refusal();
    wait_until("the exports arrive", || collector.list_exports().len() >= exports);
    let output = gateway.stop_process();
    assert_eq!((output.code, find_leak(&output.stderr, TOKEN)), (Some(0), None), "{output:?}");
    output.stderr
}

#[test]
fn otlp_export_follows_otel_environment_variables() {
    let (upstream, collector) = (Upstream::start_default(), OtlpCollector::start());
    let deployment = Deployment::from_upstream(&upstream)
        .with_env("MCPIZER_RECORDER", "otlp,stderr")
        .with_env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("{}/base/", collector.get_url()))
        .with_env("OTEL_EXPORTER_OTLP_LOGS_HEADERS", "x-team = a%2Cb")
        .with_env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
        .with_env("OTEL_SERVICE_NAME", "front-door")
        .with_env("OTEL_RESOURCE_ATTRIBUTES", "service.name=other,region=north");
    let stderr = run_denied_call(&deployment, &collector, 1);
    assert_eq!(collector.list_records(), parse_records(&stderr, "decision"));

    let export = collector.list_exports().remove(0);
    let headers = ["content-type", "content-encoding", "x-team"].map(|name| &export.headers[name]);
    assert_eq!(headers, ["application/x-protobuf", "gzip", "a,b"]);
    assert_eq!(export.path, "/base/v1/logs");
    let resource =
        convert_attributes(&export.request.resource_logs[0].resource.as_ref().unwrap().attributes);
    assert_eq!([&resource["service.name"], &resource["region"]], ["front-door", "north"]);

    let log = export.iter_logs().next().unwrap();
    assert_eq!(
        (&*log.event_name, log.severity_number().as_str_name()),
        ("mcpizer.decision", "SEVERITY_NUMBER_WARN")
    );
    let fields = convert_attributes(&log.attributes);
    assert_eq!(
        [&fields["mcpizer.principal"], &fields["mcpizer.code"]],
        ["ana-key:ana", "no_grant_matches"]
    );
    let timestamp: jiff::Timestamp =
        collector.list_records()[0]["at"].as_str().unwrap().parse().unwrap();
    assert_eq!(i128::from(log.time_unix_nano), timestamp.as_nanosecond());
}

#[test]
fn retryable_export_failure_is_retried_until_accepted() {
    let (upstream, collector) = (Upstream::start_default(), OtlpCollector::start());
    let failures = [
        CollectorBehavior::Fail(502),
        CollectorBehavior::Fail(503),
        CollectorBehavior::Fail(504),
        CollectorBehavior::Disconnect,
        CollectorBehavior::Hang,
    ];
    collector.queue_behaviors(&failures);
    let deployment =
        build_deployment(&upstream, &collector).with_env("OTEL_EXPORTER_OTLP_TIMEOUT", "2000");
    let stderr = run_denied_call(&deployment, &collector, 6);
    let exports = collector.list_exports();
    assert!(exports.iter().all(|export| export.request == exports[0].request));
    assert_eq!((collector.list_records().len(), parse_records(&stderr, "decision").len()), (1, 0));
    assert_eq!(stderr.matches("collector is unavailable").count(), 1, "{stderr}");
    assert!(
        stderr.contains("502 Bad Gateway") && stderr.contains("is available again"),
        "{stderr}"
    );
}

#[test]
fn export_retry_honors_retry_after_header() {
    let (upstream, collector) = (Upstream::start_default(), OtlpCollector::start());
    collector.queue_behaviors(&[
        CollectorBehavior::Throttle("2"),
        CollectorBehavior::Throttle("Sun, 06 Nov 1994 08:49:37 GMT"),
    ]);
    run_denied_call(&build_deployment(&upstream, &collector), &collector, 3);
    let exports = collector.list_exports();
    assert!(exports[1].received_at - exports[0].received_at >= Duration::from_secs(2));
    assert_eq!(collector.list_records().len(), 1);
}

#[test]
fn non_retryable_export_failure_writes_records_and_reason_to_stderr() {
    let upstream = Upstream::start_default();
    for (behavior, expected_message) in [
        (CollectorBehavior::Fail(400), "the collector responded with 400 Bad Request: no good"),
        (CollectorBehavior::Fail(401), "Bearer [redacted]"),
        (CollectorBehavior::Fail(500), "the collector responded with 500"),
        (CollectorBehavior::Reject(1), "the collector rejected 1 of the records: no good"),
        (CollectorBehavior::RespondWithHtml, "the collector responded with an HTML page"),
    ] {
        let collector = OtlpCollector::start();
        collector.set_behavior(behavior);
        let stderr = run_denied_call(&build_deployment(&upstream, &collector), &collector, 1);
        let [export] = &collector.list_exports()[..] else { panic!("{behavior:?} was retried") };
        assert_eq!(parse_records(&stderr, "decision"), export.decode_records());
        assert!(stderr.contains(expected_message), "{stderr}");
    }
}

#[test]
fn full_export_queue_refuses_calls_and_retains_records_of_delivered_calls() {
    let (upstream, collector) =
        (Upstream::start_default().with_declared_script(), OtlpCollector::start());
    collector.set_behavior(CollectorBehavior::Fail(503));
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let map_names_to =
        |value: Value| names.iter().map(|name| (*name, value.clone())).collect::<Value>();
    let gateway = build_deployment(&upstream, &collector)
        .with_policy_value("/capabilities/0/parameters", map_names_to(json!("string")))
        .with_policy_value("/upstreams/0/tools/0/parameters", map_names_to(json!("/script")))
        .with_policy_value("/audit", json!({"parameters": names}))
        .serve();
    let ana = gateway.connect_client(ANA, Modern);
    ana.call_tool(ECHO).expect_text();
    gateway.process.wait_for_stderr("the OTLP collector is unavailable");
    assert_eq!(gateway.get_readiness_status(), 200);
    let large_params = json!({"name": ECHO, "arguments": {"script": vec!["x".repeat(256); 64]}});
    let refusal = (0..100)
        .map(|_| ana.send_request("tools/call", large_params.clone()))
        .find(Message::is_failure);
    assert_eq!(refusal.unwrap().expect_refusal_code(), "audit_unavailable");
    assert_eq!(gateway.get_readiness_status(), 503);

    collector.set_behavior(CollectorBehavior::Accept);
    wait_until("`/ready` recovers without a call", || gateway.get_readiness_status() == 200);
    wait_until("a call succeeds", || !ana.call_tool(ECHO).is_failure());
    gateway.stop_process();
    let exported_records = collector.list_records();
    let allowed = exported_records.iter().filter(|record| record["outcome"] == "allow").count();
    assert!(allowed > 10 && allowed == upstream.list_calls().len(), "{allowed}");
    assert!(exported_records.iter().any(|record| record["event"] == "lost"));
}

#[test]
fn shutdown_flushes_queue_to_collector_or_stderr() {
    let upstream = Upstream::start_default();
    for (behavior, exported_count, printed_count) in
        [(CollectorBehavior::Accept, 2, 0), (CollectorBehavior::Hang, 0, 1)]
    {
        let collector = OtlpCollector::start();
        collector.set_behavior(behavior);
        let gateway = build_deployment(&upstream, &collector)
            .with_env("OTEL_EXPORTER_OTLP_TIMEOUT", "0")
            .serve();
        gateway.connect_client(ANA, Modern).call_tool(ECHO).expect_text();
        let output = gateway.stop_process();
        assert_eq!((output.code, collector.list_records().len()), (Some(0), exported_count));
        assert_eq!(
            ["decision", "result"].map(|event| parse_records(&output.stderr, event).len()),
            [printed_count; 2]
        );
    }
}

#[test]
fn tls_collector_is_verified_with_configured_certificate() {
    let (upstream, collector) = (Upstream::start_default(), OtlpCollector::start());
    let tls_proxy = TlsProxy::from_port("127.0.0.1", collector.address.port());
    let deployment = Deployment::from_upstream(&upstream)
        .with_flags(&["--recorder", "otlp", "--otlp-endpoint", &tls_proxy.url])
        .with_env("OTEL_EXPORTER_OTLP_CERTIFICATE", "ca.pem");
    deployment.write_file("ca.pem", &tls_proxy.certificate);
    run_denied_call(&deployment, &collector, 1);
    assert_eq!(collector.list_records().len(), 1);
}

#[test]
fn grpc_protocol_fails_startup_and_names_supported_protocol() {
    let (upstream, collector) = (Upstream::start_default(), OtlpCollector::start());
    let deployment =
        build_deployment(&upstream, &collector).with_env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    let output = deployment.serve_until_exit(ClientTransport::Http);
    assert!(output.code == Some(2) && output.stderr.contains("to `http/protobuf`"), "{output:?}");
}
