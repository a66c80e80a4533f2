//! Each abuse is rejected in bounded memory, while a well-behaved caller is still served.

mod load_test;
mod memory_cap;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use crate::harness::*;
use load_test::{LoadGroup, assert_deployment_survives_load, assert_survives_load};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;
const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";

#[test]
#[ignore = "run by verification/stress abuse"]
fn slow_senders() {
    let partial_requests =
        [b"POST /mcp HTTP/1.1\r\nx: ".to_vec(), build_raw_post(ANA, "content-length: 9999")];
    assert_survives_load(|gateway| {
        let silent = LoadGroup::new(gateway, 2000, b"");
        let [heads, bodies] =
            partial_requests.each_ref().map(|bytes| LoadGroup::new(gateway, 1000, bytes));
        thread::scope(|scope| {
            scope.spawn(|| heads.send_slowly(b'x'));
            bodies.send_slowly(b'x');
        });
        silent.count_outcomes(&["no response"]);
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn unfinished_heads() {
    let head = format!("POST /mcp HTTP/1.1\r\nx: {}", "x".repeat(127 * KIB));
    assert_survives_load(|gateway| {
        drop(
            LoadGroup::new(gateway, 2500, head.as_bytes()).count_outcomes(&["no response", "503"]),
        );
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn unfinished_forms() {
    let form = build_anonymous_post("/oauth/token", FORM, &"x".repeat(128 * KIB));
    assert_survives_load(|gateway| {
        drop(
            LoadGroup::new(gateway, 3000, &form[..form.len() - 1]).count_outcomes(&["408", "503"]),
        );
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn unfinished_calls() {
    let call = build_padded_call(&[], 64 * KIB);
    assert_survives_load(|gateway| {
        drop(
            LoadGroup::new(gateway, 5000, &call[..call.len() - 1]).count_outcomes(&["408", "429"]),
        );
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn clients_that_never_read() {
    let params = json!({"level": "info", "data": "x".repeat(4 * KIB)});
    let log = json!({"jsonrpc": "2.0", "method": "notifications/message", "params": params});
    let arguments =
        build_script_arguments(&[ScriptStep::Flood(String::new(), format!("data: {log}\n\n"))]);
    assert_survives_load(|gateway| {
        let (ana, log_flood_call) = (
            gateway.create_uninitialized_client(ANA, Modern).with_log_level("info"),
            json!({"name": "sse__echo", "arguments": arguments}),
        );
        let body = ana.build_request("tools/call", log_flood_call).to_string();
        let headers = format!(
            "mcp-protocol-version: {}\r\nmcp-method: tools/call\r\nmcp-name: sse__echo\r\ncontent-length: {}",
            Modern.get_revision(),
            body.len()
        );
        let groups = [
            LoadGroup::new(gateway, 4, &[build_raw_post(ANA, &headers), body.into()].concat())
                .with_wait_for_response(),
            LoadGroup::new(
                gateway,
                40,
                &build_call("json__echo", &[ScriptStep::FillText(8 * MIB)]),
            ),
        ];
        for group in groups {
            group.send_slowly(b'\n');
        }
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn bad_credentials() {
    let invalid_requests = ["a-wrong-key-0123456789", "mcpz_at_0_0", "eyJhbGciOiJub25lIn0.e30."];
    let invalid_requests = invalid_requests
        .map(|key| build_raw_post(Caller { name: "nobody", key }, "content-length: 0"));
    let refresh = build_anonymous_post(
        "/oauth/token",
        FORM,
        "grant_type=refresh_token&refresh_token=a&client_id=b",
    );
    let mut signed_in = None;
    assert_survives_load(|gateway| {
        for request in &invalid_requests {
            LoadGroup::new(gateway, 200, request).count_outcomes(&["401"]);
        }
        assert!(
            LoadGroup::new(gateway, 200, &refresh)
                .count_outcomes(&["400", "401", "429"])
                .contains_key("429")
        );
        // A valid sign-in from the same IP address must still succeed.
        signed_in.get_or_insert_with(|| gateway.create_signed_in_browser(BO));
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn registrations() {
    let metadata =
        json!({"redirect_uris": ["http://localhost/back"], "token_endpoint_auth_method": "none"});
    let registration = build_anonymous_post("/oauth/register", JSON, &metadata.to_string());
    assert_survives_load(|gateway| {
        let outcomes = LoadGroup::new(gateway, 500, &registration).count_outcomes(&["201", "429"]);
        assert!(outcomes["429"] >= 300, "{outcomes:?}");
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn messages_at_and_past_each_limit() {
    let build_get = |headers: String| {
        format!("GET /health HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{headers}\r\n")
            .into_bytes()
    };
    let build_head = |size: usize| {
        build_get(format!("x: {}\r\n", "x".repeat(size - build_get("x: \r\n".into()).len())))
    };
    let build_form = |size| build_anonymous_post("/oauth/revoke", FORM, &"x".repeat(size));
    let build_batch = |count| {
        build_authenticated_post(&json!(vec![
            json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
            count
        ]))
    };
    let build_ping_with_keys = |count: usize| {
        let params: Value = (0..count).map(|key| (key.to_string(), 0)).collect();
        build_authenticated_post(
            &json!({"jsonrpc": "2.0", "id": 1, "method": "ping", "params": params}),
        )
    };
    let chunk = format!("10000\r\n{}\r\n", "x".repeat(64 * KIB));
    let chunked =
        [build_raw_post(ANA, "transfer-encoding: chunked"), chunk.repeat(65).into()].concat();
    let cases: [(Vec<u8>, &[&str]); 16] = [
        (build_head(128 * KIB), &["200"]),
        (build_head(128 * KIB + 1), &["431"]),
        (build_get("x: y\r\n".repeat(98)), &["200"]),
        (build_get("x: y\r\n".repeat(99)), &["431"]),
        (build_form(128 * KIB), &["400", "401", "429"]),
        (build_form(128 * KIB + 1), &["413"]),
        (build_padded_call(&[], 4 * MIB), &["200"]),
        (build_padded_call(&[], 4 * MIB + 1), &["413"]),
        (chunked, &["413"]),
        (build_raw_post(ANA, &format!("content-length: {}", u64::MAX - 2)), &["413"]),
        // hyper reserves the two largest values, and rejects them while it parses the head.
        (build_raw_post(ANA, &format!("content-length: {}", u64::MAX)), &["431"]),
        (build_batch(100), &["202"]),
        (build_batch(101), &["400"]),
        (build_ping_with_keys(64), &["200"]),
        (build_ping_with_keys(65), &["400"]),
        (
            build_call("json__echo", &[ScriptStep::Flood(String::new(), "x".repeat(64))]),
            &["result_too_large"],
        ),
    ];
    assert_survives_load(|gateway| {
        for (request, expected) in &cases {
            LoadGroup::new(gateway, 1, request).count_outcomes(expected);
        }
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn many_of_the_largest_calls() {
    assert_deployment_survives_load(restore_slow_peer_timeout, send_largest_calls);
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn many_of_the_largest_filtered_calls() {
    let hook = MockHttpServer::start(|_| build_mock_response(200, r#"{"action":"allow"}"#));
    let hook_entry = json!({"url": hook.format_url("/check"), "secret": {"ref": "env://HOOK_KEY"}});
    let filters = json!([
        {"id": "cards", "on": ["arguments"], "detect": ["payment-card"], "action": "redact"},
        {"id": "hook", "on": ["arguments"], "hook": hook_entry},
    ]);
    assert_deployment_survives_load(
        |deployment| {
            restore_slow_peer_timeout(deployment)
                .with_policy_value("/filters", filters)
                .with_env("HOOK_KEY", WEBHOOK_KEY)
        },
        send_largest_calls,
    );
}

/// Two principals each send 64 calls of 4 MB, which the upstreams hold. Half of the calls have an
/// idempotency key, and each has a card number for a filter to redact.
fn send_largest_calls(gateway: &Gateway) {
    static CALL_COUNT: AtomicUsize = AtomicUsize::new(0);
    let padding = format!("4111 1111 1111 1111 {}", "x".repeat(4_000_000));
    let send_calls = |caller, tool| {
        let message = build_message(tool, &[build_wait_step("never")]);
        let send_call = |index: usize| {
            let mut message = message.clone();
            message["params"]["arguments"]["pad"] = json!("PADDING");
            if index.is_multiple_of(2) {
                let key = format!("key-{}", CALL_COUNT.fetch_add(1, Relaxed));
                message["params"]["_meta"]["mcpizer/idempotencyKey"] = json!(key);
            }
            let body = message.to_string().replace("PADDING", &padding);
            LoadGroup::new(gateway, 1, &build_caller_post(caller, body))
        };
        for call in (0..64).map(send_call).collect::<Vec<_>>() {
            call.count_outcomes(&[
                "upstream_timeout",
                "outcome_unknown",
                "filter_unavailable",
                "429",
            ]);
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| send_calls(ANA, "json__echo"));
        send_calls(ADMIN, "stdio__echo");
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn slow_readers_of_the_largest_results() {
    const RESULT_SIZE: usize = 67_000_000;
    let read_results = |gateway: &Gateway, caller, tool| {
        let message = build_message(tool, &[ScriptStep::FillText(RESULT_SIZE)]);
        LoadGroup::new(gateway, 3, &build_caller_post(caller, message.to_string()))
            .assert_results_arrive(Duration::from_secs(3), RESULT_SIZE);
    };
    assert_deployment_survives_load(restore_default_timeouts, |gateway| {
        thread::scope(|scope| {
            scope.spawn(|| read_results(gateway, ANA, "json__echo"));
            read_results(gateway, ADMIN, "sse__echo");
        });
    });
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn many_large_results() {
    const RESULT_SIZE: usize = 8_000_000;
    assert_deployment_survives_load(restore_default_timeouts, |gateway| {
        for tool in ["json__echo", "sse__echo", "stdio__echo"] {
            LoadGroup::new(gateway, 50, &build_call(tool, &[ScriptStep::FillText(RESULT_SIZE)]))
                .assert_results_arrive(Duration::ZERO, RESULT_SIZE);
        }
    });
}

/// A debug build can take longer than the shortened timeout to transfer a large message.
fn restore_slow_peer_timeout(deployment: Deployment) -> Deployment {
    deployment.without_env("MCPIZER_SLOW_PEER_TIMEOUT")
}

/// A debug build can take longer than the shortened timeouts to generate and relay large results.
fn restore_default_timeouts(deployment: Deployment) -> Deployment {
    (1..=3).fold(restore_slow_peer_timeout(deployment), |deployment, index| {
        deployment.with_policy_value(&format!("/upstreams/{index}/timeout"), Value::Null)
    })
}

#[test]
#[ignore = "run by verification/stress abuse"]
fn upstreams_that_stream_forever() {
    let build_flood_call = |tool, prefix: &str, text: String| {
        build_call(tool, &[ScriptStep::Flood(prefix.into(), text)])
    };
    let calls = [
        build_flood_call("json__echo", "[\"", "x".repeat(64)),
        build_flood_call("sse__echo", "data: ", "x".repeat(64)),
        build_flood_call("sse__echo", "", ": a comment\n\n".into()),
        build_flood_call("stdio__echo", "[\"", "x".repeat(64)),
    ];
    assert_survives_load(|gateway| {
        for group in calls.each_ref().map(|call| LoadGroup::new(gateway, 4, call)) {
            group.count_outcomes(&["result_too_large", "upstream_timeout", "upstream_unavailable"]);
        }
    });
}

fn build_call(tool: &str, steps: &[ScriptStep]) -> Vec<u8> {
    build_authenticated_post(&build_message(tool, steps))
}

/// Builds a call whose body is exactly `size` bytes.
fn build_padded_call(steps: &[ScriptStep], size: usize) -> Vec<u8> {
    let mut message = build_message("json__echo", steps);
    message["params"]["arguments"]["pad"] = json!("");
    message["params"]["arguments"]["pad"] = json!("x".repeat(size - message.to_string().len()));
    build_authenticated_post(&message)
}

fn build_message(tool: &str, steps: &[ScriptStep]) -> Value {
    let params = json!({"name": tool, "arguments": build_script_arguments(steps), "_meta": {"progressToken": 1}});
    json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
}

fn build_authenticated_post(body: &Value) -> Vec<u8> {
    build_caller_post(ANA, body.to_string())
}

fn build_caller_post(caller: Caller, body: String) -> Vec<u8> {
    [build_raw_post(caller, &format!("content-length: {}", body.len())), body.into()].concat()
}

fn build_anonymous_post(path: &str, content_type: &str, body: &str) -> Vec<u8> {
    let framing = format!("content-type: {content_type}\r\ncontent-length: {}", body.len());
    format!(
        "POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{framing}\r\n\r\n{body}"
    )
    .into()
}
