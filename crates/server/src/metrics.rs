//! The listener that Prometheus scrapes. It has its own port, so that a firewall can restrict it.

use std::future::{pending, ready};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use http::header::{CONNECTION, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use mcpizer_runtime::WorkerPool;
use tokio::net::TcpListener;
use tokio_util::task::TaskTracker;
use tower_http::set_header::SetResponseHeaderLayer;

use crate::listener::{ConnectionLimits, HttpListener};

/// Scrapers do not authenticate, so they must not exhaust the file descriptors that calls need.
const LIMITS: ConnectionLimits = ConnectionLimits {
    max_connections: 64,
    idle_timeout: Duration::from_secs(10),
    slow_peer_timeout: Duration::from_secs(10),
};

/// Responds to `GET /metrics` with the output of `render_metrics`, until the future is dropped.
pub async fn serve_metrics(
    socket: TcpListener,
    media_type: &'static str,
    render_metrics: impl Fn() -> String + Send + Sync + 'static,
) {
    let render_metrics = Arc::new(render_metrics);
    let router = Router::new()
        .route("/metrics", get(move || ready(([(CONTENT_TYPE, media_type)], render_metrics()))))
        .fallback((StatusCode::NOT_FOUND, "the metrics are at /metrics\n"))
        // No scraper holds a connection permit between two requests.
        .layer(SetResponseHeaderLayer::overriding(CONNECTION, HeaderValue::from_static("close")));
    HttpListener::new(LIMITS, None, TaskTracker::new(), WorkerPool::from_current_runtime())
        .accept_until(socket, router, pending())
        .await;
}
