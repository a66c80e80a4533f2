//! Integration tests of the compiled policy.

#![cfg(test)]

mod agreement;
mod approvals;
mod arguments;
mod audit;
mod compact_grants;
mod diagnostics;
mod diff;
mod diff_agreement;
mod diff_cost;
mod diff_edge_cases;
mod diff_symmetry;
mod entitlements;
mod filters;
mod fixed_arguments;
mod flow_agreement;
mod flows;
mod generator;
mod limits;
mod memory;
mod model;
mod requirements;
mod sandbox;
mod webhooks;

use jiff::Timestamp;
use mcpizer_policy_engine::{Claims, CompiledPolicy, Principal, compile_source};

/// A policy with two tools of one capability, two accounts and two issuers, before its grants.
const POLICY_PREFIX: &str = r#"
version: 1
capabilities:
  - { id: write, parameters: { owner: string, path: string, size: number, force: boolean } }
  - { id: read }
upstreams:
  - id: up
    transport: { kind: mcp-stdio, command: server }
    tools:
      - { name: put, capability: write }
      - { name: move, capability: write, parameters: { owner: /repo/owner, path: [/from, /to], size: none } }
      - { name: get, capability: read }
    prompts: [{ name: triage, capability: read }]
    resources: [{ uriPrefix: "repo://acme/", capability: read }]
accounts: [{ id: one }, { id: two }]
principals:
  issuers:
    - id: corp
      kind: oidc
      discovery: https://id.example.com/.well-known/openid-configuration
      audience: mcpizer
      attributes: { team: "claim:groups" }
    - { id: ci, kind: static-key, subject: agent, secret: { ref: "env://KEY" }, attributes: { team: bots } }
grants:
"#;

fn build_policy_source(grants: &[impl AsRef<str>]) -> String {
    grants
        .iter()
        .fold(POLICY_PREFIX.to_owned(), |policy, grant| policy + "  - { " + grant.as_ref() + " }\n")
}

fn compile_valid_policy(policy: &str) -> CompiledPolicy {
    let compiled = compile_source(policy, "policy.yaml", None);
    compiled.compiled_policy.unwrap_or_else(|| panic!("{:#?}\n{policy}", compiled.diagnostics))
}

fn build_team_member(compiled: &CompiledPolicy, teams: &[&str]) -> Principal {
    let attributes = teams.iter().map(|team| ("team".to_owned(), (*team).to_owned())).collect();
    compiled
        .resolve_principal("corp", &Claims { subject: Some("ana".into()), attributes })
        .0
        .unwrap()
}

fn parse_date(date: &str) -> Timestamp {
    mcpizer_policy_engine::document::parse_instant(date).unwrap()
}
