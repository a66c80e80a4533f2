//! Routes each request, and serves the health and readiness probes.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Router;
use axum::extract::{self, State};
use axum::middleware::{self, Next};
use axum::response::IntoResponse;
use axum::routing::get;
use http::header::ACCESS_CONTROL_ALLOW_ORIGIN;
use http::{HeaderValue, Method, Request, StatusCode};
use mcpizer_gateway::parse_endpoint_path;
use serde_json::json;
use tower_http::set_header::SetResponseHeaderLayer;

use super::SharedState;
use super::jwks::get_jwks;
use super::origin_guard::add_cors_headers;
use super::response::{self, Response};
use crate::listener::{RequestBody, RequestContext, RequestHandler};
use crate::{oauth, panel};

const MCP_METHODS: &str = "GET, POST, DELETE";

/// Serves the MCP endpoints directly, and every other path with the axum router.
///
/// The router clones and boxes a service, a future and both bodies for each request, which the
/// path of a call avoids.
pub(super) struct RootHandler {
    state: SharedState,
    router: Router,
}

impl RootHandler {
    pub(super) fn new(state: &SharedState) -> Self {
        Self { state: Arc::clone(state), router: build_router(state) }
    }
}

impl RequestHandler for RootHandler {
    async fn handle_request(
        &self,
        request: Request<RequestBody>,
        context: RequestContext,
    ) -> Response {
        if parse_endpoint_path(request.uri().path()).is_none() {
            return Box::pin(self.router.handle_request(request, context)).await;
        }
        let origin = match self.state.origin_guard.check_request(&request) {
            Ok(origin) => origin,
            Err(error) => return error.to_response(),
        };
        let mut response = match *request.method() {
            Method::POST | Method::GET | Method::DELETE => {
                self.state.handle_mcp_request(request, &context.peer).await
            }
            Method::OPTIONS => response::build_preflight(request.headers(), MCP_METHODS),
            _ => response::build_method_not_allowed(MCP_METHODS),
        };
        add_cors_headers(response.headers_mut(), origin);
        response
    }
}

fn build_router(state: &SharedState) -> Router {
    let get_only = async || response::build_method_not_allowed("GET, HEAD");
    let not_found = async || {
        response::build_error(StatusCode::NOT_FOUND, "not_found", "the MCP endpoint is /mcp")
    };
    let any_origin = HeaderValue::from_static("*");

    // These take no cookie, so a page of any origin may call them.
    let public_routes = oauth::build_public_router()
        .route("/.well-known/jwks.json", get(get_jwks).fallback(get_only))
        .route_layer(SetResponseHeaderLayer::overriding(ACCESS_CONTROL_ALLOW_ORIGIN, any_origin));
    // The origins of `--allow-origin` may read these.
    let cors_routes = Router::new()
        .route("/health", get(get_health).fallback(get_only))
        .route("/ready", get(get_readiness).fallback(get_only))
        .merge(oauth::build_api_router())
        .route_layer(middleware::from_fn_with_state((Arc::clone(state), true), check_origin));
    let console_routers = Arc::new(panel::ConsoleRouters::new(state));
    // No other origin may read these, whatever `--allow-origin` says.
    let browser_routes = oauth::build_authorization_router()
        .merge(panel::build_router(state))
        .fallback(not_found)
        .layer(middleware::from_fn_with_state(console_routers, panel::route_administrators))
        .layer(middleware::from_fn_with_state((Arc::clone(state), false), check_origin))
        .layer(middleware::from_fn_with_state(Arc::clone(state), panel::render_errors_for_browser));
    browser_routes.merge(cors_routes).merge(public_routes).with_state(Arc::clone(state))
}

/// Rejects a request with a foreign `Origin` or `Host`, and adds CORS headers if `allows_cors`.
async fn check_origin(
    State((state, allows_cors)): State<(SharedState, bool)>,
    request: extract::Request,
    next: Next,
) -> axum::response::Response {
    match state.origin_guard.check_request(&request) {
        Ok(origin) => {
            let mut response = next.run(request).await;
            add_cors_headers(response.headers_mut(), origin.filter(|_| allows_cors));
            response
        }
        Err(error) => error.to_response().into_response(),
    }
}

async fn get_health(State(state): State<SharedState>) -> Response {
    let policy = json!({ "version": state.server.gateway.get_compiled_policy().version() });
    let health = json!({ "status": "ok", "version": env!("CARGO_PKG_VERSION"), "policy": policy });
    response::build_json(StatusCode::OK, health.to_string().into())
}

/// Returns only a status, since the probe is unauthenticated. The cause of a 503 is on stderr.
async fn get_readiness(State(state): State<SharedState>) -> StatusCode {
    let server = &state.server;
    server.is_probed.store(true, Ordering::Relaxed);
    match server.readiness_token.run_until_cancelled(server.gateway.is_ready()).await {
        Some(true) => StatusCode::OK,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}
