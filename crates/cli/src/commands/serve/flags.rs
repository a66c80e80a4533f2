//! The flags of `serve`, and their conversion to a [`ServeConfig`].

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use clap::{ValueEnum, ValueHint};
use http::HeaderName;
use mcpizer_gateway::{DenialVerbosity, ResourceLimits};
use mcpizer_policy::{ByteSize, PolicyDuration};
use mcpizer_runtime::{ListenerConfig, ServeConfig, ToolListMode};
use url::Url;

use super::proxies::ProxyArgs;
use super::rate_limit::RateLimitArgs;
use super::tls::TlsArgs;
use crate::logging::LogArgs;
use crate::storage::StoreArgs;

/// Run the gateway, on stdio or HTTP
#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// The policy: a file, an https:// URL, git+REPOSITORY#REF:PATH or store:
    #[arg(env = "MCPIZER_POLICY", hide_env_values = true, value_hint = ValueHint::FilePath)]
    pub(super) policy: PathBuf,
    /// With `store:`, the policy to publish if the store has none
    #[arg(long, env = "MCPIZER_INITIAL_POLICY", hide_env_values = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub(super) initial_policy: Option<PathBuf>,
    /// Also decide each call under this policy, as a dry run, and audit the differences
    #[arg(long, env = "MCPIZER_SHADOW_POLICY", hide_env_values = true, value_name = "SOURCE", value_hint = ValueHint::FilePath)]
    shadow_policy: Option<PathBuf>,
    /// Pin the catalog: show clients the definitions in this file, even if upstreams change
    #[arg(long, env = "MCPIZER_CATALOG", hide_env_values = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub(super) catalog: Option<PathBuf>,
    /// Discover the upstreams' definitions at startup, and follow their changes
    #[arg(long, env = "MCPIZER_DISCOVER", value_parser = BoolishValueParser::new())]
    pub(super) discover: bool,
    /// Accept only this issuer; repeat for several [default: all that are usable]
    #[arg(long = "issuer", env = "MCPIZER_ISSUER", value_name = "ID", value_delimiter = ',')]
    pub(super) issuers: Vec<String>,
    /// On stdio: the environment variable that holds the caller's key or token
    #[arg(long, env = "MCPIZER_KEY_ENV", value_name = "VAR", default_value = "MCPIZER_API_KEY")]
    pub(super) key_env: String,
    /// The polling interval for a policy or catalog from https or git
    #[arg(long, env = "MCPIZER_RELOAD_EVERY", value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    pub(super) reload_every: Duration,
    /// How much detail a denial gives the caller
    #[arg(long, env = "MCPIZER_DENIALS", value_enum, default_value_t)]
    pub(super) denials: VerbosityArg,
    /// How long a call waits for its approval before it is refused; 0 refuses it at once
    #[arg(long, env = "MCPIZER_APPROVAL_WAIT", value_name = "DURATION", default_value = "0", value_parser = parse_approval_wait)]
    approval_wait: Duration,
    /// What clients list; on HTTP, `?tools=` in a client's URL overrides it
    #[arg(long, env = "MCPIZER_TOOLS", value_enum, default_value_t)]
    tools: ToolListArg,
    /// Also rank a tool search by this static embedding model; a name is downloaded once
    #[arg(long, env = "MCPIZER_SEARCH_MODEL", value_name = "NAME_OR_DIRECTORY", value_hint = ValueHint::DirPath)]
    search_model: Option<PathBuf>,
    /// How long in-flight calls may take to finish during a shutdown
    #[arg(long, env = "MCPIZER_SHUTDOWN_TIMEOUT", value_name = "DURATION", default_value = "20s", value_parser = parse_duration_or_zero)]
    shutdown_timeout: Duration,

    /// Serve Streamable HTTP instead of stdio
    #[arg(long, env = "MCPIZER_HTTP", value_parser = BoolishValueParser::new(), help_heading = "HTTP")]
    pub(super) http: bool,
    /// The address to listen on
    #[arg(long, env = "MCPIZER_HOST", default_value = "127.0.0.1", help_heading = "HTTP")]
    pub(super) host: String,
    /// The port to listen on; 0 selects an ephemeral port
    #[arg(long, env = "MCPIZER_PORT", default_value_t = 8080, help_heading = "HTTP")]
    pub(super) port: u16,
    /// The URL at which clients reach the gateway
    #[arg(long, env = "MCPIZER_PUBLIC_URL", value_name = "URL", value_parser = parse_http_url, help_heading = "HTTP")]
    pub(super) public_url: Option<Url>,
    /// Add this origin to the CORS allowlist; repeat for several
    #[arg(long, env = "MCPIZER_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = parse_origin, help_heading = "HTTP")]
    allow_origin: Vec<Url>,
    /// The header that holds the caller's key or token
    #[arg(
        long,
        env = "MCPIZER_KEY_HEADER",
        value_name = "NAME",
        default_value = "Authorization",
        help_heading = "HTTP"
    )]
    pub(super) key_header: HeaderName,
    /// How long to keep serving after SIGTERM, while /ready fails [default: 5s if /ready has been requested, otherwise 0]
    #[arg(long, env = "MCPIZER_SHUTDOWN_DELAY", value_name = "DURATION", value_parser = parse_duration_or_zero, help_heading = "HTTP")]
    shutdown_delay: Option<Duration>,
    #[command(flatten)]
    tls: TlsArgs,
    #[command(flatten)]
    pub(super) proxies: ProxyArgs,

    #[command(flatten)]
    pub(super) rate_limit: RateLimitArgs,
    #[command(flatten)]
    pub(super) store: StoreArgs,

    /// The size limit of a message from a client
    #[arg(long, env = "MCPIZER_MAX_BODY", value_name = "SIZE", default_value = "4MiB", value_parser = parse_size, help_heading = "Resource limits")]
    pub(super) max_body: usize,
    /// The size limit of a message from an upstream
    #[arg(long, env = "MCPIZER_MAX_RESULT", value_name = "SIZE", default_value = "64MiB", value_parser = parse_size, help_heading = "Resource limits")]
    pub(super) max_result: usize,
    /// The memory limit for large requests and results; requests beyond it are refused, and results wait
    #[arg(long, env = "MCPIZER_MAX_BYTES_IN_FLIGHT", value_name = "SIZE", default_value = "256MiB", value_parser = parse_size, help_heading = "Resource limits")]
    max_bytes_in_flight: usize,
    /// The storage quota of one principal, for receipts, drafts and approvals
    #[arg(long, env = "MCPIZER_MAX_STORED_BYTES", value_name = "SIZE", default_value = "1GiB", value_parser = parse_size, help_heading = "Resource limits")]
    max_stored_bytes: usize,
    /// How long the result of a call with an idempotency key is stored; its receipt stays [default: for ever]
    #[arg(long, env = "MCPIZER_RESULT_RETENTION", value_name = "DURATION", value_parser = parse_duration, help_heading = "Resource limits")]
    result_retention: Option<Duration>,
    /// The concurrency limit for the calls of one principal
    #[arg(long, env = "MCPIZER_MAX_OPEN_CALLS", value_name = "N", default_value_t = 1024, value_parser = build_positive_parser(), help_heading = "Resource limits")]
    max_open_calls: usize,
    /// The limit on notification streams of one principal
    #[arg(long, env = "MCPIZER_MAX_STREAMS", value_name = "N", default_value_t = 64, value_parser = build_positive_parser(), help_heading = "Resource limits")]
    max_streams: usize,
    /// The limit on sessions of one principal
    #[arg(long, env = "MCPIZER_MAX_SESSIONS", value_name = "N", default_value_t = 256, value_parser = build_positive_parser(), help_heading = "Resource limits")]
    max_sessions: usize,
    /// The maximum number of open HTTP connections; further ones are rejected [default: a third of the file descriptor limit, at most 16384]
    #[arg(long, env = "MCPIZER_MAX_CONNECTIONS", value_name = "N", value_parser = build_positive_parser(), help_heading = "Resource limits")]
    max_connections: Option<usize>,
    /// How long an HTTP connection may stay idle between two requests
    #[arg(long, env = "MCPIZER_IDLE_TIMEOUT", value_name = "DURATION", default_value = "620s", value_parser = parse_duration, help_heading = "Resource limits")]
    idle_timeout: Duration,
    /// The timeout for an HTTP client to send a request or read a response
    #[arg(long, env = "MCPIZER_SLOW_PEER_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = parse_duration, help_heading = "Resource limits")]
    slow_peer_timeout: Duration,

    #[command(flatten)]
    pub(super) sign_in: super::sign_in::SignInArgs,
    #[command(flatten)]
    pub(super) audit: super::audit::ObservabilityArgs,
    #[command(flatten)]
    pub(crate) log: LogArgs,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(super) enum VerbosityArg {
    /// The reason code, and the location in the policy
    #[default]
    Explained,
    /// Only the decision's id; a forbidden tool looks like an unknown one
    Brief,
}

