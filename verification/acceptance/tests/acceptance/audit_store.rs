//! `--recorder store` and `audit search`.

mod reports;
mod stored_format;

use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use mcpizer_test_stores::{Postgres, TestStore, on_each_sql_store};

use crate::harness::*;

on_each_sql_store!(
    search_lists_decisions_with_results_and_treats_filters_as_text,
    unrelated_gateways_on_one_database_have_separate_logs,
    sigkill_of_two_replicas_loses_no_decision_and_usage_bounds_the_upstream_count,
);

fn build_deployment(upstream: &Upstream) -> Deployment {
    Deployment::from_upstream(upstream).with_flags(&["--recorder", "store"])
}

/// Returns a deployment in the default namespace, whose tables a test can name.
fn use_default_tables(deployment: Deployment) -> Deployment {
    deployment.with_env("MCPIZER_NAMESPACE", "mcpizer")
}

fn build_deployment_on(upstream: &Upstream, store: &TestStore) -> Deployment {
    build_deployment(upstream).with_env("MCPIZER_AUDIT_STORE", &store.url())
}

#[track_caller]
fn run_text_command(deployment: &Deployment, args: &[&str]) -> String {
    let output = deployment.run_command(args);
    assert_eq!(output.code, Some(0), "{output:?}");
    output.stdout
}

#[track_caller]
fn run_json_command(deployment: &Deployment, args: &[&str]) -> Value {
    run_text_command(deployment, &[args, &["--json"]].concat()).parse().unwrap()
}

#[track_caller]
fn search_records(deployment: &Deployment, flags: &[&str]) -> Vec<Value> {
    let args = [&["audit", "search", "--format", "jsonl"], flags].concat();
    run_text_command(deployment, &args).lines().map(|line| line.parse().unwrap()).collect()
}

