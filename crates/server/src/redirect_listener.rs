//! Receives a browser's OAuth redirect on a loopback port (RFC 8252, section 7.3).

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use http::header::CACHE_CONTROL;
use http::{HeaderValue, StatusCode, Uri};
use mcpizer_credentials::oauth::Form;
use mcpizer_runtime::WorkerPool;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tower_http::set_header::SetResponseHeaderLayer;
use url::Url;

use crate::listener::{ConnectionLimits, HttpListener};

const BROWSER_TIMEOUT: Duration = Duration::from_secs(10);
const LIMITS: ConnectionLimits = ConnectionLimits {
    max_connections: 256,
    idle_timeout: BROWSER_TIMEOUT,
    slow_peer_timeout: BROWSER_TIMEOUT,
};
const SUCCESS: TextResponse = (StatusCode::OK, "Connected. You can close this tab.");
const FAILURE: TextResponse =
    (StatusCode::BAD_REQUEST, "Nothing was connected. The terminal shows the reason.");
const NOT_FOUND: TextResponse =
    (StatusCode::NOT_FOUND, "This is not the authorization response that mcpizer expects.");

type TextResponse = (StatusCode, &'static str);

/// A bound loopback port that waits for one authorization response.
pub(crate) struct RedirectListener {
    socket: TcpListener,
    path: String,
    redirect_uri: String,
}

/// An authorization response whose browser is waiting for a page.
pub(crate) struct PendingRedirect {
    pub(crate) query: Form,
    response_sender: oneshot::Sender<TextResponse>,
    connections: JoinSet<()>,
}

impl RedirectListener {
    /// Binds `port` of 127.0.0.1. `path` must be a literal URL path.
    pub(crate) async fn bind(port: u16, path: String) -> io::Result<Self> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let redirect_uri = format!("http://{}{path}", socket.local_addr()?);
        Ok(Self { socket, path, redirect_uri })
    }

    pub(crate) fn redirect_uri(&self) -> &str {
        &self.redirect_uri
    }

    /// Waits for the redirect that has the `state` of `authorization_url`.
    ///
    /// Every other request gets a 404: browsers request icons, and any page can send one here.
    pub(crate) async fn wait_for_redirect(
        self,
        authorization_url: &Url,
    ) -> Option<PendingRedirect> {
        let parse_query = |query: Option<&str>| Form::parse(query.unwrap_or_default().as_bytes());
        let expected_state = parse_query(authorization_url.query()).get("state")?.to_owned();
        let (redirect_sender, mut redirects) = mpsc::channel(1);
        let handle_redirect = move |uri: Uri| async move {
            let (query, (response_sender, response)) =
                (parse_query(uri.query()), oneshot::channel());
            if query.get("state") == Some(&expected_state) {
                drop(redirect_sender.try_send((query, response_sender)));
                return response.await.unwrap_or(NOT_FOUND);
            }
            NOT_FOUND
        };
        let no_store = HeaderValue::from_static("no-store");
        let router = Router::new()
            .route(&self.path, get(handle_redirect))
            .fallback(NOT_FOUND)
            .layer(SetResponseHeaderLayer::overriding(CACHE_CONTROL, no_store));
        let mut redirect = None;
        let receive_redirect = async { redirect = redirects.recv().await };
        let listener =
            HttpListener::new(LIMITS, None, TaskTracker::new(), WorkerPool::from_current_runtime());
        let connections = listener.accept_until(self.socket, router, receive_redirect).await;
        let (query, response_sender) = redirect?;
        Some(PendingRedirect { query, response_sender, connections })
    }
}

impl PendingRedirect {
    /// Sends the browser a page with the result, and waits until its connection has closed.
    pub(crate) async fn send_result(self, is_connected: bool) {
        _ = self.response_sender.send(if is_connected { SUCCESS } else { FAILURE });
        drop(timeout(BROWSER_TIMEOUT, self.connections.join_all()).await);
    }
}
