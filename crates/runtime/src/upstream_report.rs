//! The configuration and the observed state of each upstream, on this replica.

use mcpizer_gateway::Gateway;
use mcpizer_mcp_client::{UpstreamStatus, resolve_max_processes};
use mcpizer_policy::{HttpTransport, NetworkAccess, Sandbox, SandboxPath, Spanned, Transport};
use mcpizer_policy_engine::Upstream;
use serde::Serialize;
use url::Url;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UpstreamReport {
    pub id: String,
    /// The transport's `kind`.
    pub transport: &'static str,
    /// The command, or the origin of the URL. Arguments and paths are omitted, since they may
    /// contain a secret.
    pub address: Option<String>,
    /// The upstream's location in the policy, as `policy.yaml:9:5`.
    pub location: String,
    /// `None` unless the transport is `mcp-stdio`, as is `sandbox`.
    pub max_processes: Option<u64>,
    pub sandbox: Option<SandboxReport>,
    #[serde(flatten)]
    pub status: UpstreamStatus,
}

#[derive(Serialize)]
#[serde(tag = "mode", rename_all = "lowercase")]
pub enum SandboxReport {
    Default,
    Disabled,
    Restricted {
        read: Vec<String>,
        write: Vec<String>,
        /// The allowed hosts with their ports, or the one entry `any`.
        network: Vec<String>,
        memory: Option<String>,
    },
}

/// Returns a report for each upstream of the active policy, in policy order. It contacts none.
pub fn list_upstream_reports(gateway: &Gateway) -> Vec<UpstreamReport> {
    let (compiled_policy, statuses) = gateway.list_upstream_statuses();
    compiled_policy.upstreams().iter().zip(statuses).map(build_report).collect()
}

fn build_report((upstream, status): (&Upstream, UpstreamStatus)) -> UpstreamReport {
    let format_origin = |http: &HttpTransport| {
        Url::parse(http.url.as_str()).ok().map(|url| url.origin().ascii_serialization())
    };
    let (transport, address, sandbox) = match &upstream.transport.value {
        Transport::Http(http) => ("mcp-http", format_origin(http), None),
        Transport::Sse(http) => ("mcp-sse", format_origin(http), None),
        Transport::OpenApi(http, _) => ("openapi", format_origin(http), None),
        Transport::Stdio(stdio) => {
            ("mcp-stdio", Some(stdio.command.to_string()), Some(describe_sandbox(&stdio.sandbox)))
        }
        Transport::Drafts => ("drafts", None, None),
    };
    UpstreamReport {
        id: upstream.id.to_string(),
        transport,
        address,
        location: upstream.location.label.to_string(),
        max_processes: sandbox.as_ref().map(|_| resolve_max_processes(upstream)),
        sandbox,
        status,
    }
}

fn describe_sandbox(sandbox: &Sandbox) -> SandboxReport {
    let format_paths =
        |paths: &[Spanned<SandboxPath>]| paths.iter().map(ToString::to_string).collect();
    match sandbox {
        Sandbox::Default => SandboxReport::Default,
        Sandbox::Disabled => SandboxReport::Disabled,
        Sandbox::Restricted(rules) => SandboxReport::Restricted {
            read: format_paths(&rules.read),
            write: format_paths(&rules.write),
            network: match &rules.network {
                NetworkAccess::Hosts(hosts) => hosts.iter().map(ToString::to_string).collect(),
                NetworkAccess::Any => vec!["any".to_owned()],
            },
            memory: rules.memory.map(|memory| memory.to_string()),
        },
    }
}