impl From<VerbosityArg> for DenialVerbosity {
    fn from(verbosity: VerbosityArg) -> Self {
        match verbosity {
            VerbosityArg::Explained => Self::Explained,
            VerbosityArg::Brief => Self::Brief,
        }
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum ToolListArg {
    /// Every tool that the caller may use
    #[default]
    All,
    /// Three tools that search and call those
    Search,
}

impl From<ToolListArg> for ToolListMode {
    fn from(mode: ToolListArg) -> Self {
        match mode {
            ToolListArg::All => Self::All,
            ToolListArg::Search => Self::Search,
        }
    }
}

impl ServeArgs {
    pub(crate) fn to_config(&self) -> ServeConfig {
        ServeConfig {
            policy: self.policy.clone(),
            initial_policy: self.initial_policy.clone(),
            shadow_policy: self.shadow_policy.clone(),
            catalog: self.catalog.clone(),
            discover: self.discover,
            issuers: self.issuers.clone(),
            key_env: self.key_env.clone(),
            reload_interval: self.reload_every,
            denials: self.denials.into(),
            approval_wait: self.approval_wait,
            tool_list_mode: self.tools.into(),
            search_model: self.search_model.clone(),
            http: self.http,
            public_url: self.public_url.clone(),
            key_header: self.key_header.clone(),
            listener: ListenerConfig {
                host: self.host.clone(),
                port: self.port,
                allowed_origins: self.allow_origin.clone(),
                trusted_proxies: self.proxies.trusted_proxy.clone(),
                client_ip_header: self.proxies.client_ip_header.clone(),
                client_certificate_header: self.proxies.client_cert_header.clone(),
                tls_certificate: self.tls.certificate.clone(),
                tls_private_key: self.tls.private_key.clone(),
                tls_client_ca: self.tls.client_ca.clone(),
                max_connections: self.max_connections,
                max_sessions: self.max_sessions,
                idle_timeout: self.idle_timeout,
                slow_peer_timeout: self.slow_peer_timeout,
            },
            shutdown_delay: self.shutdown_delay,
            shutdown_timeout: self.shutdown_timeout,
            max_body_bytes: self.max_body,
            max_result_bytes: self.max_result,
            limits: ResourceLimits {
                max_open_calls: self.max_open_calls,
                max_streams: self.max_streams,
                max_bytes_in_flight: self.max_bytes_in_flight,
                max_stored_bytes: self.max_stored_bytes as u64,
                result_retention: self.result_retention,
            },
            rate_limit: self.rate_limit.to_config(),
            store: self.store.to_config(),
            sign_in: self.sign_in.to_config(),
            audit: self.audit.to_config(),
            audit_retention: self.audit.audit_retention,
            metrics_address: self.audit.metrics.clone(),
        }
    }
}

fn build_positive_parser() -> RangedU64ValueParser<usize> {
    (1..).into()
}

pub(super) fn parse_size(text: &str) -> Result<usize, &'static str> {
    ByteSize::parse(text)
        .and_then(|size| size.0.try_into().ok())
        .ok_or("expected a positive integer number of bytes, KiB, MiB or GiB, such as `4MiB`")
}

pub(crate) fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    PolicyDuration::parse(text)
        .map(PolicyDuration::to_duration)
        .ok_or("expected an integer followed by `s`, `m`, `h` or `d`, such as `30s`")
}

