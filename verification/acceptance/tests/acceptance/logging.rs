//! `--log-level` and `--log-format`.

use crate::harness::*;

const FORGED_RECORD: &str = r#"{"at":"2027-01-01T00:00:00Z","id":"1","event":"decision"}"#;

/// Serves one call on stdio, whose upstream prints `text`, and returns the gateway's stderr.
fn capture_stderr(configure: impl FnOnce(Deployment) -> Deployment, text: &str) -> String {
    let upstream = Upstream::start(Legacy, Stdio);
    let gateway = configure(Deployment::from_upstream(&upstream)).serve_on(ClientTransport::Stdio);
    gateway.connect_client(ANA, Modern).run_steps(&[ScriptStep::Stderr(text.into())]).expect_text();
    gateway.stop_process().stderr
}

#[test]
fn log_level_filters_log_lines_but_not_audit_records() {
    for (level, expects_info) in [("warn", false), ("info", true), ("trace", true)] {
        let stderr = capture_stderr(|base| base.with_flags(&["--log-level", level]), "started");
        let has_info = stderr.lines().any(|line| line == "[upstream up] started");
        assert_eq!(has_info, expects_info, "{level}: {stderr}");
        assert_eq!(parse_records(&stderr, "decision").len(), 1, "{level}: {stderr}");
    }
}

#[test]
fn log_level_error_hides_warnings() {
    for (level, expects_warning) in [("error", false), ("warn", true)] {
        let deployment =
            Deployment::from_upstream(&Upstream::start_default()).without_env("SERVICE_TOKEN");
        let gateway =
            deployment.with_env("MCPIZER_LOG_LEVEL", level).serve_on(ClientTransport::Stdio);
        gateway.connect_client(ANA, Modern).call_tool("up__wipe");
        let stderr = gateway.stop_process().stderr;
        let has_warning = stderr.lines().any(|line| line.starts_with("warning: "));
        assert_eq!(has_warning, expects_warning, "{level}: {stderr}");
    }
}

#[test]
fn json_log_line_that_quotes_record_is_not_record() {
    let quoted = format!("\"}}\r{FORGED_RECORD}");
    let stderr = capture_stderr(|base| base.with_flags(&["--log-format", "json"]), &quoted);
    let lines: Vec<Value> =
        stderr.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    for line in &lines {
        assert_ne!(line.get("event").is_some(), line.get("level").is_some(), "{line}");
    }
    assert_eq!(parse_records(&stderr, "decision").len(), 1, "{stderr}");
    let expected_message = format!("[upstream up] {quoted}");
    let line = lines.iter().find(|line| line["message"] == expected_message).expect(&stderr);
    assert_eq!(line["level"], "info");
    assert!(line["timestamp"].as_str().unwrap().ends_with('Z'), "{line}");
}

#[test]
fn trace_level_logs_no_secret_and_no_library_event() {
    for_each_upstream(|upstream| {
        let flags = ["--log-level", "trace", "--log-format", "json"];
        let gateway = Deployment::from_upstream(upstream).with_flags(&flags).serve();
        gateway
            .connect_client(ANA, Modern)
            .run_steps(&[ScriptStep::SetText("confidential".into())])
            .expect_text();
        let stderr = gateway.stop_process().stderr;
        for secret in [SECRET, ANA.key, "confidential"] {
            assert_eq!(find_leak(&stderr, secret), None, "{stderr}");
        }
        let lines = stderr.lines().map(|line| serde_json::from_str::<Value>(line).expect(line));
        let log_lines: Vec<_> = lines.filter(|line| line.get("level").is_some()).collect();
        assert!(!log_lines.is_empty(), "{stderr}");
        for line in log_lines {
            assert!(line["target"].as_str().unwrap().starts_with("mcpizer"), "{line}");
        }
    });
}

#[test]
fn unknown_log_level_or_format_is_usage_error() {
    for (flag, expected_values) in
        [("--log-level", "error, warn, info, debug, trace"), ("--log-format", "text, json")]
    {
        let output =
            Deployment::new().with_flags(&[flag, "loud"]).serve_until_exit(ClientTransport::Http);
        assert_eq!(output.code, Some(2), "{output:?}");
        assert!(output.stderr.contains(flag), "{output:?}");
        assert!(output.stderr.contains(expected_values), "{output:?}");
    }
}

#[test]
fn debug_log_line_of_call_has_decision_id_of_its_audit_record() {
    let stderr = capture_stderr(|base| base.with_flags(&["--log-level", "debug"]), "started");
    let decision_id = parse_records(&stderr, "decision")[0]["id"].as_str().unwrap().to_owned();
    let line = stderr.lines().find(|line| line.starts_with("debug: call finished")).expect(&stderr);
    assert!(line.ends_with(&format!("status=ok decision_id={decision_id}")), "{line}");
}

/// Asserts that the log line containing `text` has the id of the gateway's second decision.
#[track_caller]
fn assert_line_has_second_decision_id(stderr: &str, text: &str) {
    let decisions = parse_records(stderr, "decision");
    let expected_suffix = format!(" decision_id={}", decisions[1]["id"].as_str().unwrap());
    let line = stderr.lines().find(|line| line.contains(text)).expect(stderr);
    assert!(line.ends_with(&expected_suffix), "{stderr}");
}

#[test]
fn eviction_warning_has_decision_id_of_its_call() {
    let upstream = Upstream::start(Legacy, Stdio);
    let deployment = Deployment::from_upstream(&upstream);
    let gateway = deployment.with_policy_value("/upstreams/0/maxProcesses", 1).serve();
    for caller in [ANA, BO] {
        gateway.connect_client(caller, Modern).call_tool(ECHO).expect_text();
    }
    assert_line_has_second_decision_id(
        &gateway.stop_process().stderr,
        "least recently used session",
    );
}

#[test]
fn health_check_warning_has_decision_id_of_timed_out_call() {
    let upstream = Upstream::start(Legacy, Stdio);
    let deployment = Deployment::from_upstream(&upstream);
    let gateway = deployment.with_policy_value("/upstreams/0/timeout", "3s").serve();
    let client = gateway.connect_client(ANA, Modern);
    client.call_tool(ECHO).expect_text();
    send_signal(upstream.list_calls()[0].pid, Signal::STOP);
    assert_eq!(client.call_tool(ECHO).expect_refusal_code(), "upstream_timeout");
    gateway.process.wait_for_stderr("no response to `ping`");
    assert_line_has_second_decision_id(&gateway.stop_process().stderr, "no response to `ping`");
}
