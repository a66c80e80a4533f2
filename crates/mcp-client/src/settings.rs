//! The policy's settings for the sessions of one upstream.

use std::time::Duration;

use mcpizer_policy_engine::Upstream;
use mcpizer_policy_engine::document::{ClientFeature, Isolation, Transport};
use mcpizer_protocol::{ClientCapabilities, Revision};

use crate::process_limit::resolve_max_processes;

/// The limit on HTTP sessions, which are cheap and so not bound by `maxProcesses`.
const MAX_HTTP_SESSIONS: usize = 4096;

#[derive(PartialEq)]
pub(crate) struct UpstreamSettings {
    pub(crate) transport: Transport,
    pub(crate) call_timeout: Duration,
    pub(crate) idle_timeout: Duration,
    pub(crate) max_sessions: usize,
    /// Whether each principal gets a separate session.
    pub(crate) isolates_callers: bool,
    /// Whether a header has the id or an attribute of the caller.
    pub(crate) describes_caller: bool,
    /// Whether each request has a separate response stream.
    pub(crate) is_streamable_http: bool,
    /// The capabilities that the upstream may require from callers.
    pub(crate) client_capabilities: ClientCapabilities,
    /// The revision to use, or `None` to detect it.
    pub(crate) pinned_revision: Option<Revision>,
}

impl UpstreamSettings {
    pub(crate) fn is_stdio(&self) -> bool {
        matches!(self.transport, Transport::Stdio(_))
    }

    pub(crate) fn is_openapi(&self) -> bool {
        matches!(self.transport, Transport::OpenApi(..))
    }

    pub(crate) fn from_upstream(upstream: &Upstream) -> Self {
        let transport = &upstream.transport.value;
        let capabilities = upstream.client.iter().map(|feature| match feature.value {
            ClientFeature::Elicitation => ClientCapabilities::FORM | ClientCapabilities::URL,
            ClientFeature::Sampling => {
                ClientCapabilities::SAMPLING | ClientCapabilities::SAMPLING_TOOLS
            }
            ClientFeature::Roots => ClientCapabilities::ROOTS,
        });
        let revision =
            transport.get_protocol().and_then(|protocol| Revision::parse(protocol.as_str()));
        Self {
            transport: transport.clone(),
            call_timeout: upstream.timeout.to_duration(),
            idle_timeout: upstream.idle.to_duration(),
            max_sessions: match transport {
                Transport::Stdio(_) => {
                    usize::from(u16::try_from(resolve_max_processes(upstream)).unwrap_or(u16::MAX))
                }
                Transport::Http(_)
                | Transport::Sse(_)
                | Transport::OpenApi(..)
                | Transport::Drafts => MAX_HTTP_SESSIONS,
            },
            isolates_callers: upstream.isolation.value == Isolation::Caller,
            describes_caller: transport.iter_caller_values().next().is_some(),
            is_streamable_http: matches!(transport, Transport::Http(_)),
            // Sessions and the catalog are shared by clients with and without MCP Apps.
            client_capabilities: capabilities.chain([ClientCapabilities::APPS]).collect(),
            pinned_revision: revision
                .or(matches!(transport, Transport::Sse(_)).then_some(Revision::NEWEST_LEGACY)),
        }
    }
}
