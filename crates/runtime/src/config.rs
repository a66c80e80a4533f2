//! The deployment settings that are not part of the policy, as plain data.

use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use http::header::AUTHORIZATION;
use ipnet::IpNet;
use mcpizer_gateway::{DenialVerbosity, PublicUrl, ResourceLimits};
use mcpizer_sandbox::{PathProtection, Sandbox};
use rustix::process::{Resource, getrlimit};
use url::Url;

use crate::{AuditConfig, RateLimitConfig, SignInConfig, StoreConfig};

/// The default size limit of one message from an upstream.
pub(crate) const DEFAULT_MAX_RESULT_BYTES: usize = 64 << 20;

/// The default of `--max-connections`, if the limit on file descriptors allows it.
const DEFAULT_MAX_CONNECTIONS: usize = 16_384;
/// A connection with a call holds two sockets. The third descriptor is for child processes, files and
/// rejected connections.
const DESCRIPTORS_PER_CONNECTION: u64 = 3;

/// The configuration of a gateway. It has no `Debug`, since its URLs may contain passwords.
#[derive(Clone, PartialEq)]
pub struct ServeConfig {
    /// A path, an `https://` URL, `git+…` or `store:`.
    pub policy: PathBuf,
    /// With `store:`, the policy to publish if the store has none.
    pub initial_policy: Option<PathBuf>,
    /// The location of a second policy, which is decided and not enforced.
    pub shadow_policy: Option<PathBuf>,
    /// The location of the pinned catalog.
    pub catalog: Option<PathBuf>,
    /// Whether the catalog comes from the upstreams.
    pub discover: bool,
    /// The ids of the accepted issuers. If it is empty, all usable issuers are accepted.
    pub issuers: Vec<String>,
    /// The environment variable that holds the credential of the caller on stdio.
    pub key_env: String,
    /// How often a remote policy or catalog is polled.
    pub reload_interval: Duration,
    pub denials: DenialVerbosity,
    /// How long a call waits for the decision on its approval request.
    pub approval_wait: Duration,
    /// What `tools/list` returns, unless the endpoint's URL selects the other mode.
    pub tool_list_mode: ToolListMode,
    /// The directory of tool search's embedding model, or its name on the model hub.
    pub search_model: Option<PathBuf>,
    /// Whether to serve Streamable HTTP instead of stdio.
    pub http: bool,
    /// The URL at which clients reach the gateway.
    pub public_url: Option<Url>,
    /// The header that carries the caller's credential.
    pub key_header: HeaderName,
    pub listener: ListenerConfig,
    /// How long HTTP is served after SIGTERM. With `None`, it depends on whether `/ready` is probed.
    pub shutdown_delay: Option<Duration>,
    /// How long in-flight calls may take to finish during a shutdown.
    pub shutdown_timeout: Duration,
    /// The size limit of one message from a client.
    pub max_body_bytes: usize,
    /// The size limit of one message from an upstream.
    pub max_result_bytes: usize,
    pub limits: ResourceLimits,
    pub rate_limit: RateLimitConfig,
    pub store: StoreConfig,
    pub sign_in: SignInConfig,
    pub audit: AuditConfig,
    /// How long the audit store keeps a record.
    pub audit_retention: Duration,
    /// The host and port of the Prometheus endpoint.
    pub metrics_address: Option<(String, u16)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolListMode {
    /// Every tool that the caller may use.
    All,
    /// The three tools that search and call those.
    Search,
}

/// The settings of the HTTP listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerConfig {
    pub host: String,
    /// 0 selects a free port.
    pub port: u16,
    /// The origins whose pages may call the gateway.
    pub allowed_origins: Vec<Url>,
    /// The networks from which the two forwarding headers are trusted.
    pub trusted_proxies: Vec<IpNet>,
    pub client_ip_header: Option<HeaderName>,
    pub client_certificate_header: Option<HeaderName>,
    /// The PEM certificate chain. With it, the listener serves HTTPS.
    pub tls_certificate: Option<PathBuf>,
    pub tls_private_key: Option<PathBuf>,
    /// The PEM certificates of the CAs that client certificates are verified against.
    pub tls_client_ca: Option<PathBuf>,
    /// `None` derives the limit from the limit on file descriptors.
    pub max_connections: Option<usize>,
    /// The maximum number of sessions of one principal.
    pub max_sessions: usize,
    /// How long a connection may stay open between two requests.
    pub idle_timeout: Duration,
    /// How long a client may take to send a request or to read a response.
    pub slow_peer_timeout: Duration,
}

impl Default for ServeConfig {
    fn default() -> Self {
        Self {
            policy: PathBuf::new(),
            initial_policy: None,
            shadow_policy: None,
            catalog: None,
            discover: false,
            issuers: Vec::new(),
            key_env: "MCPIZER_API_KEY".to_owned(),
            reload_interval: Duration::from_secs(30),
            denials: DenialVerbosity::Explained,
            approval_wait: Duration::ZERO,
            tool_list_mode: ToolListMode::All,
            search_model: None,
            http: false,
            public_url: None,
            key_header: AUTHORIZATION,
            listener: ListenerConfig::default(),
            shutdown_delay: None,
            shutdown_timeout: Duration::from_secs(20),
            max_body_bytes: 4 << 20,
            max_result_bytes: DEFAULT_MAX_RESULT_BYTES,
            limits: ResourceLimits {
                max_open_calls: 1024,
                max_streams: 64,
                max_bytes_in_flight: 256 << 20,
                max_stored_bytes: 1 << 30,
                result_retention: None,
            },
            rate_limit: RateLimitConfig::default(),
            store: StoreConfig::default(),
            sign_in: SignInConfig::default(),
            audit: AuditConfig::default(),
            audit_retention: Duration::from_hours(90 * 24),
            metrics_address: None,
        }
    }
}

impl Default for ListenerConfig {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".to_owned(),
            port: 8080,
            allowed_origins: Vec::new(),
            trusted_proxies: Vec::new(),
            client_ip_header: None,
            client_certificate_header: None,
            tls_certificate: None,
            tls_private_key: None,
            tls_client_ca: None,
            max_connections: None,
            max_sessions: 256,
            idle_timeout: Duration::from_secs(620),
            slow_peer_timeout: Duration::from_secs(30),
        }
    }
}

impl ServeConfig {
    pub(crate) fn get_public_url(&self) -> Option<PublicUrl> {
        self.public_url.as_ref().map(PublicUrl::new)
    }
}

impl ListenerConfig {
    /// Returns `max_connections`, or its default under the current limit on file descriptors.
    pub fn resolve_max_connections(&self) -> usize {
        self.max_connections.unwrap_or_else(|| {
            let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let capacity = usize::try_from(descriptor_limit / DESCRIPTORS_PER_CONNECTION);
            capacity.unwrap_or(usize::MAX).min(DEFAULT_MAX_CONNECTIONS)
        })
    }

    /// Returns whether requests can carry a verified client certificate.
    pub(crate) fn accepts_client_certificates(&self) -> bool {
        self.tls_client_ca.is_some() || self.client_certificate_header.is_some()
    }

    /// Hides the TLS private key from stdio servers, and makes the certificates read-only for them.
    pub(crate) fn protect_files(&self, sandbox: &Sandbox) {
        sandbox.protect(&self.tls_private_key, PathProtection::Secret);
        sandbox.protect(
            self.tls_certificate.iter().chain(&self.tls_client_ca),
            PathProtection::ReadOnly,
        );
    }
}
