//! The calls and the discovery of a REST API.
//!
//! Its sessions hold only a client with an account's secrets. So credentials, redaction and
//! isolation work as for an MCP server.

use std::sync::Arc;

use mcpizer_openapi::{
    HttpOperation, ReservedNames, SpecDiagnostic, build_tool_result, convert_spec,
};
use mcpizer_policy_engine::document::{CatalogDefinition, CatalogSection, Transport};
use mcpizer_protocol::{Object, RpcError};
use serde_json::value::RawValue;
use tokio::task::spawn_blocking;

use crate::call::RoundOutcome;
use crate::deadline::CallDeadline;
use crate::drift_check;
use crate::error::{ConnectError, ResponseError, SharedError, SpecReadError, UpstreamError};
use crate::memory::ResultMemory;
use crate::permit::CallPermit;
use crate::request::CallRequest;
use crate::session::{Lease, UpstreamSession};
use crate::session_provider::SessionProvider;
use crate::transports::{RestClient, RestResponse};

/// The start of the log message for each diagnostic of a spec.
pub const SPEC_DIAGNOSTIC_PREFIX: &str = "the spec of upstream";

/// Sends one call, and returns every response as a result. The only exception is the rejection of
/// a personal or delegated credential, which is replaced once.
pub(crate) async fn call_operation(
    provider: &SessionProvider<'_>,
    permit: &dyn CallPermit,
    request: &CallRequest<'_>,
    operation: &HttpOperation,
) -> Result<RoundOutcome, UpstreamError> {
    if request.is_connecting_account {
        Box::pin(provider.wait_until_connected()).await;
    }
    let upstream = &provider.pool.upstream;
    let deadline = CallDeadline::new(upstream.settings.call_timeout, permit.get_start_time());
    let mut last_session = None;
    let attempts = async {
        let mut may_retry = true;
        loop {
            let session = &*last_session.insert(provider.acquire_lease().await?);
            match send_call(provider, session, permit, request, operation, &deadline).await {
                Err(error)
                    if std::mem::take(&mut may_retry) && !permit.get_sent_flag().was_sent() =>
                {
                    Box::pin(provider.prepare_retry(error, session.get_personal_secrets())).await?;
                }
                result => return result,
            }
        }
    };
    let result = tokio::select! {
        biased;
        result = attempts => result,
        timeout = deadline.wait_until_expired() => Err(UpstreamError::Timeout(timeout)),
    };
    if let Some(session) = &last_session {
        if let Some(pinned) = request.pinned_catalog.filter(|_| result.is_ok()) {
            drift_check::spawn_check_if_due(session, pinned);
        }
        if let Some((credential, secrets)) = session.get_personal_secrets() {
            let (resolver, error) = (provider.personal_resolver, result.as_ref().err());
            Box::pin(resolver.record_outcome(credential, provider.pool, secrets, error)).await;
        }
    }
    // The session is not passed, because it has no state that a failure could outdate.
    result.inspect_err(|error| provider.handle_failure(error, None))
}

async fn send_call(
    provider: &SessionProvider<'_>,
    session: &UpstreamSession,
    permit: &dyn CallPermit,
    request: &CallRequest<'_>,
    operation: &HttpOperation,
    deadline: &CallDeadline,
) -> Result<RoundOutcome, UpstreamError> {
    let (sent_flag, mut reservation) = (permit.get_sent_flag(), permit.reserve_memory());
    let params = (request.build_params)();
    let encoded = match operation.encode_request(params.get("arguments").unwrap_or("{}"), None) {
        Ok(encoded) => encoded,
        // The pipeline has checked the arguments, so only a later stage's change causes this.
        Err(error) => {
            let error = RpcError::new(RpcError::INVALID_PARAMS, &error.to_string());
            return Ok(RoundOutcome::from_outcome(Err(error), reservation));
        }
    };
    drop(params);
    let memory = ResultMemory { reservation: &mut reservation, deadline: Some(deadline) };
    let RestResponse { status, headers, body, credential_rejection } =
        get_client(session)?.send_request(encoded, sent_flag, memory).await?;
    match credential_rejection {
        Some(error)
            if session.personal_credential.is_some()
                || (session.token.is_some() && status == 401) =>
        {
            sent_flag.mark_unsent();
            return Err(error);
        }
        Some(error) => provider.handle_failure(&error, None),
        None if matches!(status, 502..=504) => {
            provider.handle_failure(&UpstreamError::HttpStatus(status), None);
        }
        None => session.upstream.monitor.record_success(),
    }
    let json = build_tool_result(status, &headers, &body);
    drop((headers, body));
    reservation.resize(json.len());
    let result = Object::parse(json)
        .ok_or_else(|| ResponseError::Malformed { reason: "the result is not an object".into() })?;
    Ok(RoundOutcome::from_outcome(Ok(session.redact_object(result)), reservation))
}

fn get_client(session: &UpstreamSession) -> Result<&RestClient, UpstreamError> {
    Ok(session.get_channel()?.as_rest_client().ok_or(ConnectError::UnsupportedByOpenApi)?)
}

/// Returns the tools of the spec, and logs its diagnostics.
pub(crate) async fn discover_tools(
    session: &Lease,
) -> Result<Vec<CatalogDefinition>, UpstreamError> {
    let (definitions, diagnostics) = read_tools(session).await?;
    for diagnostic in diagnostics {
        let message = session.redact_text(&diagnostic.to_string());
        tracing::warn!("{SPEC_DIAGNOSTIC_PREFIX} `{}`: {message}", session.upstream.name);
    }
    Ok(definitions)
}

/// Reads the spec, and returns its redacted tools and its diagnostics.
pub(crate) async fn read_tools(
    session: &Lease,
) -> Result<(Vec<CatalogDefinition>, Vec<SpecDiagnostic>), UpstreamError> {
    let Transport::OpenApi(transport, _) = &session.upstream.settings.transport else {
        return Err(ConnectError::UnsupportedByOpenApi.into());
    };
    let reserved_names = ReservedNames::from_transport(transport);
    let (source, session) = (get_client(session)?.read_spec().await?, session.clone());
    let conversion = spawn_blocking(move || {
        let converted = convert_spec(&source, &reserved_names).map_err(SpecReadError::from)?;
        drop(source);
        let definitions = converted.definitions.into_iter();
        let definitions = definitions.map(|json| parse_definition(&session, json));
        Ok((definitions.collect::<Result<_, _>>()?, converted.diagnostics))
    });
    conversion.await.unwrap_or(Err(SpecReadError::Interrupted.into()))
}

fn parse_definition(
    session: &UpstreamSession,
    json: String,
) -> Result<CatalogDefinition, ResponseError> {
    let wrap_error =
        |source: SharedError| ResponseError::InvalidDefinition { method: "tools/list", source };
    let json = session.redact_object(Object::parse(json).unwrap_or_default()).to_json();
    let json = RawValue::from_string(json).map_err(|error| wrap_error(Arc::new(error)))?;
    CatalogDefinition::new(CatalogSection::Tools, &session.upstream.name, &json)
        .map_err(|error| wrap_error(Arc::new(error)))
}
