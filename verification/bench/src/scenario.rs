//! The benchmark scenarios and their configurations.

use std::fmt;

use clap::ValueEnum;

use crate::panel::PanelPage;
use crate::tool_distribution::ToolDistribution;
use crate::{connections, personal_accounts, receipts};

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Scenario {
    /// A small tools/call at 2026-07-28, from 32 connections, with the default flags
    Small,
    /// The small call from one connection, for its latency
    Single,
    /// The small call at a fixed rate of 5,000 per second, for its p99 latency
    OpenLoop,
    /// The small call over TLS 1.3
    Tls,
    /// The small call over TLS 1.3, as 32 streams of one HTTP/2 connection
    Http2,
    /// The small call with two cores, and a worker thread on each
    Threads,
    /// The small call with the audit store, a flow rule and a filter
    Protected,
    /// The same, with TLS, JWTs, exchange, a condition, a shadow policy, metrics and a webhook
    Everything,
    /// The small call with a session at 2025-11-25 on both sides
    Legacy,
    /// The small call from a 2025-11-25 client to a 2026-07-28 upstream
    LegacyClient,
    /// The small call from a 2026-07-28 client to a 2025-11-25 upstream
    LegacyUpstream,
    /// The small call, with an event stream as the upstream's response
    Sse,
    /// A 700 kB result of 10,000 rows, from 4 connections
    Large,
    /// The large result from a 2025-11-25 upstream
    LargeLegacy,
    /// The large result as an event stream
    LargeSse,
    /// The large result from an upstream on stdio
    LargeStdio,
    /// The small call, under a grant with a condition on its argument
    Condition,
    /// The small call to a REST API, as a POST with a JSON body
    Openapi,
    /// The small call, with all four detectors on its arguments and its result
    Filter,
    /// The large result, with all four detectors
    LargeFilter,
    /// resources/read of a short text, under a mapped prefix
    Resource,
    /// tools/list of 100 tools
    List,
    /// The small call from a client on stdio, 32 at a time
    StdioClient,
    /// The small call to an upstream on stdio
    StdioUpstream,
    /// The first call to each of 21 upstreams on stdio, which starts its server
    ColdStdio,
    /// The same, in the strictest sandbox
    ColdStrict,
    /// The same, in a sandbox with a network allowlist
    ColdNetwork,
    /// The small call, counted in memory instead of the store
    Memory,
    /// The small call under a flow rule, so that it reads the caller's labels
    Guarded,
    /// The same, of a capability that adds a label
    Labelled,
    /// The small call, counted in Redis
    Redis,
    /// The small call with a JWT of 1 kB instead of a static key
    Jwt,
    /// The small call with an API key instead of a static key
    ApiKey,
    /// The small call, audited to a hash-chained file instead of stderr
    AuditFile,
    /// The small call, decided again under a shadow policy
    Shadow,
    /// The small call, audited to the audit store in a SQLite file instead of stderr
    AuditStore,
    /// The small call from 10,000 principals round-robin, each with a JWT
    Principals,
    /// The small call to 10,000 tools round-robin
    Tools,
    /// The small call to 200 upstreams round-robin
    Upstreams,
    /// A search of 10,000 tools by keywords, from one connection
    Search,
    /// The same, with an embedding model of 256 dimensions
    SearchModel,
    /// The small call from 5,000 connections at once
    Crowd,
    /// The small call from 1,000 users round-robin, each with a JWT and a personal account
    Personal,
    /// The same users, each with a cached token from an exchange
    Exchange,
    /// The same users, each with a cached assertion
    Assertion,
    /// The small call with a connection's token, of 100 that are stored
    Connection,
    /// The same, of 100,000
    Connections,
    /// The panel's home page from one browser, with 1,000 tools, 1,000 waiting calls and 100,000 connections
    Panel,
    /// The same, with a search for tools
    PanelSearch,
    /// The consent page, with the same records
    PanelConsent,
    /// The list of personal accounts, with the same records
    PanelAccounts,
    /// The list of waiting calls, with the same records
    PanelApprovals,
    /// One waiting call, with the same records
    PanelApproval,
    /// The history of approvals, with the same records
    PanelHistory,
    /// The list of drafts, with the same records
    PanelDrafts,
    /// The small call, while the policy's other tools need keys and approvals
    Unkeyed,
    /// The small call with a new idempotency key, so that a receipt is stored
    Keyed,
    /// The small call, replayed from one of 1,000 receipts
    Replay,
    /// The same 1,000, among 1,000,000
    Replays,
    /// Any of those 1,000,000, so that no cache helps
    ColdReplays,
}

