//! Children and sessions start lazily, are bounded, are evicted when idle and restart after a crash.

use crate::harness::*;

#[test]
fn upstream_session_starts_lazily_and_once() {
    for_each_upstream(|upstream| {
        let initial_journal = upstream.read_journal();
        let gateway = Deployment::from_upstream(upstream).serve();
        let ana = gateway.connect_client(ANA, Legacy);
        ana.list_tools();
        assert_eq!(upstream.read_journal(), initial_journal);

        let calls: Vec<_> = (0..20).map(|_| ana.start_steps(&[])).collect();
        assert!(calls.iter().all(|call| call.wait_for_response().expect_text() == "done"));
        assert_eq!(upstream.list_launches().len(), 1);
        assert_eq!(
            upstream.list_received("notifications/initialized").len(),
            usize::from(upstream.era == Legacy)
        );
    });
}

#[test]
fn configured_revision_skips_discovery_probe() {
    for (era, revision) in [(Legacy, "2025-03-26"), (Modern, "2026-07-28")] {
        for transport_kind in [Stdio, Json] {
            let upstream = Upstream::start(era, transport_kind);
            let gateway = Deployment::from_upstream(&upstream)
                .with_policy_value("/upstreams/0/transport/protocol", revision)
                .serve();
            gateway.connect_client(ANA, Legacy).call_tool(ECHO).expect_text();
            let first = upstream.list_deliveries().swap_remove(0);
            assert!(first.body.contains(revision), "{first:?}");
            assert_eq!(first.parse_json()["method"] == "initialize", era == Legacy, "{first:?}");
        }
    }
}

#[test]
fn idle_timeout_terminates_only_idle_child() {
    let upstream = Upstream::start(Legacy, Stdio);
    let gateway =
        Deployment::from_upstream(&upstream).with_policy_value("/upstreams/0/idle", "1s").serve();
    let (ana, bo) = (gateway.connect_client(ANA, Legacy), gateway.connect_client(BO, Legacy));
    let busy = bo.start_steps(&[build_wait_step("gate")]);
    upstream.wait_for_call(1);
    ana.call_tool(ECHO).expect_text();
    let idle = upstream.wait_for_call(2).pid;
    wait_until("the idle child is reaped", || is_reaped(idle));
    gateway.process.wait_for_stderr("evicting a session of upstream `up`: idle for 1s");

    upstream.open_gate("gate");
    assert_eq!(busy.wait_for_response().expect_text(), "done");
    assert_eq!(ana.call_tool(ECHO).expect_text(), "done");
}

#[test]
fn unexpected_child_exit_is_logged_and_shutdown_is_not() {
    let upstream = Upstream::start(Legacy, Stdio);
    let gateway = Deployment::from_upstream(&upstream).with_metrics().serve();
    let ana = gateway.connect_client(ANA, Legacy);
    ana.call_tool(ECHO).expect_text();
    send_signal(upstream.wait_for_call(1).pid, Signal::KILL);
    gateway
        .process
        .wait_for_stderr("warning: a process of upstream `up` ended unexpectedly: signal: 9");

    wait_until("a new child responds", || !ana.call_tool(ECHO).is_failure());
    let metrics = gateway.build_metrics_request("GET", "/metrics").send().read_body().raw;
    assert!(metrics.contains("mcpizer_upstream_crashes_total{upstream=\"up\"} 1\n"), "{metrics}");
    let stderr = gateway.stop_process().stderr;
    assert_eq!(stderr.matches("ended unexpectedly").count(), 1, "{stderr}");
}

#[test]
fn idle_session_is_deleted() {
    let upstream = Upstream::start_default();
    let gateway =
        Deployment::from_upstream(&upstream).with_policy_value("/upstreams/0/idle", "1s").serve();
    gateway.connect_client(ANA, Legacy).call_tool(ECHO).expect_text();
    wait_until("the session is deleted", || {
        upstream.list_deliveries().iter().any(|request| request.http_method == "DELETE")
    });
}

#[test]
fn max_processes_evicts_only_idle_child() {
    let upstream = Upstream::start(Legacy, Stdio);
    let gateway = Deployment::from_upstream(&upstream)
        .with_policy_value("/upstreams/0/maxProcesses", 2)
        .serve();
    let [ana, bo, admin] = [ANA, BO, ADMIN].map(|caller| gateway.connect_client(caller, Modern));
    let busy = ana.start_steps(&[build_wait_step("end")]);
    upstream.wait_for_call(1);
    let short_call = bo.start_steps(&[build_wait_step("gate")]);
    let evicted = upstream.wait_for_call(2).pid;
    assert_eq!(admin.call_tool(ECHO).expect_refusal_code(), "overloaded");

    upstream.open_gate("gate");
    short_call.wait_for_response().expect_text();
    assert_eq!(admin.call_tool(ECHO).expect_text(), "done");
    wait_until("the idle child is reaped", || is_reaped(evicted));
    gateway.process.wait_for_stderr("session of upstream `up`: reached the limit of 2");
    upstream.open_gate("end");
    assert_eq!(busy.wait_for_response().expect_text(), "done");
}

