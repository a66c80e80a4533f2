//! The health of this replica: its readiness, its policy, its last reload and its upstreams.

use mcpizer_gateway::{Gateway, ReloadStatus};
use mcpizer_mcp_client::{DriftStatus, UpstreamHealth};
use serde::Serialize;

use crate::upstream_report::{UpstreamReport, list_upstream_reports};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HealthReport {
    /// The version of mcpizer.
    pub version: &'static str,
    /// Whether the audit sinks, the rate limiter and the store are available, as `/ready` reports.
    pub ready: bool,
    pub policy: PolicySummary,
    pub last_reload: Option<ReloadStatus>,
    pub upstreams: UpstreamSummary,
}

#[derive(Serialize)]
pub struct PolicySummary {
    pub version: String,
    pub name: Option<String>,
    #[serde(rename = "capabilities")]
    pub capability_count: usize,
    #[serde(rename = "tools")]
    pub tool_count: usize,
}

/// The ids of the upstreams, by their state.
#[derive(Serialize)]
pub struct UpstreamSummary {
    pub up: Vec<String>,
    pub failing: Vec<String>,
    pub unknown: Vec<String>,
    /// These are also in one of the other lists.
    pub drifted: Vec<String>,
}

impl HealthReport {
    pub async fn collect(gateway: &Gateway) -> Self {
        let ready = gateway.is_ready().await;
        let (policy, upstreams) = (gateway.get_compiled_policy(), list_upstream_reports(gateway));
        let list_ids = |is_selected: fn(&&UpstreamReport) -> bool| {
            upstreams.iter().filter(is_selected).map(|upstream| upstream.id.clone()).collect()
        };
        Self {
            version: env!("CARGO_PKG_VERSION"),
            ready,
            policy: PolicySummary {
                version: policy.version().to_owned(),
                name: policy.name().map(str::to_owned),
                capability_count: policy.iter_capability_ids().count(),
                tool_count: policy.iter_tools().count(),
            },
            last_reload: gateway.get_last_reload(),
            upstreams: UpstreamSummary {
                up: list_ids(|upstream| upstream.status.health == UpstreamHealth::Up),
                failing: list_ids(|upstream| upstream.status.health == UpstreamHealth::Failing),
                unknown: list_ids(|upstream| upstream.status.health == UpstreamHealth::Unknown),
                drifted: list_ids(|upstream| {
                    matches!(upstream.status.drift, DriftStatus::Drifted(_))
                }),
            },
        }
    }
}
