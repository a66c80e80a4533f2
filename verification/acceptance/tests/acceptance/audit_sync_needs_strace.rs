//! `--recorder file` is synced. strace observes the system calls, and makes them fail.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use crate::harness::*;

const TRACE_FILE: &str = "trace.txt";

/// With `-D`, the gateway and not strace is the test's child, so it gets the signals.
fn serve_traced(deployment: &Deployment, strace_args: &[&str]) -> Gateway {
    let server = deployment.build_stdio_server_entry();
    let mut command = Command::new("strace");
    (command
        .args(["-D", "-f", "-y", "-o", TRACE_FILE, "-e", "trace=fsync,write"])
        .args(strace_args))
    .arg(server["command"].as_str().unwrap())
    .args(server["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap()))
    .current_dir(deployment.get_path("."))
    .env_clear()
    .envs(&deployment.env);
    Gateway::attach(Process::spawn(&mut command), ClientTransport::Stdio, deployment.clone())
}

/// Returns the thread id and the name of each traced call on a path that ends in `path_suffix`.
fn read_calls(deployment: &Deployment, path_suffix: &str) -> Vec<(String, String)> {
    let trace = fs::read_to_string(deployment.get_path(TRACE_FILE)).unwrap();
    let parse_line = |line: &str| {
        let (thread_id, call) = line.split_once(' ')?;
        let (name, arguments) = call.trim_start().split_once('(')?;
        let path = arguments.split_once('>')?.0;
        path.ends_with(path_suffix).then(|| (thread_id.to_owned(), name.to_owned()))
    };
    trace.lines().filter_map(parse_line).collect()
}

fn is_synced(deployment: &Deployment) -> bool {
    read_calls(deployment, AUDIT_FILE).last().is_some_and(|(_, name)| name == "fsync")
}

#[test]
fn records_are_synced_on_another_thread_only_after_writes_and_at_shutdown() {
    let upstream = Upstream::start_default();
    let deployment = Deployment::from_upstream(&upstream).with_audit_file();
    let gateway = serve_traced(&deployment, &[]);
    let ana = gateway.connect_client(ANA, Modern);
    wait_until("three syncs happen during continuous writes", || {
        ana.call_tool(ECHO).expect_text();
        read_calls(&deployment, AUDIT_FILE).iter().filter(|(_, name)| name == "fsync").count() >= 3
    });
    sleep(Duration::from_secs(1));
    wait_until("the last write is synced", || is_synced(&deployment));
    let calls = read_calls(&deployment, AUDIT_FILE);
    for (thread_id, name) in &calls {
        let thread_name = fs::read_to_string(format!("/proc/{thread_id}/comm")).unwrap();
        assert_eq!(thread_name.trim() == "audit-sync", name == "fsync");
    }
    sleep(Duration::from_secs(2));
    assert_eq!(read_calls(&deployment, AUDIT_FILE), calls);

    ana.call_tool(ECHO).expect_text();
    assert_eq!(gateway.stop_process().code, Some(0));
    assert!(is_synced(&deployment) && read_calls(&deployment, AUDIT_FILE).len() > calls.len());
}

#[test]
fn each_rotation_syncs_rotated_file_and_directory() {
    let upstream = Upstream::start_default();
    let deployment = Deployment::from_upstream(&upstream)
        .with_audit_file()
        .with_flags(&["--audit-max-bytes", "4KiB"]);
    let gateway = serve_traced(&deployment, &[]);
    let ana = gateway.connect_client(ANA, Modern);
    for _ in 0..20 {
        ana.call_tool(ECHO).expect_text();
    }
    gateway.stop_process();
    let directory = deployment.get_path(".").canonicalize().unwrap();
    let names = fs::read_dir(&directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let rotated: Vec<_> = names.filter(|name| name.starts_with("audit.jsonl.")).collect();
    assert!(
        rotated.len() > 2 && rotated.iter().all(|name| !read_calls(&deployment, name).is_empty())
    );
    assert!(read_calls(&deployment, directory.to_str().unwrap()).len() > rotated.len());
}

#[test]
fn one_failed_sync_refuses_calls_until_restart() {
    let upstream = Upstream::start_default();
    let deployment = Deployment::from_upstream(&upstream).with_audit_file();
    // The first sync is of the directory, and the second of the file.
    let strace = ["strace", "-D", "-f", "-o", TRACE_FILE, "-e", "trace=fsync"];
    let wrapper = strace.into_iter().chain(["-e", "inject=fsync:error=EIO:when=2"]);
    let gateway = (deployment.clone().with_flags(&["--usage", "memory"]))
        .with_wrapper(wrapper.map(String::from).collect())
        .serve();
    let ana = gateway.connect_client(ANA, Modern);
    ana.call_tool(ECHO).expect_text();
    gateway.process.wait_for_stderr("calls are refused until a restart: Input/output error");
    wait_until("`/ready` fails without a call", || gateway.get_readiness_status() == 503);
    for _ in 0..2 {
        assert_eq!(ana.call_tool(ECHO).expect_refusal_code(), "audit_unavailable");
        sleep(Duration::from_secs(1));
    }
    assert_eq!(
        (
            parse_records(&gateway.stop_process().stderr, "decision").len(),
            upstream.list_calls().len()
        ),
        (2, 1)
    );
    deployment.serve().connect_client(ANA, Modern).call_tool(ECHO).expect_text();
}
