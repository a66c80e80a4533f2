//! Detects an upstream's revision, performs that revision's handshake, and checks its health.

use std::time::Duration;

use mcpizer_audit::logging::{get_decision_id, with_decision_id};
use mcpizer_protocol::json::parse_value;
use mcpizer_protocol::{LogLevel, Method, Object, Revision, meta};
use tokio::time::timeout;

use crate::error::{ResponseError, UpstreamError};
use crate::exchange::UpstreamExchange;
use crate::session::{Lease, OneWayMessage, ServerInfo, build_headers};

/// Some legacy servers ignore a request that precedes `initialize`. A modern server that is only
/// slow to start rejects the `initialize` that follows, and is then probed again.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) async fn perform_handshake(session: &Lease) -> Result<ServerInfo, UpstreamError> {
    let upstream = &session.upstream;
    if upstream.settings.is_openapi() {
        let capabilities = Object::default();
        return Ok(ServerInfo { revision: Revision::MODERN, capabilities, instructions: None });
    }
    let known_revision = upstream.settings.pinned_revision.or(*upstream.detected_revision.lock());
    let server = match known_revision {
        Some(revision) if revision.is_modern() => perform_modern_handshake(session).await,
        Some(_) => perform_legacy_handshake(session).await,
        None => detect_revision(session).await,
    };
    // After any other error, the server may have been replaced by one with another revision.
    let is_revision_unaffected = server.as_ref().is_err_and(|error| {
        matches!(error, UpstreamError::SessionLost | UpstreamError::RateLimited(_))
            || error.is_credential_rejection()
    });
    if !is_revision_unaffected {
        *upstream.detected_revision.lock() = server.as_ref().ok().map(|server| server.revision);
    }
    server
}

async fn detect_revision(session: &Lease) -> Result<ServerInfo, UpstreamError> {
    match timeout(PROBE_TIMEOUT, perform_modern_handshake(session)).await {
        Ok(Ok(server)) => return Ok(server),
        Ok(Err(error @ (UpstreamError::Unreachable(_) | UpstreamError::RateLimited(_)))) => {
            return Err(error);
        }
        // A filter in front of a legacy server may reject the unknown method with 401 or 403.
        Ok(Err(rejection)) if rejection.is_credential_rejection() => {
            let server = perform_legacy_handshake(session).await;
            return server
                .map_err(|error| if error.is_credential_rejection() { error } else { rejection });
        }
        Ok(Err(_)) if session.retired.is_cancelled() => {
            // Some legacy servers exit when they receive the probe.
            *session.upstream.detected_revision.lock() = Some(Revision::NEWEST_LEGACY);
            return Err(UpstreamError::SessionLost);
        }
        Ok(Err(_)) | Err(_) => {}
    }
    match perform_legacy_handshake(session).await {
        Err(error @ (UpstreamError::InvalidResponse(_) | UpstreamError::HttpStatus(_))) => {
            perform_modern_handshake(session).await.or(Err(error))
        }
        server => server,
    }
}

async fn perform_modern_handshake(session: &Lease) -> Result<ServerInfo, UpstreamError> {
    let mut exchange =
        UpstreamExchange::new_internal(session.clone()).with_revision(Revision::MODERN);
    let result = exchange.fetch_result(Method::Discover, Object::default()).await?;
    let supported: Vec<String> =
        result.get("supportedVersions").and_then(parse_value).unwrap_or_default();
    if !supported.iter().any(|name| name == Revision::MODERN.as_str()) {
        return Err(ResponseError::ModernRevisionUnsupported.into());
    }
    Ok(ServerInfo {
        revision: Revision::MODERN,
        capabilities: result.get_object("capabilities").unwrap_or_default(),
        instructions: result.get_string("instructions").map(String::from),
    })
}

async fn perform_legacy_handshake(session: &Lease) -> Result<ServerInfo, UpstreamError> {
    let settings = &session.upstream.settings;
    let mut capabilities = settings.client_capabilities.to_object();
    if capabilities.get("roots").is_some() {
        capabilities.set("roots", r#"{"listChanged":true}"#);
    }
    let requested_revision = settings.pinned_revision.unwrap_or(Revision::NEWEST_LEGACY);
    let params = Object::default()
        .with_text("protocolVersion", requested_revision.as_str())
        .with("capabilities", capabilities.to_json())
        .with("clientInfo", meta::IMPLEMENTATION);
    let result = UpstreamExchange::new_internal(session.clone())
        .fetch_result(Method::Initialize, params)
        .await?;
    let version = result.get_string("protocolVersion").unwrap_or_default();
    let revision = match &*version {
        // A draft of the first revision, which the TypeScript client still accepts.
        "2024-10-07" => Some(Revision::V2024_11_05),
        version => Revision::parse(version).filter(|revision| !revision.is_modern()),
    };

    let revision = revision.ok_or_else(|| ResponseError::UnknownRevision {
        revision: session.redact_and_truncate(&version),
    })?;
    let capabilities = result.get_object("capabilities").unwrap_or_default();

    let initialized =
        OneWayMessage::new_notification("notifications/initialized", Object::default());
    session.send_message(initialized, Some(revision)).await?;
    let headers = build_headers(Some(revision), None, &Object::default());
    session.get_channel()?.start_listening(headers).await;
    if capabilities.get("logging").is_some() {
        // The session serves clients with different levels, so the gateway filters for each.
        let params = Object::default().with("level", LogLevel::Debug.to_json());
        let mut exchange = UpstreamExchange::new_internal(session.clone()).with_revision(revision);
        drop(timeout(PROBE_TIMEOUT, exchange.send_request(Method::SetLevel, params)).await);
    }
    let instructions = result.get_string("instructions").map(String::from);
    Ok(ServerInfo { revision, capabilities, instructions })
}

/// Retires `session` in the background unless it responds to a ping. Its open calls continue.
pub(crate) fn spawn_health_check(session: Lease) {
    let supervisor = session.upstream.supervisor.clone();
    let check = async move {
        let method = if session.is_modern() { Method::Discover } else { Method::Ping };
        let mut exchange = UpstreamExchange::new_internal(session);
        let response = exchange.send_request(method, Object::default());
        let is_healthy = matches!(timeout(HEALTH_CHECK_TIMEOUT, response).await, Ok(Ok(_)));
        // A session that the gateway does not read cannot respond.
        if !is_healthy && !exchange.was_stream_paused {
            let upstream = &exchange.session.upstream.name;
            tracing::warn!(
                "evicting a session of upstream `{upstream}`: no response to `{}` within {HEALTH_CHECK_TIMEOUT:?}",
                method.as_str()
            );
            exchange.session.mark_failed();
        }
    };
    supervisor.spawn_cancellable(with_decision_id(get_decision_id(), check));
}