#[test]
fn abandoned_client_sessions_are_bounded_and_share_one_process() {
    let upstream = Upstream::start(Legacy, Stdio);
    let gateway =
        Deployment::from_upstream(&upstream).with_flags(&["--max-sessions", "20"]).serve();
    let clients: Vec<_> = (0..200).map(|_| gateway.connect_subscriber(ANA)).collect();
    assert_eq!(
        clients.iter().filter(|ana| ana.build_call_post().send().get_status() == 200).count(),
        20
    );
    assert_eq!(upstream.list_launches().len(), 1);
}

#[test]
fn expired_session_is_replaced_and_call_is_retried_once() {
    for transport_kind in [Json, Sse] {
        let upstream = Upstream::start(Legacy, transport_kind);
        let gateway = Deployment::from_upstream(&upstream).serve();
        let ana = gateway.connect_client(ANA, Legacy);
        // The warning marks the end of the drift check, which must not find the lost session first.
        upstream.edit_profile(|profile| profile.tools.push(build_tool_definition("novel")));
        ana.call_tool(ECHO).expect_text();
        gateway.process.wait_for_stderr("has drifted");
        upstream.edit_profile(|profile| profile.epoch += 1);
        assert_eq!(ana.call_tool(ECHO).expect_text(), "done");
        assert_eq!((upstream.count_used_connections(), upstream.list_calls().len()), (2, 3));

        let not_found_step = ScriptStep::Http(404, Vec::new(), String::new());
        assert_eq!(ana.run_steps(&[not_found_step]).expect_refusal_code(), "upstream_unavailable");
        assert_eq!(upstream.list_calls().len(), 5);
    }
}

#[test]
fn upstream_crash_fails_only_its_calls_without_retry() {
    for_each_upstream(|upstream| {
        let other = Upstream::start(upstream.era, upstream.transport_kind);
        let gateway = Deployment::from_upstream(upstream).with_upstream("other", &other).serve();
        let ana = gateway.connect_client(ANA, Legacy);
        let start_calls = |tool| {
            (0..20).map(|_| ana.start_tool(tool, &[build_wait_step("gate")])).collect::<Vec<_>>()
        };
        let (failing_calls, other_calls) = (start_calls(ECHO), start_calls("other__echo"));

        send_signal(upstream.wait_for_call(20).pid, Signal::KILL);
        assert!(
            failing_calls.iter().all(
                |call| call.wait_for_response().expect_refusal_code() == "upstream_unavailable"
            )
        );
        other.open_gate("gate");
        assert!(other_calls.iter().all(|call| call.wait_for_response().expect_text() == "done"));

        upstream.restart_process();
        wait_until("the upstream recovers", || !ana.call_tool(ECHO).is_failure());
        assert_eq!(
            upstream.list_calls().iter().filter(|call| call.body.contains("gate")).count(),
            20
        );
    });
}

#[test]
fn upstream_era_is_redetected_after_restart() {
    for (before, after) in [(Legacy, Modern), (Modern, Legacy)] {
        for transport_kind in [Stdio, Json] {
            let upstream = Upstream::start(before, transport_kind);
            let gateway = Deployment::from_upstream(&upstream).serve();
            let ana = gateway.connect_client(ANA, Legacy);
            ana.run_steps(&[ScriptStep::Exit]).expect_refusal();
            upstream.edit_profile(|profile| profile.era = after);
            upstream.restart_process();
            wait_until(&format!("the {after:?} upstream on {transport_kind:?} responds"), || {
                !ana.call_tool(ECHO).is_failure()
            });
        }
    }
}

#[test]
fn unresponsive_upstream_does_not_block_other_upstreams() {
    for_each_upstream(|suspended| {
        let (unresponsive, healthy) = (
            Upstream::start(suspended.era, suspended.transport_kind),
            Upstream::start(suspended.era, suspended.transport_kind),
        );
        unresponsive.edit_profile(|profile| profile.fault_mode = Some(FaultMode::Unresponsive));
        let gateway = Deployment::from_upstream(suspended)
            .with_upstream("mute", &unresponsive)
            .with_upstream("healthy", &healthy)
            .serve_on(ClientTransport::Stdio);
        let ana = gateway.connect_client(ANA, Modern);
        ana.call_tool(ECHO).expect_text();
        let pid = suspended.list_calls()[0].pid;
        send_signal(pid, Signal::STOP);

        // Exceeds the pipe buffer, so that the write to the stopped child blocks.
        let blocked_call = ana.start_steps(&[
            ScriptStep::SetText("x".repeat(1_000_000)),
            ScriptStep::SetText("thawed".into()),
        ]);
        let pending_call = ana.start_tool("mute__echo", &[]);
        wait_until("the unresponsive upstream is contacted", || {
            !unresponsive.list_deliveries().is_empty()
        });
        let (tools, response) = (ana.list_tools(), ana.call_tool("healthy__echo"));
        send_signal(pid, Signal::CONT);
        assert_eq!((tools.len(), response.expect_text()), (3, "done"));
        assert_eq!(blocked_call.wait_for_response().expect_text(), "thawed");
        pending_call.cancel();
    });
}

