//! The gateway's configuration: a key, a grant with a limit, a secret to redact, and auditing.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use mcpizer_openapi::{ReservedNames, convert_spec};
use mcpizer_test_redis::Redis;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::issuer::{AUDIENCE, DISCOVERY_PATH};
use crate::kernel::CoreAssignment;
use crate::load::KEY;
use crate::scenario::{
    ClientTransport, CounterBackend, CredentialKind, FlowRole, LoadSchedule, SandboxMode,
    ScenarioConfig, UpstreamTransport, Workload,
};
use crate::tool_distribution::ToolDistribution;
use crate::upstream::{self, SECRET};
use crate::{delegation, panel, personal_accounts, programs, receipts, tls, tool_search};

/// The gateway's prefix for the fixture's tool names.
pub(super) const PREFIX: &str = "fixture__";
/// The default of `--max-open-calls`.
const DEFAULT_MAX_OPEN_CALLS: usize = 1024;

pub(super) async fn configure_command(
    command: &mut Command,
    directory: &Path,
    upstream: SocketAddr,
    config: ScenarioConfig,
    cores: CoreAssignment,
) -> Result<()> {
    let transport = if let LoadSchedule::ColdStarts { .. } = config.schedule {
        // `taskset` would add to the latency, and the gateway is idle while the child starts.
        json!({ "kind": "mcp-stdio", "command": env::current_exe()?, "args": ["--stdio-upstream"] })
    } else if config.upstream == UpstreamTransport::Stdio {
        // The child would otherwise share the gateway's core.
        let args = json!(["-c", cores.load.to_string(), env::current_exe()?, "--stdio-upstream"]);
        json!({ "kind": "mcp-stdio", "command": "taskset", "args": args })
    } else if config.upstream == UpstreamTransport::OpenApi {
        fs::write(directory.join("spec.json"), upstream::build_openapi_spec().to_string())?;
        json!({ "kind": "openapi", "spec": "spec.json", "url": format!("http://{upstream}/api") })
    } else {
        json!({ "kind": "mcp-http", "url": format!("http://{upstream}/mcp") })
    };
    let (policy_file, catalog_file) =
        (directory.join("policy.yaml"), directory.join("catalog.yaml"));
    let mut policy = build_policy(
        &transport,
        &build_issuer(config.credential, upstream),
        &build_account(config, upstream),
    );
    adapt_policy(&mut policy, config, upstream)
        .context("the generated policy is missing a key that the scenario edits")?;
    fs::write(&policy_file, format!("{policy:#}"))?;
    let catalog = if config.workload.is_page() {
        command.envs(panel::iter_agent_keys());
        panel::build_catalog()
    } else if config.upstream == UpstreamTransport::OpenApi {
        build_openapi_catalog()?
    } else if let Workload::Search { .. } = config.workload {
        tool_search::TOOLS.build_catalog()
    } else {
        config.distribution.map_or_else(build_catalog, ToolDistribution::build_catalog)
    };
    fs::write(&catalog_file, format!("{catalog:#}"))?;
    if config.is_personal() {
        personal_accounts::connect_accounts(&policy_file, &get_store_path(directory)).await?;
    }
    if let Workload::Replay { stored, .. } = config.workload {
        receipts::populate_store(&get_store_path(directory), stored).await?;
    }

    // Inherited MCPIZER_* variables would affect the measurement.
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"MCPIZER_") {
            command.env_remove(name);
        }
    }
    command.envs([("BENCH_KEY", KEY), ("BENCH_SECRET", SECRET)]);
    command.arg("serve").arg(&policy_file).arg("--catalog").arg(catalog_file);
    if let Workload::Search { has_model } = config.workload {
        tool_search::configure_command(command, directory, has_model)?;
    }
    if config.has_shadow_policy {
        command.arg("--shadow-policy").arg(policy_file);
    }
    if config.open_calls > DEFAULT_MAX_OPEN_CALLS {
        command.args(["--max-open-calls", &config.open_calls.to_string()]);
    }
    if let Workload::Replay { .. } = config.workload {
        // The synthetic receipts belong to this namespace.
        command.args(["--namespace", "mcpizer"]);
    }
    if config.protocol.has_tls() {
        command.arg("--tls-cert").arg(directory.join(tls::CERTIFICATE_FILE));
        command.arg("--tls-key").arg(directory.join(tls::KEY_FILE));
    }
    if config.has_metrics {
        command.args(["--metrics", "127.0.0.1:0"]);
    }
    command.env("XDG_STATE_HOME", directory);
    match config.client {
        ClientTransport::Http(_)
            if matches!(
                config.credential,
                CredentialKind::Connection { .. } | CredentialKind::Assertion
            ) =>
        {
            let address = super::find_free_address()?;
            command.args([
                "--http",
                "--port",
                &address.port().to_string(),
                "--public-url",
                &format!("http://{address}"),
            ])
        }
        ClientTransport::Http(_) => command.args(["--http", "--port", "0"]),
        ClientTransport::Stdio => command.env("MCPIZER_API_KEY", KEY),
    };
    Ok(())
}

