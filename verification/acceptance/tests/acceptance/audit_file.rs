//! `--recorder file`

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::thread;

use crate::harness::*;

fn build_rotating_deployment(upstream: &Upstream) -> Deployment {
    Deployment::from_upstream(upstream).with_audit_file().with_flags(&["--audit-max-bytes", "4KiB"])
}

fn call_repeatedly(gateway: &Gateway, call_count: usize) {
    let ana = gateway.connect_client(ANA, Modern);
    for _ in 0..call_count {
        ana.call_tool(ECHO).expect_text();
    }
}

#[test]
fn hash_chain_spans_rotations_and_restarts_and_files_have_mode_0600() {
    let upstream = Upstream::start_default();
    let deployment = build_rotating_deployment(&upstream);
    deployment.write_file(AUDIT_FILE, "");
    for _ in 0..2 {
        let gateway = deployment.serve();
        call_repeatedly(&gateway, 10);
        assert_eq!(parse_records(&gateway.stop_process().stderr, "decision").len(), 0);
    }
    let files = deployment.read_audit_files();
    assert!(files.len() > 3 && files.iter().all(|file| file.len() <= 4096), "{files:#?}");
    let audit_text = files.concat();
    assert_eq!(
        (parse_records(&audit_text, "decision").len(), parse_records(&audit_text, "result").len()),
        (20, 20)
    );
    for entry in fs::read_dir(deployment.get_path(".")).unwrap().map(Result::unwrap) {
        if entry.file_name().to_string_lossy().starts_with(AUDIT_FILE) {
            assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{entry:?}");
        }
    }
}

#[test]
fn audit_keep_limits_rotated_file_count() {
    let upstream = Upstream::start_default();
    let deployment = build_rotating_deployment(&upstream).with_flags(&["--audit-keep", "2"]);
    call_repeatedly(&deployment.serve(), 30);
    assert_eq!(deployment.read_audit_files().len(), 3);
}

#[test]
fn sigkill_loses_no_decision_record_and_hash_chain_continues() {
    let upstream = Upstream::start_default();
    let deployment = build_rotating_deployment(&upstream);
    let gateway = deployment.serve();
    let ana = gateway.connect_client(ANA, Modern);
    let _calls: Vec<_> = (0..100).map(|_| ana.start_steps(&[build_wait_step("never")])).collect();
    upstream.wait_for_call(10);
    gateway.process.send_signal(Signal::KILL);
    gateway.process.wait_for_exit();

    let truncated_text =
        fs::read_to_string(deployment.get_path(AUDIT_FILE)).unwrap_or_default() + r#"{"at":"20"#;
    deployment.write_file(AUDIT_FILE, &truncated_text);
    let gateway = deployment.serve();
    gateway.process.wait_for_stderr("truncated an incomplete record");
    call_repeatedly(&gateway, 1);
    gateway.stop_process();
    assert!(
        parse_records(&deployment.read_audit_files().concat(), "decision").len()
            >= upstream.list_calls().len()
    );
}

#[test]
fn hash_chain_verifies_during_concurrent_writes_by_two_gateways() {
    let upstream = Upstream::start_default();
    let deployment = build_rotating_deployment(&upstream);
    let gateways = [deployment.serve(), deployment.serve()];
    thread::scope(|scope| {
        for gateway in gateways.iter().cycle().take(6) {
            scope.spawn(|| call_repeatedly(gateway, 40));
        }
        for _ in 0..10 {
            let verified = deployment.run_command(&["audit", "verify", AUDIT_FILE]);
            assert_eq!(verified.code, Some(0), "{verified:?}");
        }
    });
    drop(gateways);
    let audit_text = deployment.read_audit_files().concat();
    assert_eq!(
        (parse_records(&audit_text, "decision").len(), parse_records(&audit_text, "result").len()),
        (240, 240)
    );
}

