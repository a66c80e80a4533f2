//! Black-box tests of `mcpizer serve` and `mcpizer catalog` on the built binary.

#![cfg(test)]

mod filters;
mod harness;

mod access_report;
mod api_keys;
mod approvals;
mod audit;
mod audit_context;
mod audit_file;
mod audit_otlp;
mod audit_outbox;
mod audit_store;
#[cfg(target_os = "linux")]
mod audit_sync_needs_strace;
mod authentication;
mod browser_needs_node_needs_chromium;
mod catalog;
mod certificates;
mod compact_grants;
mod conformance_needs_node;
mod console;
mod counter_identity;
mod counters;
mod counters_needs_redis;
mod dashboard_needs_prometheus;
mod decisions;
mod delegation;
mod denial_advice;
mod doctor;
mod drafts;
mod end_to_end;
mod envelopes;
mod faulty_upstreams;
mod fidelity;
mod fixed_arguments;
mod helm_chart_needs_helm_needs_python;
mod http2_upstreams;
mod http_listener;
mod http_responses;
mod input_requests;
mod instructions;
mod invalid_definitions;
mod isolation;
mod labels;
mod lifecycle;
mod limits;
mod listener;
mod logging;
mod mcp_apps;
mod memory_budget;
mod metrics;
mod namespaces;
mod notifications;
mod oauth;
mod offboarding;
mod official_peers;
mod onboarding;
mod openapi;
mod personal;
mod pinned_schemas;
mod policy_memory;
mod policy_sources;
mod public_issuers;
mod receipts;
mod redaction;
mod reload;
mod resource_limits;
mod rounds;
#[cfg(target_os = "linux")]
mod sandbox_needs_python;
mod sandbox_on_any_system;
mod secret_sources;
mod secrets;
mod shadow_policy;
mod shutdown;
mod stores;
#[cfg(target_os = "linux")]
mod stress;
mod supervision;
mod symlinks;
#[cfg(target_os = "linux")]
mod system_limits;
mod tasks;
mod tokens_needs_node;
mod tool_search;
mod traces;
mod upgrade;
mod upstream_compatibility;
mod url_query;
mod webhooks;
