//! Serves a [`Deployment`] on stdio or HTTP until a shutdown signal arrives.

use std::env;
use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;

use mcpizer_audit::MetricsSink;
use mcpizer_identity::Credential;
use mcpizer_policy_engine::Catalog;
use mcpizer_runtime::services::build_start_error;
use mcpizer_runtime::{
    Deployment, ErrorCode, ListenerConfig, Reloader, RuntimeError, ServeConfig, WorkerPool,
    authenticate_stdio_caller,
};
use mcpizer_tool_search::EmbeddingModel;
use tokio::net::TcpListener;

use crate::{ConnectionLimits, HttpOptions, McpServer, ProxyConfig, TlsConfig, TlsFiles};

/// The inputs of [`serve_deployment`] that are not part of a [`ServeConfig`].
pub struct ServeOptions {
    /// The pinned catalog. `None` discovers it from the upstreams.
    pub catalog: Option<Catalog>,
    /// `None` never reloads the policy.
    pub reloader: Option<Reloader>,
    /// A bound socket to use instead of the configured host and port.
    pub listener: Option<TcpListener>,
    /// The result of [`detach_stdin`](crate::detach_stdin), to serve stdio. `None` serves HTTP.
    pub stdin: Option<File>,
    /// The runtimes that serve HTTP connections.
    pub workers: WorkerPool,
}