/// Creates an API key for the policy in `directory` with the gateway's `program`, and returns it.
pub(super) async fn create_api_key(program: &Path, directory: &Path) -> Result<String> {
    let mut command = Command::new(program);
    command.env_clear().env("XDG_STATE_HOME", directory);
    command.args(["keys", "create"]).arg(directory.join("policy.yaml"));
    command.args(["--issuer=bench", "--subject=load", "--attr=role=automation"]);
    let output = command.output().await?;
    ensure!(
        output.status.success(),
        "`keys create` failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
}

pub(super) fn get_store_path(directory: &Path) -> PathBuf {
    directory.join("mcpizer/store.sqlite")
}

/// Sets `--usage`, unless `counters` is its default. Returns the Redis server, if one was started;
/// it shares the load generator's core.
pub(super) fn configure_counters(
    counters: CounterBackend,
    command: &mut Command,
) -> Result<Option<Redis>> {
    let (usage, redis) = match counters {
        CounterBackend::Store => return Ok(None),
        CounterBackend::Memory => ("memory".into(), None),
        CounterBackend::Redis => {
            programs::install_peer("redis")?;
            let redis = Redis::start()?;
            (redis.get_url(), Some(redis))
        }
    };
    command.args(["--usage", &usage]);
    Ok(redis)
}

fn build_issuer(credential: CredentialKind, provider: SocketAddr) -> Value {
    match credential {
        CredentialKind::Key | CredentialKind::Connection { .. } => json!({
            "id": "bench",
            "kind": "static-key",
            "subject": "load",
            "login": credential != CredentialKind::Key,
            "secret": { "ref": "env://BENCH_KEY" },
            "attributes": { "role": "automation" },
        }),
        CredentialKind::ApiKey => {
            json!({ "id": "bench", "kind": "api-key", "attributes": { "role": "key:role" } })
        }
        CredentialKind::Tokens(_)
        | CredentialKind::PersonalAccounts
        | CredentialKind::Exchange
        | CredentialKind::Assertion => json!({
            "id": "bench",
            "kind": "oidc",
            "discovery": format!("http://{provider}{DISCOVERY_PATH}"),
            "audience": AUDIENCE,
            "attributes": { "role": "claim:role", "team": "claim:groups", "email": "claim:email" },
        }),
    }
}

fn build_account(config: ScenarioConfig, provider: SocketAddr) -> Value {
    if config.is_personal() {
        json!({ "id": "reader", "personal": { "kind": "oauth", "client": "bench" } })
    } else if config.credential == CredentialKind::Exchange {
        let endpoint = format!("http://{provider}{}", delegation::EXCHANGE_PATH);
        json!({ "id": "reader", "exchange": { "kind": "token-exchange", "tokenEndpoint": endpoint, "client": "bench" } })
    } else if config.credential == CredentialKind::Assertion {
        json!({ "id": "reader", "assertion": { "audience": "fixture", "attributes": ["role"] } })
    } else {
        json!({ "id": "reader", "secret": { "ref": "env://BENCH_SECRET" } })
    }
}

fn build_policy(transport: &Value, issuer: &Value, account: &Value) -> Value {
    let tools: Vec<_> = (upstream::list_tools("").iter())
        .map(|tool| json!({ "name": tool["name"], "capability": "records.read" }))
        .collect();
    json!({
        "version": 1,
        "capabilities": [{ "id": "records.read" }],
        "upstreams": [{ "id": "fixture", "transport": transport, "tools": tools }],
        "accounts": [account],
        "principals": { "issuers": [issuer] },
        "grants": [{
            "to": { "issuer": "bench", "attributes": { "role": "automation" } },
            "capabilities": ["records.read"],
            "using": "reader",
            "limits": { "calls": 1_000_000_000, "per": "1h" },
        }],
    })
}

fn adapt_policy(policy: &mut Value, config: ScenarioConfig, upstream: SocketAddr) -> Option<()> {
    if let Some(role) = config.flow_role {
        add_flow_rule(policy, role)?;
    }
    let capability_count = policy.get("capabilities")?.as_array()?.len();
    let mut set_value = |pointer: &str, key: &str, value| {
        policy.pointer_mut(pointer)?.as_object_mut()?.insert(key.to_owned(), value);
        Some(())
    };
    if config.has_condition {
        for index in 0..capability_count {
            set_value(
                &format!("/capabilities/{index}"),
                "parameters",
                json!({ "text": "string" }),
            )?;
        }
        set_value("/grants/0", "when", json!({ "text": { "prefix": "hello" } }))?;
    }
    if config.has_filter {
        let detectors = ["secret", "payment-card", "iban", "email"];
        let filter = json!({ "id": "all", "on": ["arguments", "results"], "detect": detectors });
        set_value("", "filters", json!([filter]))?;
    }
    if config.has_webhook {
        // These are the events that an allowed call can cause.
        let events = ["limit.exhausted", "upstream.failed", "catalog.drifted"];
        let url = format!("http://{upstream}/webhook");
        set_value("", "webhooks", json!([{ "id": "alerts", "url": url, "events": events }]))?;
    }
    let sandbox = match config.sandbox {
        SandboxMode::Default => None,
        SandboxMode::Disabled => Some(json!(false)),
        SandboxMode::Strict => Some(json!({})),
        SandboxMode::NetworkAllowlist => Some(json!({ "network": [upstream.to_string()] })),
    };
    if let Some(sandbox) = sandbox {
        set_value("/upstreams/0/transport", "sandbox", sandbox)?;
    }
    if config.workload == Workload::Resource {
        let mapping =
            json!({ "uriPrefix": upstream::RESOURCE_PREFIX, "capability": "records.read" });
        set_value("/upstreams/0", "resources", json!([mapping]))?;
    }
    if config.workload.is_page() {
        panel::extend_policy(policy)?;
    }
    if let Workload::Search { .. } = config.workload {
        tool_search::TOOLS.rewrite_policy(policy)?;
    }
    if config.restricts_other_tools {
        restrict_other_tools(policy)?;
    }
    config.distribution.map_or(Some(()), |distribution| distribution.rewrite_policy(policy))
}

/// Adds a second capability, and a rule that guards one of the two after a call of the other.
fn add_flow_rule(policy: &mut Value, role: FlowRole) -> Option<()> {
    let (labelled, guarded) = match role {
        FlowRole::Guarded => ("records.other", "records.read"),
        FlowRole::Labelled => ("records.read", "records.other"),
    };
    *policy
        .pointer_mut("/upstreams/0/tools")?
        .as_array_mut()?
        .last_mut()?
        .get_mut("capability")? = json!("records.other");
    policy.pointer_mut("/grants/0/capabilities")?.as_array_mut()?.push(json!("records.other"));
    *policy.get_mut("capabilities")? =
        json!([{ "id": labelled, "labels": ["untrusted"] }, { "id": guarded }]);
    let flow = json!({ "id": "guard", "after": ["untrusted"], "capabilities": [guarded] });
    policy.as_object_mut()?.insert("flows".to_owned(), json!([flow]));
    Some(())
}

/// Requires an idempotency key and an approval for every tool except `echo`.
fn restrict_other_tools(policy: &mut Value) -> Option<()> {
    for tool in policy.pointer_mut("/upstreams/0/tools")?.as_array_mut()? {
        let name = tool.get("name").filter(|name| *name != "echo");
        if let Some(name) = name {
            *tool =
                json!({ "name": name, "capability": "records.write", "idempotency": "required" });
        }
    }
    policy.get_mut("capabilities")?.as_array_mut()?.push(json!({ "id": "records.write" }));
    policy.get_mut("grants")?.as_array_mut()?.push(json!({
        "to": { "issuer": "bench" },
        "capabilities": ["records.write"],
        "using": "reader",
        "approval": { "by": [{ "issuer": "bench" }] },
    }));
    Some(())
}

fn build_catalog() -> Value {
    build_catalog_from_tools(upstream::list_tools(""))
}

fn build_openapi_catalog() -> Result<Value> {
    let spec = upstream::build_openapi_spec().to_string();
    let converted = convert_spec(spec.as_bytes(), &ReservedNames::default())?;
    let tools = converted.definitions.iter().map(|json| serde_json::from_str(json));
    Ok(build_catalog_from_tools(tools.collect::<Result<_, _>>()?))
}

fn build_catalog_from_tools(mut tools: Vec<Value>) -> Value {
    for tool in tools.iter_mut().filter_map(Value::as_object_mut) {
        tool.insert("upstream".to_owned(), "fixture".into());
    }
    json!({ "version": 1, "tools": tools })
}

pub(super) fn parse_listening_address(log: &str) -> Option<SocketAddr> {
    let (_, url) = log.split_once("listening on ")?;
    url.split_once("://")?.1.split_once("/mcp")?.0.parse().ok()
}

/// Checks that each call has one allow record and one result record. Listing is not audited.
pub(super) fn check_audit(log: &str, workload: Workload, call_count: usize) -> Result<()> {
    #[derive(Deserialize)]
    struct AuditRecord<'a> {
        event: &'a str,
        outcome: Option<&'a str>,
        status: Option<&'a str>,
    }

    let expected_status =
        Some(if let Workload::Replay { .. } = workload { "replayed" } else { "ok" });
    let (mut allowed_count, mut result_count) = (0, 0);
    for line in log.lines() {
        match serde_json::from_str(line) {
            Ok(AuditRecord { event: "decision", outcome: Some("allow"), .. }) => allowed_count += 1,
            Ok(AuditRecord { event: "result", status, .. }) if status == expected_status => {
                result_count += 1;
            }
            _ => {}
        }
    }
    let expected = match workload {
        Workload::List | Workload::Search { .. } => 0,
        Workload::Page(_) => panel::DRAFT_COUNT,
        _ => call_count,
    };
    ensure!(
        allowed_count == expected && result_count == expected,
        "the audit log has {allowed_count} allowed calls and {result_count} results instead of {expected}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALLOWED: &str = r#"{"id":"1","event":"decision","outcome":"allow"}"#;
    const DENIED: &str = r#"{"id":"1","event":"decision","outcome":"deny"}"#;
    const RESULT: &str = r#"{"id":"1","event":"result","status":"ok"}"#;

    #[test]
    fn check_audit_requires_one_decision_and_one_result_per_call() {
        let accepts = |lines: &[&str]| check_audit(&lines.join("\n"), Workload::Echo, 1).is_ok();
        assert!(accepts(&["listening on http://127.0.0.1:4000/mcp", ALLOWED, RESULT]));
        assert!(!accepts(&[ALLOWED]));
        assert!(
            check_audit(
                &[ALLOWED, RESULT].join("\n"),
                Workload::Replay { stored: 1, requested: 1 },
                1
            )
            .is_err()
        );
        assert!(!accepts(&[DENIED, RESULT]));
        assert!(!accepts(&[ALLOWED, ALLOWED, RESULT]));
    }

    #[test]
    fn parse_listening_address_ignores_partial_log_line() {
        assert_eq!(parse_listening_address("listening on http://127.0.0.1:40"), None);
        for scheme in ["http", "https"] {
            let log = format!("listening on {scheme}://127.0.0.1:4000/mcp\n");
            assert_eq!(parse_listening_address(&log).unwrap().port(), 4000);
        }
    }
}
