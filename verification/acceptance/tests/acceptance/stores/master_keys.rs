//! Validation and rotation of the master key, which seals records.

use std::fs;

use mcpizer_test_stores::{MASTER_KEY, Postgres, TestStore, on_each_store};

use crate::counters::assert_ready;
use crate::doctor::run_doctor;
use crate::harness::*;

const NEW_KEY: &str = "the-newer-master-key-b5d04e7719ac";
const GENERATED_KEY_PATH: &str = "state/mcpizer/store.sqlite.key";

fn build_encrypting_deployment(deployment: Deployment) -> Deployment {
    deployment
        .with_policy_value("/upstreams/0/tools/0/idempotency", "required")
        .with_env("NEW_KEY", NEW_KEY)
}

fn with_keys(deployment: &Deployment, references: &str) -> Deployment {
    deployment.clone().with_env("MCPIZER_MASTER_KEY", references)
}

/// Calls [`ECHO`] with the idempotency `key`, so that the gateway seals and stores the result.
fn call_with_key(gateway: &Gateway, key: &str) -> Message {
    let params = json!({"name": ECHO, "arguments": {"idempotencyKey": key}});
    gateway.connect_client(ANA, Modern).send_request("tools/call", params)
}

/// Runs `reseal`, and returns the exit code and the counts of resealed and unreadable records.
fn run_reseal(deployment: &Deployment, flags: &[&str]) -> Value {
    let run = deployment.run_command(&[&["reseal", "--json"], flags].concat());
    assert_eq!(find_leak(&format!("{run:?}"), NEW_KEY), None);
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    json!([run.code, report["resealed"], report["unreadable"]])
}

fn list_failed_checks(deployment: &Deployment) -> Vec<Value> {
    let checks = run_doctor(deployment, &[]).1.into_iter();
    checks.filter(|check| check["ok"] == false).map(|check| check["code"].clone()).collect()
}

on_each_store!(master_key_is_rotated_while_replica_serves);

fn master_key_is_rotated_while_replica_serves(store: &TestStore) {
    let upstream = Upstream::start_default();
    let deployment = build_encrypting_deployment(Deployment::from_upstream(&upstream))
        .with_store(store)
        .with_env("MCPIZER_STORE", &store.url());
    let old = with_keys(&deployment.with_env("OLD_KEY", MASTER_KEY), "env://OLD_KEY");
    let (both, new) =
        (with_keys(&old, "env://NEW_KEY,env://OLD_KEY"), with_keys(&old, "env://NEW_KEY"));
    call_with_key(&old.serve(), "first").expect_text();

    let (both_keys_replica, new_key_replica) = (both.serve(), new.serve());
    call_with_key(&both_keys_replica, "second").expect_text();
    assert_eq!(
        (both_keys_replica.get_readiness_status(), new_key_replica.get_readiness_status()),
        (200, 503)
    );
    new_key_replica.process.wait_for_stderr("matches no --master-key");
    assert_eq!(call_with_key(&new_key_replica, "third").expect_refusal_code(), "store_unavailable");
    assert_eq!(list_failed_checks(&new), ["master_key_unusable"]);
    assert_eq!(run_reseal(&new, &[]), json!([3, null, null]));

    assert_eq!(
        [run_reseal(&both, &[]), run_reseal(&both, &[])],
        [json!([0, 1, 0]), json!([0, 0, 0])]
    );
    assert_ready(&new_key_replica);
    for key in ["first", "second"] {
        assert_eq!(
            call_with_key(&new_key_replica, key).expect_text(),
            call_with_key(&both_keys_replica, key).expect_text()
        );
    }
    assert_eq!((upstream.list_calls().len(), list_failed_checks(&new).len()), (2, 0));
}

#[test]
fn master_key_is_generated_lazily_and_replaceable_by_configured_key() {
    let upstream = Upstream::start_default();
    let deployment = build_encrypting_deployment(Deployment::from_upstream(&upstream));
    let gateway = deployment.serve();
    assert_ready(&gateway);
    assert_eq!(
        (list_failed_checks(&deployment).len(), run_reseal(&deployment, &[])),
        (0, json!([0, 0, 0]))
    );
    assert!(!deployment.get_path(GENERATED_KEY_PATH).exists());
    call_with_key(&gateway, "first").expect_text();

    let named = with_keys(&deployment, "env://NEW_KEY");
    call_with_key(&named.serve(), "first").expect_text();
    assert_eq!(run_reseal(&named, &[]), json!([0, 1, 0]));
    fs::remove_file(deployment.get_path(GENERATED_KEY_PATH)).unwrap();
    call_with_key(&named.serve(), "first").expect_text();
    assert_eq!(upstream.list_calls().len(), 1);
}