fn search_lists_decisions_with_results_and_treats_filters_as_text(store: &TestStore) {
    const HOSTILE_TOOL: &str = "=cmd|' %<b>\",";
    let upstream = Upstream::start_default();
    let deployment = build_deployment_on(&upstream, store);
    let gateway = deployment.serve();
    gateway.connect_client(BO, Modern).call_tool(ECHO).expect_text();
    let ana = gateway.connect_client(ANA, Legacy);
    let refusal = ana.call_tool("up__wipe").expect_refusal().clone();
    ana.call_tool(HOSTILE_TOOL);
    assert_eq!(parse_records(&gateway.stop_process().stderr, "decision").len(), 0);

    let list_tools = |flags: &[&str]| -> Vec<Value> {
        search_records(&deployment, flags).iter().map(|record| record["tool"].clone()).collect()
    };
    let cases: [(&[&str], &[&str]); 12] = [
        (&["--since", "1h"], &[HOSTILE_TOOL, "up__wipe", ECHO]),
        (&["--until", "1h"], &[]),
        (&["--limit", "1"], &[HOSTILE_TOOL]),
        (&["--principal", "bo-key:bo"], &[ECHO]),
        (&["--tool", HOSTILE_TOOL], &[HOSTILE_TOOL]),
        (&["--tool", "%"], &[]),
        (&["--upstream", "up"], &["up__wipe", ECHO]),
        (&["--upstream", "up", "--outcome", "deny"], &["up__wipe"]),
        (&["--code", "no_grant_matches"], &["up__wipe"]),
        (&["--id", refusal["decisionId"].as_str().unwrap()], &["up__wipe"]),
        (&["--event", "reload"], &[]),
        (&["--shadow"], &[]),
    ];
    for (flags, expected) in cases {
        assert_eq!(list_tools(flags), expected, "{flags:?}");
    }
    let page = run_json_command(&deployment, &["audit", "search", "--outcome", "allow"]);
    assert_eq!(page["records"][0]["result"]["status"], "ok", "{page}");
    let table = run_text_command(&deployment, &["audit", "search"]);
    assert!(table.lines().count() == 4 && table.contains("allow    ok in "), "{table}");
    let csv = run_text_command(&deployment, &["audit", "search", "--format", "csv"]);
    assert!(csv.starts_with("at,id,event,") && csv.contains(r#","'=cmd|' %<b>"",","#), "{csv}");
    let count_cells = |line: &str| line.split(',').count();
    assert_eq!(csv.lines().map(count_cells).collect::<Vec<_>>(), [30, 31, 30, 30]);
}

#[test]
fn shadow_flag_lists_only_the_decisions_in_which_the_shadow_policy_differs() {
    let upstream = Upstream::start_default();
    let deployment = build_deployment(&upstream).with_flags(&["--shadow-policy", "shadow.yaml"]);
    deployment.clone().with_policy_value("/grants/1/until", "2020-01-01").write_files();
    fs::rename(deployment.get_path("policy.yaml"), deployment.get_path("shadow.yaml")).unwrap();
    let gateway = deployment.serve();
    for caller in [ANA, BO] {
        gateway.connect_client(caller, Modern).call_tool(ECHO).expect_text();
    }
    gateway.stop_process();
    let table = run_text_command(&deployment, &["audit", "search", "--shadow"]);
    assert!(table.lines().count() == 2 && table.contains("bo-key:bo"), "{table}");
    assert!(table.contains("; shadow: deny (grant_not_active)"), "{table}");
}

#[test]
fn names_that_callers_choose_share_one_usage_row() {
    let upstream = Upstream::start_default();
    let deployment = build_deployment(&upstream);
    let gateway = deployment.serve();
    let ana = gateway.connect_client(ANA, Modern);
    ana.call_tool("up__invented");
    ana.send_request("resources/read", json!({"uri": "note://public/a"}));
    gateway.stop_process();
    let usage = run_json_command(&deployment, &["usage", "policy.yaml", "--by", "tool"]);
    let [row] = usage["rows"].as_array().unwrap().as_slice() else { panic!("{usage}") };
    assert_eq!(
        [&row["name"], &row["calls"], &row["denials"]],
        [&Value::Null, &json!(1), &json!(1)]
    );
}

#[test]
fn invalid_query_gets_an_error_that_names_it() {
    let deployment = Deployment::from_upstream(&Upstream::start_default());
    let cases: [(&[&str], i32, &str); 9] = [
        (&["audit", "search", "--since", "2027-02-30"], 2, "`2027-02-30` for `since`"),
        (&["audit", "search", "--until", "yesterday"], 2, "`yesterday` for `until`"),
        (
            &["audit", "search", "--since", "2027-03-02", "--until", "2027-03-01"],
            2,
            "`since` (2027-03-02T00:00:00Z) must be before `until` (2027-03-01T00:00:00Z)",
        ),
        (&["audit", "search", "--principal", ""], 2, "--principal is empty"),
        (&["usage", "policy.yaml", "--since", "0d"], 2, "`0d` for `since`"),
        (&["audit", "search"], 3, "there are no audit records in sqlite:"),
        (&["audit", "search", "--audit-store", "sqlite:typo"], 3, "there are no audit records"),
        (&["audit", "search", "--audit-store", "redis://x"], 2, "--audit-store is invalid"),
        (&["explain", "--decision", "1", "--issuer", "ana-key"], 2, "cannot be used with"),
    ];
    for (args, code, expected) in cases {
        let output = deployment.run_command(args);
        assert!(output.code == Some(code) && output.stderr.contains(expected), "{output:?}");
    }
    assert!(!deployment.get_path("typo").exists());
}

#[test]
fn unusable_configuration_fails_at_startup() {
    let deployment = Deployment::from_upstream(&Upstream::start_default());
    let cases: [(&[&str], &str); 2] = [
        (&["--audit-store", "sqlite:a"], "--audit-store is set, but --recorder does not include"),
        (
            &["--recorder", "store", "--store", "firestore://project/database"],
            "the audit store needs SQLite or PostgreSQL",
        ),
    ];
    for (flags, expected) in cases {
        let output = deployment.clone().with_flags(flags).serve_until_exit(ClientTransport::Http);
        assert!(output.code == Some(2) && output.stderr.contains(expected), "{output:?}");
    }
}

/// A call in flight at the kill may or may not have been delivered, and is counted as unfinished.
fn sigkill_of_two_replicas_loses_no_decision_and_usage_bounds_the_upstream_count(
    store: &TestStore,
) {
    const CALLER_COUNT: usize = 8;
    let upstream = Upstream::start_default();
    let deployment = build_deployment_on(&upstream, store);
    let replicas = [deployment.serve(), deployment.serve()];
    let is_killed = AtomicBool::new(false);
    let send_calls = |(caller_index, replica): (usize, &Gateway)| {
        let ana = replica.connect_client(ANA, Modern);
        for call_index in (1_usize..).take_while(|_| !is_killed.load(Ordering::SeqCst)) {
            // The trace id ties a delivered call to its record.
            let traceparent =
                format!("00-{caller_index:016x}{call_index:016x}-00000000000000a1-01");
            let params = json!({"name": ECHO, "_meta": {"traceparent": traceparent}});
            let call = ana.start_request("tools/call", params);
            wait_until("the call ends", || {
                is_killed.load(Ordering::SeqCst) || !call.list_messages().is_empty()
            });
        }
    };
    thread::scope(|scope| {
        for caller in replicas.iter().cycle().take(CALLER_COUNT).enumerate() {
            scope.spawn(move || send_calls(caller));
        }
        upstream.wait_for_call(200);
        for replica in &replicas {
            replica.process.send_signal(Signal::KILL);
        }
        is_killed.store(true, Ordering::SeqCst);
    });
    for replica in &replicas {
        replica.process.wait_for_exit();
    }

    let records = search_records(&deployment, &["--outcome", "allow"]);
    let journal = upstream.read_journal();
    let is_delivered = |record: &&Value| journal.contains(record["traceId"].as_str().unwrap());
    let (delivered, undelivered): (Vec<_>, Vec<_>) = records.iter().partition(is_delivered);
    let upstream_count = upstream.list_calls().len();
    assert_eq!(delivered.len(), upstream_count);
    assert!(undelivered.iter().all(|record| record["result"].is_null()), "{undelivered:?}");

    let usage = run_json_command(&deployment, &["usage", "policy.yaml"]);
    let finished_count = delivered.iter().filter(|record| record["result"].is_object()).count();
    assert_eq!(
        ["calls", "sent", "notSent", "unfinished"].map(|name| &usage["totals"][name]),
        [upstream_count + undelivered.len(), finished_count, 0, records.len() - finished_count]
    );
    assert!(undelivered.len() <= CALLER_COUNT, "{undelivered:?}");
}

/// Uses `RLIMIT_FSIZE`, which fails a write like a full disk and does not require root.
#[cfg(target_os = "linux")]
#[test]
fn full_sqlite_store_refuses_calls_until_space_is_freed() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let original_limit = getrlimit(Resource::Fsize);
    assert_outage_refuses_calls(&TestStore::start_sqlite(), |gateway, is_full| {
        let pid = Pid::from_raw(gateway.process.get_id().try_into().unwrap());
        let current = if is_full { Some(1) } else { original_limit.current };
        prlimit(pid, Resource::Fsize, Rlimit { current, ..original_limit }).unwrap();
    });
}

#[test]
fn rejected_inserts_refuse_calls_until_the_database_recovers_needs_postgres() {
    let store = TestStore::start_postgres();
    assert_outage_refuses_calls(&store, |_, is_full| {
        let change = if is_full {
            "ADD CONSTRAINT no_rows CHECK (false) NOT VALID"
        } else {
            "DROP CONSTRAINT no_rows"
        };
        Postgres::run_sql(&store.url(), &format!("ALTER TABLE mcp_audit_records {change}"));
    });
}

fn assert_outage_refuses_calls(store: &TestStore, set_full: impl Fn(&Gateway, bool)) {
    let upstream = Upstream::start_default();
    let deployment = use_default_tables(build_deployment_on(&upstream, store));
    let gateway = deployment.serve();
    let ana = gateway.connect_client(ANA, Modern);
    ana.call_tool(ECHO).expect_text();
    set_full(&gateway, true);
    for _ in 0..3 {
        assert_eq!(ana.call_tool(ECHO).expect_refusal_code(), "audit_unavailable");
    }
    gateway.process.wait_for_stderr("is unavailable, so calls are refused");
    assert_eq!(gateway.get_readiness_status(), 503);
    set_full(&gateway, false);
    gateway.process.wait_for_stderr("is available again");
    wait_until("`/ready` recovers without a call", || gateway.get_readiness_status() == 200);
    ana.call_tool(ECHO).expect_text();
    gateway.stop_process();

    let usage = run_json_command(&deployment, &["usage", "policy.yaml", "--by", "upstream"]);
    assert_eq!(
        ["calls", "sent", "notSent", "unfinished", "errors"].map(|name| &usage["rows"][0][name]),
        [5, upstream.list_calls().len(), 3, 0, 3]
    );
}

fn unrelated_gateways_on_one_database_have_separate_logs(store: &TestStore) {
    let upstream = Upstream::start_default();
    let first = build_deployment_on(&upstream, store);
    let second = build_deployment_on(&upstream, store)
        .with_env("XDG_STATE_HOME", &first.env["XDG_STATE_HOME"]);
    for (deployment, caller, tool) in [(&first, ANA, ECHO), (&second, ADMIN, "up__wipe")] {
        let gateway = deployment.serve();
        gateway.connect_client(caller, Modern).call_tool(tool).expect_text();
        gateway.stop_process();
    }
    for (deployment, tool) in [(&first, ECHO), (&second, "up__wipe")] {
        let usage = run_json_command(deployment, &["usage", "policy.yaml"]);
        assert_eq!(
            (&usage["totals"]["calls"], &usage["rows"][0]["name"]),
            (&json!(1), &json!(tool))
        );
    }

    let output = first.run_command(&["audit", "search"]);
    assert_eq!(output.code, Some(2), "{output:?}");
    let (_, names) = output.stderr.trim_end().split_once("--namespace: ").unwrap();
    let mut principals: Vec<_> = (names.split(", "))
        .flat_map(|name| search_records(&first, &["--namespace", name]))
        .map(|record| record["principal"].as_str().unwrap().to_owned())
        .collect();
    principals.sort();
    assert_eq!(principals, ["admin-key:admin", "ana-key:ana"]);
}

#[test]
fn records_of_stdio_gateway_and_commands_arrive_once_in_a_private_file() {
    let upstream = Upstream::start_default();
    let deployment = build_deployment(&upstream);
    // The commands need the log that a gateway creates.
    deployment.serve().stop_process();
    run_text_command(&deployment, &["offboard", "bo-key:bo"]);
    run_text_command(&deployment, &["offboard", "admin-key:admin", "--recorder", "store"]);
    assert_eq!(search_records(&deployment, &[]).len(), 1);
    let gateway = deployment.serve_on(ClientTransport::Stdio);
    gateway.connect_client(ANA, Modern).call_tool(ECHO).expect_text();
    wait_until("the outbox is relayed", || search_records(&deployment, &[]).len() >= 3);
    gateway.stop_process();

    let records = search_records(&deployment, &[]);
    let principals: Vec<_> = records.iter().map(|record| &record["principal"]).collect();
    assert_eq!(principals, ["ana-key:ana", "admin-key:admin", "bo-key:bo"]);
    let metadata = fs::metadata(deployment.get_path("state/mcpizer/store.sqlite")).unwrap();
    assert_eq!(metadata.permissions().mode() & 0o777, 0o600);
}

#[test]
fn administrators_turn_the_store_on_at_startup_and_are_refused_by_a_reload_without_it() {
    let upstream = Upstream::start_default();
    let deployment = Deployment::from_upstream(&upstream);
    let gateway = deployment.serve();
    let deployment =
        deployment.with_policy_value("/administrators", json!([{"issuer": "admin-key"}]));
    deployment.write_files();
    gateway.process.send_signal(Signal::HUP);
    gateway.process.wait_for_stderr("`administrators` needs the audit store");
    gateway.stop_process();

    let gateway = deployment.serve();
    gateway.connect_client(ANA, Modern).call_tool(ECHO).expect_text();
    assert_eq!(parse_records(&gateway.stop_process().stderr, "decision").len(), 1);
    assert_eq!(search_records(&deployment, &["--outcome", "allow"]).len(), 1);
}

#[test]
fn gateway_deletes_records_older_than_the_retention() {
    let upstream = Upstream::start_default();
    let deployment = use_default_tables(build_deployment(&upstream));
    let gateway = deployment.serve();
    let ana = gateway.connect_client(ANA, Modern);
    for tool in ["up__old", "up__new"] {
        ana.call_tool(tool);
    }
    gateway.stop_process();
    let database = rusqlite::Connection::open(deployment.get_path("state/mcpizer/store.sqlite"));
    let backdate =
        "UPDATE mcp_audit_records SET at_us = at_us - 3 * 86400000000 WHERE line LIKE '%up__old%'";
    assert_eq!(database.unwrap().execute(backdate, ()).unwrap(), 1);

    let _gateway = deployment.clone().with_flags(&["--audit-retention", "2d"]).serve();
    wait_until("the old record is deleted", || search_records(&deployment, &[]).len() == 1);
    assert_eq!(search_records(&deployment, &[])[0]["tool"], "up__new");
}