/// Uses `RLIMIT_FSIZE`, which causes a partial write like a full disk and does not require root.
#[cfg(target_os = "linux")]
#[test]
fn full_disk_refuses_calls_until_space_is_freed() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let upstream = Upstream::start_default();
    let deployment = Deployment::from_upstream(&upstream).with_audit_file();
    // Counters in SQLite would also fail `/ready` under the file size limit.
    let gateway = deployment.clone().with_flags(&["--usage", "memory"]).serve();
    let set_file_size_limit = |current| {
        let pid = Pid::from_raw(gateway.process.get_id().try_into().unwrap());
        prlimit(pid, Resource::Fsize, Rlimit { current, ..getrlimit(Resource::Fsize) }).unwrap();
    };
    let ana = gateway.connect_client(ANA, Modern);
    ana.call_tool(ECHO).expect_text();
    set_file_size_limit(Some(fs::metadata(deployment.get_path(AUDIT_FILE)).unwrap().len() + 100));
    for _ in 0..3 {
        assert_eq!(ana.call_tool(ECHO).expect_refusal_code(), "audit_unavailable");
    }
    assert_eq!(upstream.list_calls().len(), 1);
    gateway
        .process
        .wait_for_stderr("audit.jsonl is unavailable, so calls are refused: File too large");
    assert_eq!(gateway.get_readiness_status(), 503);

    set_file_size_limit(getrlimit(Resource::Fsize).current);
    wait_until("`/ready` recovers without a call", || gateway.get_readiness_status() == 200);
    ana.call_tool(ECHO).expect_text();
    gateway.process.wait_for_stderr("audit.jsonl is available again");
    gateway.stop_process();
    let results = parse_records(&deployment.read_audit_files().concat(), "result");
    let refused = results.iter().filter(|result| result["status"] == "audit_unavailable");
    assert_eq!((results.len(), refused.count()), (5, 3));
}

#[test]
fn locked_audit_file_refuses_call_and_records_fall_back_to_stderr() {
    let (upstream, collector) = (Upstream::start_default(), OtlpCollector::start());
    let deployment =
        Deployment::from_upstream(&upstream).with_audit_file().with_collector(&collector);
    let gateway = deployment.serve();
    let locked_file = fs::File::open(deployment.get_path(AUDIT_FILE)).unwrap();
    locked_file.lock().unwrap();
    assert_eq!(
        gateway.connect_client(ANA, Modern).call_tool(ECHO).expect_refusal_code(),
        "audit_unavailable"
    );
    assert_eq!(gateway.get_readiness_status(), 503);
    let stderr = gateway.stop_process().stderr;
    assert!(
        upstream.list_calls().is_empty()
            && stderr.contains("another process holds the audit file's lock")
    );
    assert_eq!(
        [parse_records(&stderr, "decision"), parse_records(&stderr, "result")].concat(),
        collector.list_records()
    );
    assert_eq!(collector.list_records().len(), 2);
}

#[test]
fn invalid_recorder_flags_fail_startup_with_cause() {
    let upstream = Upstream::start_default();
    for (flags, code, expected_message) in [
        ("--recorder file", 2, "needs --audit-file"),
        ("--audit-file audit.jsonl", 2, "add --recorder file"),
        ("--otlp-endpoint http://127.0.0.1:1", 2, "add --recorder otlp"),
        ("--recorder file --audit-file a --audit-keep 0", 2, "a positive integer"),
        ("--recorder file --audit-file no/folder", 3, "audit file no/folder: No such file"),
        ("--recorder file --audit-file /dev/null", 3, "not a regular file"),
        ("--recorder file --audit-file policy.yaml", 3, "not an audit record"),
        ("--metrics 9464", 2, "expected a host and a port"),
    ] {
        let flags: Vec<_> = flags.split(' ').collect();
        let output = Deployment::from_upstream(&upstream)
            .with_flags(&flags)
            .serve_until_exit(ClientTransport::Http);
        assert!(
            output.code == Some(code) && output.stderr.contains(expected_message),
            "{flags:?}: {output:?}"
        );
    }
}
