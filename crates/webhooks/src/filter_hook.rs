//! Sends content to a filter's hook as a signed request, and parses its verdict.

use std::time::Duration;

use jiff::Timestamp;
use mcpizer_credentials::SecretSource;
use mcpizer_http_client::HttpClient;
use mcpizer_policy_engine::Filter;
use mcpizer_protocol::Object;

use crate::endpoint::{Endpoint, EndpointError};

/// Covers reading the secrets, connecting, and the complete response.
const HOOK_TIMEOUT: Duration = Duration::from_secs(5);
/// A response may have this size, plus twice that of its request.
const BASE_RESPONSE_BYTES: usize = 1 << 20;

pub enum HookVerdict {
    Allow,
    Deny,
    Replace(Object),
}

/// The reason why a hook gave no verdict. No message contains a part of the response.
#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error(transparent)]
    Endpoint(#[from] EndpointError),
    #[error("timed out after {HOOK_TIMEOUT:?} waiting for the hook")]
    Timeout,
    #[error(
        "the hook's response must be a JSON object whose `action` is `allow`, `deny` or `replace`"
    )]
    InvalidAction,
    #[error("the hook's response has the action `replace`, but its `content` is not an object")]
    InvalidContent,
}

/// Checks that the URL and the signing keys of the hook of `filter` are usable. It sends nothing.
pub async fn check_hook(filter: &Filter, secrets: &dyn SecretSource) -> Result<(), EndpointError> {
    resolve_endpoint(filter, secrets).await.map(drop)
}

/// Sends `data` to the hook of `filter`, once.
pub(crate) async fn request_verdict(
    filter: &Filter,
    data: Object,
    secrets: &dyn SecretSource,
    http_client: &HttpClient,
) -> Result<HookVerdict, HookError> {
    let exchange = async {
        let endpoint = resolve_endpoint(filter, secrets).await?;
        let body = Object::default()
            .with_text("type", "filter.check")
            .with_text("timestamp", &format!("{:.3}", Timestamp::now()))
            .to_json_with(&[("data", data.to_json().as_str())]);
        // It may be as large as a result, and `body` is the only copy that has a reservation.
        drop(data);
        let (id, max_bytes) =
            (format!("msg_{:032x}", rand::random::<u128>()), BASE_RESPONSE_BYTES + 2 * body.len());
        let request = endpoint.build_signed_request(&id, body).with_max_bytes(max_bytes);
        endpoint.send_request(http_client, request).await
    };
    let body =
        tokio::time::timeout(HOOK_TIMEOUT, exchange).await.map_err(|_| HookError::Timeout)??;
    let response = String::from_utf8(body).ok().and_then(Object::parse).unwrap_or_default();
    match response.get_string("action").as_deref() {
        Some("allow") => Ok(HookVerdict::Allow),
        Some("deny") => Ok(HookVerdict::Deny),
        Some("replace") => response
            .get_object("content")
            .map(HookVerdict::Replace)
            .ok_or(HookError::InvalidContent),
        _ => Err(HookError::InvalidAction),
    }
}

async fn resolve_endpoint(
    filter: &Filter,
    secrets: &dyn SecretSource,
) -> Result<Endpoint, EndpointError> {
    let url = &filter.hook.as_ref().ok_or(EndpointError::InvalidUrl)?.url;
    let (url_reference, key_reference) =
        (filter.url_reference.as_ref(), filter.key_reference.as_ref());
    Endpoint::resolve_secrets(url, url_reference, key_reference, secrets).await
}
