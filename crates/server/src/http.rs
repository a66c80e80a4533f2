//! The HTTP front end: MCP's Streamable HTTP transport, the probes, the OAuth routes and the panel.

mod buffered_request;
pub(crate) mod credential;
mod in_flight;
mod jwks;
mod mcp;
mod origin_guard;
mod proxies;
mod request_body;
pub(crate) mod response;
mod routes;
mod sessions;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use http::HeaderName;
use http::header::AUTHORIZATION;
use mcpizer_audit::MetricsSink;
use mcpizer_credentials::delegation::SigningKeys;
use mcpizer_gateway::PublicUrl;
use mcpizer_runtime::WorkerPool;
use mcpizer_runtime::audit_reader::AuditReader;
use tokio::net::TcpListener;
use url::Url;

use crate::McpServer;
use crate::listener::{ConnectionLimits, HttpListener, TlsConfig};
use crate::oauth::{OAuthState, SignIn};
pub(crate) use buffered_request::BufferedRequest;
use origin_guard::OriginGuard;
pub use proxies::ProxyConfig;
use routes::RootHandler;
use sessions::SessionRegistry;

/// The configuration of the HTTP front end.
pub struct HttpOptions {
    pub public_url: Option<Url>,
    pub sign_in: SignIn,
    /// `None` if the audit store is off.
    pub audit_reader: Option<AuditReader>,
    pub allowed_origins: Vec<Url>,
    /// The header that carries the caller's credential.
    pub key_header: HeaderName,
    pub proxies: ProxyConfig,
    /// The maximum number of legacy sessions of one principal.
    pub max_sessions: usize,
    pub connection_limits: ConnectionLimits,
    pub workers: WorkerPool,
    /// `None` serves plain HTTP.
    pub tls: Option<Arc<TlsConfig>>,
    /// Receives the gauges of connections and sessions.
    pub metrics: Option<Arc<MetricsSink>>,
}

/// The state that all HTTP handlers share.
pub(crate) struct HttpServerState {
    pub(crate) server: Arc<McpServer>,
    pub(crate) oauth: OAuthState,
    pub(crate) audit_reader: Option<AuditReader>,
    signing_keys: SigningKeys,
    origin_guard: OriginGuard,
    sessions: SessionRegistry,
    key_header: HeaderName,
    pub(crate) proxies: ProxyConfig,
    /// How long a client may take to send a request body.
    body_timeout: Duration,
}

/// The state of the axum router.
pub(crate) type SharedState = Arc<HttpServerState>;

impl McpServer {
    /// Serves HTTP until a shutdown has started and the in-flight calls have finished.
    pub async fn serve_http(self: Arc<Self>, socket: TcpListener, options: HttpOptions) {
        // An unknown address gets the stricter checks of a loopback listener.
        let address = socket.local_addr().map_or(Ipv4Addr::LOCALHOST.into(), |local| local.ip());
        let HttpOptions { public_url, allowed_origins, key_header, tls, .. } = options;
        let public_url = public_url.as_ref();
        let state = Arc::new(HttpServerState {
            server: Arc::clone(&self),
            oauth: OAuthState {
                gateway: Arc::clone(&self.gateway),
                public_url: public_url.filter(|_| key_header == AUTHORIZATION).map(PublicUrl::new),
                sign_in: options.sign_in,
            },
            audit_reader: options.audit_reader,
            signing_keys: SigningKeys::new(self.gateway.get_storage().clone()),
            origin_guard: OriginGuard::new(address, tls.is_some(), public_url, &allowed_origins),
            sessions: SessionRegistry::new(options.max_sessions),
            key_header,
            proxies: options.proxies,
            body_timeout: options.connection_limits.slow_peer_timeout,
        });
        let listener = HttpListener::new(
            options.connection_limits,
            tls.clone(),
            self.tasks.clone(),
            options.workers,
        );
        if let Some(metrics) = options.metrics {
            // The references are weak, because the gateway owns `metrics`.
            let (listener, state) = (Arc::downgrade(&listener), Arc::downgrade(&state));
            metrics.add_gauge("client_connections", "Open connections from clients", move || {
                listener.upgrade().map_or(0, |listener| listener.count_connections())
            });
            metrics.add_gauge(
                "client_sessions",
                "Sessions of clients before 2026-07-28",
                move || state.upgrade().map_or(0, |state| state.sessions.count_sessions()),
            );
        }
        let handler = RootHandler::new(&state);
        let shutdown = async {
            self.readiness_token.cancelled().await;
            listener.disable_keep_alive();
            self.shutdown_token.cancelled().await;
        };
        let tls_reloads = OptionFuture::from(tls.as_deref().map(TlsConfig::watch_files));
        let mut connections = tokio::select! {
            connections = Arc::clone(&listener).accept_until(socket, handler, shutdown) => connections,
            never = state.sessions.run_idle_eviction() => match never {},
            Some(never) = tls_reloads => match never {},
        };
        // Connections are aborted from outside, since polling the token would cost each call locks.
        let abort_connections = async {
            self.abort_token.cancelled().await;
            connections.shutdown().await;
        };
        tokio::join!(self.drain_tasks(), abort_connections);
    }
}