/// Serves `deployment` until a shutdown signal arrives or stdin closes, and then closes it.
///
/// Calls `on_ready` before the first request, with the listener's address if there is one.
pub async fn serve_deployment<E: From<RuntimeError>>(
    deployment: Deployment<'_>,
    ServeOptions { catalog, reloader, listener, stdin, workers }: ServeOptions,
    on_ready: impl FnOnce(&Deployment<'_>, Option<SocketAddr>) -> Result<(), E>,
) -> Result<(), E> {
    let preparing = async {
        let config = deployment.config();
        let search_model = Box::pin(config.load_search_model(deployment.services())).await?;
        let transport = prepare_transport(config, &deployment, catalog, listener, stdin).await?;
        Ok::<_, RuntimeError>((transport, search_model))
    };
    let result = match deployment.services().signals.run_until_signal(preparing).await {
        Some(Ok((transport, search_model))) => tokio::select! {
            result = serve_until_stopped(&deployment, transport, workers, search_model, on_ready) => result,
            never = deployment.run_background_tasks(reloader) => match never {},
        },
        Some(Err(error)) => Err(error.into()),
        None => Ok(()),
    };
    deployment.close().await;
    result
}

/// The transport on which clients reach the gateway.
enum ClientTransport {
    Http(TcpListener, Option<Arc<TlsConfig>>),
    Stdio { credential: Credential, stdin: File },
}

/// Runs the remaining fallible steps of startup, the cheapest first.
async fn prepare_transport(
    config: &ServeConfig,
    deployment: &Deployment<'_>,
    catalog: Option<Catalog>,
    listener: Option<TcpListener>,
    stdin: Option<File>,
) -> Result<ClientTransport, RuntimeError> {
    if let Some(((host, port), metrics)) = config.metrics_address.as_ref().zip(deployment.metrics())
    {
        serve_metrics(host, *port, Arc::clone(metrics)).await?;
    }
    let transport = if let Some(listener) = listener {
        ClientTransport::Http(listener, None)
    } else if let Some(stdin) = stdin {
        let credential = authenticate_stdio_caller(&config.key_env, deployment.gateway()).await?;
        ClientTransport::Stdio { credential, stdin }
    } else {
        let tls = load_tls_config(&config.listener).await?;
        ClientTransport::Http(
            bind_address(&config.listener.host, config.listener.port, "--port").await?,
            tls,
        )
    };
    deployment.load_catalog(catalog).await?;
    Ok(transport)
}

async fn serve_metrics(
    host: &str,
    port: u16,
    metrics: Arc<MetricsSink>,
) -> Result<(), RuntimeError> {
    let listener = bind_address(host, port, "--metrics").await?;
    let address = listener.local_addr().map_err(build_start_error)?;
    tracing::info!("metrics on http://{address}/metrics");
    tokio::spawn(crate::serve_metrics(listener, MetricsSink::MEDIA_TYPE, move || {
        metrics.encode_text()
    }));
    Ok(())
}

/// Loads the TLS files. Returns `None` without `--tls-cert`.
async fn load_tls_config(
    listener: &ListenerConfig,
) -> Result<Option<Arc<TlsConfig>>, RuntimeError> {
    let Some(certificate) = listener.tls_certificate.clone() else { return Ok(None) };
    let private_key = listener
        .tls_private_key
        .clone()
        .ok_or_else(|| RuntimeError::new_usage_error("--tls-cert needs --tls-key"))?;
    let files = TlsFiles { certificate, private_key, client_ca: listener.tls_client_ca.clone() };
    TlsConfig::load(files)
        .await
        .map(Some)
        .map_err(|error| RuntimeError::new(ErrorCode::CannotListen, error))
}

fn build_http_options(
    deployment: &Deployment<'_>,
    tls: Option<Arc<TlsConfig>>,
    workers: WorkerPool,
) -> HttpOptions {
    let config = deployment.config();
    let listener = &config.listener;
    HttpOptions {
        public_url: config.public_url.clone(),
        sign_in: deployment.sign_in().clone(),
        metrics: deployment.metrics().cloned(),
        audit_reader: deployment.audit_reader().cloned(),
        allowed_origins: listener.allowed_origins.clone(),
        key_header: config.key_header.clone(),
        proxies: ProxyConfig {
            trusted_networks: listener.trusted_proxies.clone(),
            address_header: listener.client_ip_header.clone(),
            certificate_header: listener.client_certificate_header.clone(),
            is_vercel: env::var_os("VERCEL").is_some_and(|value| value == "1"),
        },
        max_sessions: listener.max_sessions,
        connection_limits: ConnectionLimits {
            max_connections: listener.resolve_max_connections(),
            idle_timeout: listener.idle_timeout,
            slow_peer_timeout: listener.slow_peer_timeout,
        },
        workers,
        tls,
    }
}

/// Binds a TCP listener. The error's hint names `flags`.
pub async fn bind_address(host: &str, port: u16, flags: &str) -> Result<TcpListener, RuntimeError> {
    crate::bind_listener(host, port).await.map_err(|error| {
        RuntimeError::new(
            ErrorCode::CannotListen,
            format!("cannot listen on {host}:{port}: {error}"),
        )
        .with_hint(format!("choose another address with {flags}"))
    })
}

async fn serve_until_stopped<E: From<RuntimeError>>(
    deployment: &Deployment<'_>,
    transport: ClientTransport,
    workers: WorkerPool,
    search_model: Option<Arc<EmbeddingModel>>,
    on_ready: impl FnOnce(&Deployment<'_>, Option<SocketAddr>) -> Result<(), E>,
) -> Result<(), E> {
    let (config, services) = (deployment.config(), deployment.services());
    let server = McpServer::new(
        Arc::clone(deployment.gateway()),
        Arc::clone(&services.drafts),
        deployment.create_administrator(),
        config,
        search_model,
    );
    let is_http = matches!(transport, ClientTransport::Http(..));
    let serving = match transport {
        ClientTransport::Http(listener, tls) => {
            on_ready(deployment, Some(listener.local_addr().map_err(build_start_error)?))?;
            let options = build_http_options(deployment, tls, workers);
            tokio::spawn(Arc::clone(&server).serve_http(listener, options))
        }
        ClientTransport::Stdio { credential, stdin } => {
            on_ready(deployment, None)?;
            tokio::spawn(Arc::clone(&server).serve_stdio(credential, stdin))
        }
    };
    tokio::select! {
        _ = serving => Ok(()),
        never = server.handle_signals(&services.signals, is_http) => match never {},
    }
}

/// Checks the listener's TLS files, for `doctor`. Returns `None` if TLS is not configured.
pub async fn check_tls_files(config: &ListenerConfig) -> Option<Result<String, RuntimeError>> {
    let result = load_tls_config(config).await.transpose()?;
    Some(result.map(|_| "the TLS files are usable".to_owned()))
}