/// Small in a debug build, which only checks that the scenarios run.
const COLD_SERVER_COUNT: usize = if cfg!(debug_assertions) { 3 } else { 21 };

/// The scenario `small`, from which the others are derived.
const SMALL_CONFIG: ScenarioConfig = ScenarioConfig {
    workload: Workload::Echo,
    open_calls: 32,
    schedule: LoadSchedule::ClosedLoop,
    protocol: HttpProtocol::Http1,
    distribution: None,
    credential: CredentialKind::Key,
    client: ClientTransport::Http(Era::Modern),
    upstream: UpstreamTransport::Json(Era::Modern),
    counters: CounterBackend::Store,
    recorder: Recorder::Stderr,
    restricts_other_tools: false,
    has_condition: false,
    has_filter: false,
    has_shadow_policy: false,
    flow_role: None,
    has_metrics: false,
    has_webhook: false,
    is_multi_threaded: false,
    sandbox: SandboxMode::Default,
};

impl Scenario {
    pub(crate) fn get_config(self) -> ScenarioConfig {
        let small = SMALL_CONFIG;
        let (client, upstream) =
            (ClientTransport::Http(Era::Legacy), UpstreamTransport::Json(Era::Legacy));
        match self {
            Self::Small => small,
            Self::OpenLoop => ScenarioConfig { schedule: LoadSchedule::OpenLoop, ..small },
            Self::Tls => ScenarioConfig { protocol: HttpProtocol::Http1OverTls, ..small },
            Self::Http2 => ScenarioConfig { protocol: HttpProtocol::Http2OverTls, ..small },
            Self::Threads => ScenarioConfig { is_multi_threaded: true, ..small },
            Self::Protected => ScenarioConfig {
                recorder: Recorder::Store,
                has_filter: true,
                ..Self::Guarded.get_config()
            },
            Self::Everything => ScenarioConfig {
                protocol: HttpProtocol::Http1OverTls,
                credential: CredentialKind::Exchange,
                has_condition: true,
                has_shadow_policy: true,
                has_metrics: true,
                has_webhook: true,
                ..Self::Protected.get_config()
            },
            Self::ColdStdio => small.with_cold_starts(SandboxMode::Default),
            Self::ColdStrict => small.with_cold_starts(SandboxMode::Strict),
            Self::ColdNetwork => small.with_cold_starts(SandboxMode::NetworkAllowlist),
            Self::Jwt => small.with_credential(CredentialKind::Tokens(1)),
            Self::ApiKey => small.with_credential(CredentialKind::ApiKey),
            Self::Principals => small.with_credential(CredentialKind::Tokens(10_000)),
            Self::Tools => small.with_distribution(10_000, 1),
            Self::Upstreams => small.with_distribution(200, 200),
            Self::Search | Self::SearchModel => {
                let workload = Workload::Search { has_model: matches!(self, Self::SearchModel) };
                ScenarioConfig { workload, open_calls: 1, ..small }
            }
            Self::Crowd => ScenarioConfig { open_calls: 5_000, ..small },
            Self::Personal => small.with_credential(CredentialKind::PersonalAccounts),
            Self::Exchange => small.with_credential(CredentialKind::Exchange),
            Self::Assertion => small.with_credential(CredentialKind::Assertion),
            Self::Connection => small.with_connections(connections::SMALL_COUNT),
            Self::Connections => small.with_connections(connections::LARGE_COUNT),
            Self::Panel => small.with_page(PanelPage::Home),
            Self::PanelSearch => small.with_page(PanelPage::Search),
            Self::PanelConsent => small.with_page(PanelPage::Consent),
            Self::PanelAccounts => small.with_page(PanelPage::Accounts),
            Self::PanelApprovals => small.with_page(PanelPage::Approvals),
            Self::PanelApproval => small.with_page(PanelPage::Approval),
            Self::PanelHistory => small.with_page(PanelPage::History),
            Self::PanelDrafts => small.with_page(PanelPage::Drafts),
            Self::Unkeyed => ScenarioConfig { restricts_other_tools: true, ..small },
            Self::Replay => small.with_replay(receipts::SMALL_COUNT, receipts::SMALL_COUNT),
            Self::Replays => small.with_replay(receipts::LARGE_COUNT, receipts::SMALL_COUNT),
            Self::ColdReplays => small.with_replay(receipts::LARGE_COUNT, receipts::LARGE_COUNT),
            Self::AuditFile => ScenarioConfig { recorder: Recorder::File, ..small },
            Self::AuditStore => ScenarioConfig { recorder: Recorder::Store, ..small },
            Self::Legacy => ScenarioConfig { client, upstream, ..small },
            Self::LegacyClient => ScenarioConfig { client, ..small },
            Self::LegacyUpstream => ScenarioConfig { upstream, ..small },
            Self::Sse => ScenarioConfig { upstream: UpstreamTransport::Sse, ..small },
            Self::Large => ScenarioConfig { workload: Workload::Rows, open_calls: 4, ..small },
            Self::LargeLegacy => ScenarioConfig { upstream, ..Self::Large.get_config() },
            Self::LargeSse => {
                ScenarioConfig { upstream: UpstreamTransport::Sse, ..Self::Large.get_config() }
            }
            Self::LargeStdio => {
                ScenarioConfig { upstream: UpstreamTransport::Stdio, ..Self::Large.get_config() }
            }
            Self::Shadow => ScenarioConfig { has_shadow_policy: true, ..small },
            Self::Condition => ScenarioConfig { has_condition: true, ..small },
            Self::Openapi => ScenarioConfig { upstream: UpstreamTransport::OpenApi, ..small },
            Self::Filter => ScenarioConfig { has_filter: true, ..small },
            Self::LargeFilter => ScenarioConfig { has_filter: true, ..Self::Large.get_config() },
            Self::Resource => ScenarioConfig { workload: Workload::Resource, ..small },
            Self::Keyed => ScenarioConfig { workload: Workload::Keyed, ..small },
            Self::List => ScenarioConfig { workload: Workload::List, ..small },
            Self::Single => ScenarioConfig { open_calls: 1, ..small },
            Self::StdioClient => ScenarioConfig { client: ClientTransport::Stdio, ..small },
            Self::StdioUpstream => ScenarioConfig { upstream: UpstreamTransport::Stdio, ..small },
            Self::Memory => ScenarioConfig { counters: CounterBackend::Memory, ..small },
            Self::Guarded => small.with_flow_role(FlowRole::Guarded),
            Self::Labelled => small.with_flow_role(FlowRole::Labelled),
            Self::Redis => ScenarioConfig { counters: CounterBackend::Redis, ..small },
        }
    }