#[test]
fn lost_master_key_requires_explicit_flag_and_repeats_no_call() {
    let upstream = Upstream::start_default();
    let deployment = build_encrypting_deployment(Deployment::from_upstream(&upstream));
    call_with_key(&deployment.serve(), "first").expect_text();
    fs::remove_file(deployment.get_path(GENERATED_KEY_PATH)).unwrap();

    let gateway = deployment.serve();
    assert_eq!(gateway.get_readiness_status(), 503);
    assert_eq!(run_reseal(&deployment, &["--old-key-lost"]), json!([0, 0, 1]));
    assert_eq!(run_reseal(&deployment, &[]), json!([1, 0, 1]));
    assert_ready(&gateway);
    call_with_key(&gateway, "second").expect_text();
    assert!(call_with_key(&gateway, "first").is_failure());
    assert_eq!(upstream.list_calls().len(), 2);
}

#[test]
fn unreadable_master_key_fails_readiness_until_restored() {
    let upstream = Upstream::start_default();
    let deployment = Deployment::from_upstream(&upstream).with_flags(&["--usage", "memory"]);
    let deployment =
        with_keys(&deployment, &format!("file://{}", deployment.get_path("key").display()));
    let gateway = deployment.serve();
    assert_eq!(
        (gateway.get_readiness_status(), list_failed_checks(&deployment)),
        (503, vec![json!("master_key_unusable")])
    );
    deployment.write_file("key", "hunter2\n");
    assert_eq!(gateway.get_readiness_status(), 503);
    assert!(!gateway.process.wait_for_stderr("shorter than 32").contains("hunter2"));
    deployment.write_file("key", NEW_KEY);
    assert_ready(&gateway);
    gateway.process.wait_for_stderr("the store works again");
}

#[test]
fn startup_and_reload_reject_encrypting_policy_without_master_key_needs_postgres() {
    let upstream = Upstream::start_default();
    let plain = Deployment::from_upstream(&upstream)
        .with_store(&TestStore::start_postgres())
        .without_env("MCPIZER_MASTER_KEY");
    let approving = plain
        .clone()
        .with_policy_value("/grants/0/approval", json!({"by": [{"issuer": "admin-key"}]}));
    for encrypting_deployment in [build_encrypting_deployment(plain.clone()), approving] {
        let output = encrypting_deployment.serve_until_exit(ClientTransport::Http);
        assert!(
            output.code == Some(2) && output.stderr.contains("needs --master-key"),
            "{output:?}"
        );
        assert!(output.stderr.contains("policy.yaml:") && !output.stderr.contains("91c3e0a7d54f"));
    }
    let gateway = plain.serve();
    build_encrypting_deployment(plain).write_files();
    gateway.process.send_signal(Signal::HUP);
    assert!(gateway.process.wait_for_stderr("not reloaded").contains("needs --master-key"));
    assert_ready(&gateway);
}

#[test]
fn readiness_checks_store_with_in_memory_counters_needs_postgres() {
    let (upstream, store) = (Upstream::start_default(), TestStore::start_postgres());
    let deployment = build_encrypting_deployment(Deployment::from_upstream(&upstream))
        .with_store(&store)
        .with_env("MCPIZER_STORE", &store.url())
        .with_env("MCPIZER_USAGE", "memory");
    let gateway = deployment.serve();
    assert_ready(&gateway);

    let url = store.url();
    let name = url.rsplit('/').next().unwrap();
    let set_read_only = |value| {
        let sessions = format!(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'"
        );
        for sql in
            [format!("ALTER DATABASE {name} SET default_transaction_read_only = {value}"), sessions]
        {
            Postgres::run_sql(&Postgres::get_shared().url("postgres"), &sql);
        }
    };
    set_read_only("on");
    assert_eq!(
        (gateway.get_readiness_status(), list_failed_checks(&deployment)),
        (503, vec![json!("store_unavailable")])
    );
    set_read_only("off");
    wait_until("`/ready` returns status 200", || gateway.get_readiness_status() == 200);
}
