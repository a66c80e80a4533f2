//! An HTTP client with one call open at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Full};
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Method, Request};
use memchr::memmem;

use super::connection::HttpConnection;
use super::schedule::Caller;
use super::script::{INITIALIZE, INITIALIZED, RequestScript, format_excerpt};
use crate::scenario::Era;
use crate::tool_distribution::ToolDistribution;

pub(crate) struct HttpCaller {
    pub(super) connection: HttpConnection,
    headers: HeaderMap,
    /// One `Authorization` value per principal, used round-robin.
    credentials: Arc<[HeaderValue]>,
    script: RequestScript,
    distribution: Option<ToolDistribution>,
    /// The body of the last response.
    body: Vec<u8>,
}

impl HttpCaller {
    pub(super) async fn initialize(
        connection: HttpConnection,
        credentials: &Arc<[HeaderValue]>,
        script: RequestScript,
        distribution: Option<ToolDistribution>,
    ) -> Result<Self> {
        let headers = HeaderMap::from_iter([
            (AUTHORIZATION, credentials.first().context("`credentials` is empty")?.clone()),
            (ACCEPT, "application/json, text/event-stream".parse()?),
            (CONTENT_TYPE, "application/json".parse()?),
        ]);
        let mut caller = Self {
            connection,
            headers,
            credentials: Arc::clone(credentials),
            script,
            distribution,
            body: Vec::new(),
        };
        match caller.script.era {
            Era::Legacy => caller.open_session().await?,
            Era::Modern => caller.set_call_headers()?,
        }
        Ok(caller)
    }

    async fn open_session(&mut self) -> Result<()> {
        let headers = self.send_post(INITIALIZE.to_owned()).await?;
        let session = headers
            .get("mcp-session-id")
            .context("the initialize response has no Mcp-Session-Id header")?;
        self.headers.insert("mcp-session-id", session.clone());
        self.headers.insert("mcp-protocol-version", Era::Legacy.get_version().parse()?);
        self.send_post(INITIALIZED.to_owned()).await.map(drop)
    }

    fn set_call_headers(&mut self) -> Result<()> {
        self.headers.insert("mcp-protocol-version", Era::Modern.get_version().parse()?);
        self.headers.insert("mcp-method", self.script.get_method().parse()?);
        if let Some(tool) = &self.script.tool {
            self.headers.insert("mcp-name", tool.parse()?);
        }
        Ok(())
    }

    /// Returns the response headers, and stores the body in `self.body`.
    async fn send_post(&mut self, json: String) -> Result<HeaderMap> {
        let mut request = Request::new(Full::from(json));
        *request.method_mut() = Method::POST;
        request.headers_mut().clone_from(&self.headers);
        let (head, mut body) = self.connection.send_request(request).await?.into_parts();
        self.body.clear();
        while let Some(frame) = body.frame().await {
            self.body.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
        }
        ensure!(head.status.is_success(), "HTTP {}: {}", head.status, format_excerpt(&self.body));
        Ok(head.headers)
    }
}

impl Caller for HttpCaller {
    async fn send_call(&mut self, scheduled_at: Option<Instant>) -> Result<Duration> {
        if let Some(distribution) = self.distribution {
            self.script.tool = Some(distribution.select_next_tool());
            self.set_call_headers()?;
        }
        let (id, request) = self.script.build_request();
        if let Some(credential) =
            self.credentials.get(usize::try_from(id)? % self.credentials.len())
        {
            self.headers.insert(AUTHORIZATION, credential.clone());
        }
        if let Some(uri) = self.script.format_resource_uri(id) {
            self.headers.insert("mcp-name", uri.parse()?);
        }
        let start = scheduled_at.unwrap_or_else(Instant::now);
        let headers = self.send_post(request).await?;
        let latency = start.elapsed();
        let response_id = self.script.check_response(extract_message(&headers, &self.body)?)?;
        ensure!(response_id == id, "call {id} received the response to call {response_id}");
        Ok(latency)
    }
}

/// Returns the body, or the last event's data for an event stream. A relay may use either form.
fn extract_message<'a>(headers: &HeaderMap, body: &'a [u8]) -> Result<&'a [u8]> {
    let media_type =
        headers.get(CONTENT_TYPE).context("the response has no Content-Type header")?;
    if !media_type.as_bytes().starts_with(b"text/event-stream") {
        return Ok(body);
    }
    let data = memmem::rfind(body, b"data:").and_then(|start| body.get(start + "data:".len()..));
    data.with_context(|| format!("the stream has no event: {}", format_excerpt(body)))
}
