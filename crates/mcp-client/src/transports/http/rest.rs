//! The `openapi` transport: one HTTP request for each call. It follows no redirect, and keeps no
//! cookie.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{ACCEPT, CONTENT_LENGTH};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use mcpizer_credentials::SecretValues;
use mcpizer_http_client::PooledRequest;
use mcpizer_openapi::{EncodedRequest, MAX_SPEC_BYTES, SpecError};
use mcpizer_policy_engine::document::Transport;

use super::body::JsonBodyReader;
use super::client::UpstreamHttpClient;
use super::rejection::convert_auth_error;
use super::response::HttpResponse;
use super::spec_source::SpecSource;
use crate::error::{ConnectError, SpecReadError, UpstreamError};
use crate::memory::ResultMemory;
use crate::redact::Redactor;
use crate::transport::{
    ChannelInbox, OutgoingMessage, SendFuture, SentFlag, UpstreamChannel, UpstreamEndpoint,
};

/// The client of one REST API, with the secrets of one account or personal credential.
#[derive(Clone)]
pub struct RestClient {
    client: Arc<UpstreamHttpClient>,
    spec: SpecSource,
}

pub(crate) struct RestResponse {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
    /// Set if the API rejected the credential itself, and so did not run the request.
    pub(crate) credential_rejection: Option<UpstreamError>,
}

impl RestClient {
    pub(in crate::transports) fn new(client: Arc<UpstreamHttpClient>, spec: SpecSource) -> Self {
        Self { client, spec }
    }

    /// Sends `request` below the upstream's URL, and reads the response whatever its status.
    pub(crate) async fn send_request(
        &self,
        request: EncodedRequest,
        sent_flag: &SentFlag,
        memory: ResultMemory<'_>,
    ) -> Result<RestResponse, UpstreamError> {
        let EncodedRequest { method, path, query, headers, body } = request;
        let base = &self.client.target;
        let mut target = [base.path().trim_end_matches('/'), &path].concat();
        let queries = [base.query().unwrap_or_default(), &query];
        for (query, separator) in queries.iter().filter(|query| !query.is_empty()).zip(["?", "&"]) {
            target.extend([separator, query]);
        }
        let target = PathAndQuery::try_from(target)
            .map_err(|error| ConnectError::InvalidTarget(Arc::new(error)))?;
        let response =
            self.send_once(&method, &target.into(), &headers, &body.into(), sent_flag).await?;
        let credential_rejection = matches!(response.status, 401 | 403)
            .then(|| convert_auth_error(&response, &SentFlag::default()))
            // APIs also respond with 403 to a valid credential that lacks access to one object.
            .filter(|error| !matches!(error, UpstreamError::Unauthorized(403)));
        let HttpResponse { status, headers, body } = response;
        // These responses may declare a `Content-Encoding` for the body that they omit.
        let body = if method == Method::HEAD || matches!(status, 204 | 304) {
            body.drain();
            Vec::new()
        } else {
            JsonBodyReader::new(body, self.client.max_message_bytes).read_to_end(memory).await?
        };
        Ok(RestResponse { status, headers, body, credential_rejection })
    }

    /// Reads the spec. It sends the account's secrets only if the spec is at the API's origin.
    pub(crate) async fn read_spec(&self) -> Result<Vec<u8>, UpstreamError> {
        let url = match &self.spec {
            SpecSource::Url(url) if url.origin() == self.client.url.origin() => url,
            source => return Ok(source.read_bytes().await?),
        };
        let (target, sent_flag) = (self.client.resolve_target(url.as_str())?, SentFlag::default());
        let response =
            self.send_once(&Method::GET, &target, &[], &Bytes::new(), &sent_flag).await?;
        if matches!(response.status, 401 | 403) {
            return Err(convert_auth_error(&response, &sent_flag));
        }
        if !response.is_success() {
            return Err(SpecReadError::HttpStatus(response.status).into());
        }
        let mut reader = JsonBodyReader::new(response.body, MAX_SPEC_BYTES);
        match reader.read_without_budget().await {
            Err(UpstreamError::ResultTooLarge) => {
                Err(SpecReadError::from(SpecError::TooLarge).into())
            }
            result => result,
        }
    }

    async fn send_once(
        &self,
        method: &Method,
        target: &Uri,
        extra_headers: &[(HeaderName, HeaderValue)],
        body: &Bytes,
        sent_flag: &SentFlag,
    ) -> Result<HttpResponse, UpstreamError> {
        let base_headers = self.client.base_headers.load_full();
        let build_request = || {
            let mut headers =
                HeaderMap::with_capacity(base_headers.len() + extra_headers.len() + 2);
            headers
                .insert(ACCEPT, const { HeaderValue::from_static("application/json, */*;q=0.8") });
            // The policy's headers come last, so that they replace any other of the same name.
            for (name, value) in extra_headers.iter().chain(base_headers.iter()) {
                headers.insert(name, value.clone());
            }
            // Some servers respond with 411 without it.
            if body.is_empty() && matches!(*method, Method::POST | Method::PUT | Method::PATCH) {
                headers.insert(CONTENT_LENGTH, const { HeaderValue::from_static("0") });
            }
            let mut request = PooledRequest::new(body.clone().into());
            *request.method_mut() = method.clone();
            *request.uri_mut() = target.clone();
            *request.headers_mut() = headers;
            request
        };
        let set_sent =
            |is_sent| if is_sent { sent_flag.mark_sent() } else { sent_flag.mark_unsent() };
        Ok(self.client.pool.send_request(build_request, set_sent).await?.into())
    }
}

impl UpstreamEndpoint for RestClient {
    fn replace_secrets(
        &self,
        transport: &Transport,
        secrets: &SecretValues,
        redactor: &Redactor,
    ) -> Result<bool, UpstreamError> {
        self.client.replace_secrets(transport, secrets, redactor)
    }

    fn open_channel<'a>(
        &'a self,
        _: Option<&'a str>,
        _: ChannelInbox,
    ) -> BoxFuture<'a, Result<Box<dyn UpstreamChannel>, UpstreamError>> {
        Box::pin(async { Ok(Box::new(self.clone()) as Box<dyn UpstreamChannel>) })
    }
}

impl UpstreamChannel for RestClient {
    fn send(&self, _: OutgoingMessage) -> SendFuture {
        Box::pin(async { Err(ConnectError::UnsupportedByOpenApi.into()) })
    }

    fn as_rest_client(&self) -> Option<&RestClient> {
        Some(self)
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