#[test]
fn call_without_response_times_out_and_is_cancelled_upstream() {
    for_each_upstream_concurrently(|upstream| {
        let gateway = Deployment::from_upstream(upstream)
            .with_policy_value("/upstreams/0/timeout", "2s")
            .serve();
        let ana = gateway.connect_client(ANA, Legacy);
        wait_until("the upstream has started", || !ana.call_tool(ECHO).is_failure());
        assert_eq!(
            ana.run_steps(&[build_wait_step("never")]).expect_refusal_code(),
            "upstream_timeout"
        );
        let delivery = upstream.list_calls().pop().unwrap();
        wait_until("the upstream sees the cancellation", || upstream.is_cancelled(&delivery));
        wait_until("the next call works", || !ana.call_tool(ECHO).is_failure());
    });
}

#[test]
fn upstream_without_handshake_response_times_out() {
    for_each_upstream_concurrently(|upstream| {
        upstream.edit_profile(|profile| profile.fault_mode = Some(FaultMode::Unresponsive));
        let gateway = Deployment::from_upstream(upstream)
            .with_policy_value("/upstreams/0/timeout", "1s")
            .serve();
        assert!(
            gateway
                .connect_client(ANA, Legacy)
                .call_tool(ECHO)
                .expect_refusal_code()
                .starts_with("upstream_")
        );
    });
}

#[test]
fn progress_notification_resets_call_timeout() {
    for_each_upstream_concurrently(|upstream| {
        let gateway = Deployment::from_upstream(upstream)
            .with_policy_value("/upstreams/0/timeout", "3s")
            .serve();
        let steps: Vec<_> = (0..20)
            .flat_map(|_| [ScriptStep::Progress("working".into()), ScriptStep::SleepMs(200)])
            .collect();
        assert_eq!(gateway.connect_client(ANA, Legacy).run_steps(&steps).expect_text(), "done");
    });
}

#[test]
fn crashing_child_is_restarted_with_backoff() {
    let upstream = Upstream::start(Legacy, Stdio);
    upstream.edit_profile(|profile| profile.fault_mode = Some(FaultMode::ExitsAtStart));
    let gateway = Deployment::from_upstream(&upstream).serve();
    let ana = gateway.connect_client(ANA, Modern);
    for _ in 0..50 {
        assert_eq!(ana.call_tool(ECHO).expect_refusal_code(), "upstream_unavailable");
    }
    assert!(upstream.list_launches().len() < 25, "{} starts", upstream.list_launches().len());
    upstream.edit_profile(|profile| profile.fault_mode = None);
    wait_until("the restarted child responds", || !ana.call_tool(ECHO).is_failure());
}

#[test]
fn shell_wrapped_server_is_terminated_with_process_group() {
    for exit_cause in ["idle", "crash", "stop"] {
        println!("== {exit_cause}");
        let (upstream, helper) = (Upstream::start(Legacy, Stdio), Upstream::start(Legacy, Stdio));
        helper.edit_profile(|profile| profile.fault_mode = Some(FaultMode::IgnoresShutdown));
        let shell = r#""$0" "$1" "$2" </dev/null & "$0" "$3" "$4"; true"#;
        let args: Vec<_> = ["-c", shell, FIXTURE]
            .map(String::from)
            .into_iter()
            .chain(helper.build_args())
            .chain(upstream.build_args())
            .collect();
        let gateway = Deployment::from_upstream(&upstream)
            .with_policy_value(
                "/upstreams/0/transport",
                json!({"kind": "mcp-stdio", "command": "sh", "args": args}),
            )
            .with_policy_value("/upstreams/0/idle", if exit_cause == "idle" { "1s" } else { "1h" })
            .serve();
        let ana = gateway.connect_client(ANA, Modern);
        let call = ana.start_steps(&[build_wait_step("gate")]);
        wait_until("the helper runs", || !helper.list_launches().is_empty());
        upstream.open_gate("gate");
        call.wait_for_response().expect_text();
        let group = [upstream.list_launches()[0].pid, helper.list_launches()[0].pid];

        match exit_cause {
            "crash" => assert_eq!(
                ana.run_steps(&[ScriptStep::Exit]).expect_refusal_code(),
                "upstream_unavailable"
            ),
            "stop" => assert_eq!(gateway.stop_process().code, Some(0)),
            _ => {}
        }
        wait_until("the process group has exited", || !group.into_iter().any(is_running));
    }
}

#[test]
fn list_change_watcher_does_not_count_toward_max_processes() {
    let upstream = Upstream::start(Legacy, Stdio);
    let shared =
        Deployment::from_upstream(&upstream).with_policy_value("/upstreams/0/isolation", "account");
    let gateway = shared.with_policy_value("/upstreams/0/maxProcesses", 1).with_discovery().serve();
    assert_eq!(gateway.connect_client(ANA, Modern).call_tool(ECHO).expect_text(), "done");
}