    /// Returns the control configuration: a second gateway run per round, without the measured
    /// feature.
    pub(crate) fn get_control_config(self) -> Option<ScenarioConfig> {
        let credential = match self {
            Self::Principals => CredentialKind::Tokens(10),
            Self::Tools => return Some(self.get_config().with_distribution(100, 1)),
            Self::Upstreams => return Some(self.get_config().with_distribution(200, 2)),
            Self::Personal | Self::Exchange | Self::Assertion => {
                CredentialKind::Tokens(personal_accounts::USER_COUNT)
            }
            Self::ApiKey | Self::Connection => CredentialKind::Key,
            _ if matches!(self, Self::Connections) || self.get_config().workload.is_page() => {
                CredentialKind::Connection { stored: connections::SMALL_COUNT }
            }
            Self::Filter | Self::LargeFilter => {
                return Some(ScenarioConfig { has_filter: false, ..self.get_config() });
            }
            Self::StdioUpstream | Self::ColdStdio | Self::ColdStrict | Self::ColdNetwork => {
                return Some(ScenarioConfig {
                    sandbox: SandboxMode::Disabled,
                    ..self.get_config()
                });
            }
            Self::AuditStore
            | Self::Crowd
            | Self::Guarded
            | Self::Labelled
            | Self::Memory
            | Self::Openapi
            | Self::Shadow
            | Self::Threads
            | Self::Unkeyed => return Some(SMALL_CONFIG),
            Self::Replays | Self::ColdReplays => return Some(Self::Replay.get_config()),
            _ => return None,
        };
        Some(self.get_config().with_credential(credential))
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

#[derive(Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "each flag enables one feature")]
pub(crate) struct ScenarioConfig {
    pub(crate) workload: Workload,
    pub(crate) open_calls: usize,
    pub(crate) schedule: LoadSchedule,
    /// The protocol between an HTTP client and the relay.
    pub(crate) protocol: HttpProtocol,
    pub(crate) distribution: Option<ToolDistribution>,
    pub(crate) credential: CredentialKind,
    pub(crate) client: ClientTransport,
    pub(crate) upstream: UpstreamTransport,
    pub(crate) counters: CounterBackend,
    pub(crate) recorder: Recorder,
    /// The tools that are not called need a key and an approval.
    pub(crate) restricts_other_tools: bool,
    pub(crate) has_condition: bool,
    pub(crate) has_filter: bool,
    pub(crate) has_shadow_policy: bool,
    /// `None` if the policy has no labels and no flow rule.
    pub(crate) flow_role: Option<FlowRole>,
    pub(crate) has_metrics: bool,
    pub(crate) has_webhook: bool,
    pub(crate) is_multi_threaded: bool,
    /// The sandbox of an upstream on stdio.
    pub(crate) sandbox: SandboxMode,
}

impl ScenarioConfig {
    fn with_credential(self, credential: CredentialKind) -> Self {
        Self { credential, ..self }
    }

    fn with_connections(self, stored: usize) -> Self {
        self.with_credential(CredentialKind::Connection { stored })
    }

    fn with_replay(self, stored: u64, requested: u64) -> Self {
        Self { workload: Workload::Replay { stored, requested }, ..self }
    }

    fn with_cold_starts(self, sandbox: SandboxMode) -> Self {
        Self {
            open_calls: 1,
            schedule: LoadSchedule::ColdStarts { server_count: COLD_SERVER_COUNT },
            upstream: UpstreamTransport::Stdio,
            sandbox,
            ..self.with_distribution(COLD_SERVER_COUNT, COLD_SERVER_COUNT)
        }
    }

    fn with_distribution(self, tool_count: usize, upstream_count: usize) -> Self {
        Self { distribution: Some(ToolDistribution { tool_count, upstream_count }), ..self }
    }

    fn with_flow_role(self, role: FlowRole) -> Self {
        Self { flow_role: Some(role), ..self }
    }

    fn with_page(self, page: PanelPage) -> Self {
        let credential = CredentialKind::Connection { stored: connections::LARGE_COUNT };
        Self { workload: Workload::Page(page), open_calls: 1, credential, ..self }
    }

    pub(crate) fn is_personal(self) -> bool {
        self.credential == CredentialKind::PersonalAccounts
    }

    pub(crate) fn count_callers(self) -> usize {
        match self.credential {
            CredentialKind::Key | CredentialKind::ApiKey | CredentialKind::Connection { .. } => 1,
            CredentialKind::Tokens(principals) => principals,
            CredentialKind::PersonalAccounts
            | CredentialKind::Exchange
            | CredentialKind::Assertion => personal_accounts::USER_COUNT,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum LoadSchedule {
    ClosedLoop,
    OpenLoop,
    /// One call to each of `server_count` upstreams, without a warm-up and regardless of the
    /// round's duration.
    ColdStarts {
        server_count: usize,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HttpProtocol {
    Http1,
    Http1OverTls,
    Http2OverTls,
}

impl HttpProtocol {
    pub(crate) fn has_tls(self) -> bool {
        self != Self::Http1
    }
}

#[derive(Clone, Copy)]
pub(crate) enum SandboxMode {
    Default,
    Disabled,
    Strict,
    NetworkAllowlist,
}

/// The part that the called tool has in the policy's flow rule.
#[derive(Clone, Copy)]
pub(crate) enum FlowRole {
    Guarded,
    Labelled,
}

#[derive(Clone, Copy)]
pub(crate) enum CounterBackend {
    Memory,
    Store,
    Redis,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Workload {
    Echo,
    Rows,
    List,
    Resource,
    Page(PanelPage),
    Search {
        has_model: bool,
    },
    /// Calls `echo` with a new idempotency key each time.
    Keyed,
    /// Calls `echo`, cycling through `requested` keys that are randomly distributed among `stored`
    /// receipts.
    Replay {
        stored: u64,
        requested: u64,
    },
}

impl Workload {
    pub(crate) fn is_page(self) -> bool {
        matches!(self, Self::Page(_))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CredentialKind {
    Key,
    /// A key from `mcpizer keys create`.
    ApiKey,
    /// A JWT for each of this many principals.
    Tokens(usize),
    /// A token that the gateway issued, with this many connections in the store.
    Connection {
        stored: usize,
    },
    /// A JWT for each of many users, who have connected personal accounts.
    PersonalAccounts,
    /// A JWT for each of many users, which the gateway exchanges.
    Exchange,
    /// A JWT for each of many users, about whom the gateway signs assertions.
    Assertion,
}

#[derive(Clone, Copy)]
pub(crate) enum ClientTransport {
    Http(Era),
    Stdio,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum UpstreamTransport {
    Json(Era),
    Sse,
    Stdio,
    OpenApi,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Era {
    Legacy,
    Modern,
}

impl Era {
    pub(crate) fn get_version(self) -> &'static str {
        match self {
            Self::Legacy => "2025-11-25",
            Self::Modern => "2026-07-28",
        }
    }
}

impl ClientTransport {
    pub(crate) fn get_era(self) -> Era {
        match self {
            Self::Http(era) => era,
            Self::Stdio => Era::Modern,
        }
    }
}

/// Where the gateway writes its audit records.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recorder {
    Stderr,
    File,
    Store,
}