pub(super) fn parse_duration_or_zero(text: &str) -> Result<Duration, &'static str> {
    if matches!(text, "0" | "0s" | "0m") { Ok(Duration::ZERO) } else { parse_duration(text) }
}

fn parse_approval_wait(text: &str) -> Result<Duration, &'static str> {
    let duration = parse_duration_or_zero(text)?;
    (duration <= Duration::from_hours(24))
        .then_some(duration)
        .ok_or("expected at most `24h`, after which an approval request expires")
}

pub(super) fn parse_http_url(text: &str) -> Result<Url, &'static str> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
    };
    Url::parse(text)
        .ok()
        .filter(is_plain)
        .ok_or("expected an HTTP URL without credentials, such as `https://mcp.example.com`")
}

/// Accepts any scheme, since editors and extensions have their own.
fn parse_origin(text: &str) -> Result<Url, &'static str> {
    let is_origin = |url: &Url| {
        url.host_str().is_some_and(|host| !host.contains('*'))
            && matches!(&url[url::Position::BeforePath..], "" | "/")
    };
    Url::parse(text.trim())
        .ok()
        .filter(is_origin)
        .ok_or("expected an origin with one scheme and host, such as `https://app.example.com`")
}

#[cfg(test)]
mod tests {
    use clap::{Args as _, Command, FromArgMatches as _};

    use super::*;

    #[test]
    fn flag_defaults_equal_the_config_defaults() {
        let command =
            ServeArgs::augment_args(Command::new("serve")).mut_args(|flag| flag.env(None));
        let args =
            ServeArgs::from_arg_matches(&command.get_matches_from(["serve", "p.yaml"])).unwrap();
        let expected = ServeConfig { policy: "p.yaml".into(), ..ServeConfig::default() };
        assert!(args.to_config() == expected);
    }

    #[test]
    fn parse_size_accepts_units_and_rejects_invalid_numbers() {
        for (text, bytes) in [("1024", 1024), ("4MiB", 4 << 20), ("4 mib", 4 << 20), ("2kB", 2000)]
        {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "0", "4M", "1.5MiB", "-1", "99999999999999GiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
