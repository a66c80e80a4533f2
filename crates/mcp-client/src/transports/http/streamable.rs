//! Streamable HTTP: each message is a POST. A legacy server adds a session and a standalone GET
//! stream.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{HeaderValue, Method};
use mcpizer_credentials::SecretValues;
use mcpizer_http_client::Backoff;
use mcpizer_policy_engine::document::Transport;
use mcpizer_protocol::framing::MessageFrame;
use mcpizer_protocol::headers::{self, RequestHeaders};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::body::{EventReader, JsonBodyReader, is_event_stream};
use super::client::{RequestParts, UpstreamHttpClient};
use super::cookies::CookieJar;
use super::decoding::DecodedBody;
use super::rejection::{RejectionKind, convert_auth_error, convert_rate_limit_error};
use super::response::HttpResponse;
use crate::error::UpstreamError;
use crate::memory::ResultMemory;
use crate::redact::Redactor;
use crate::transport::{
    ChannelInbox, OutgoingMessage, ResponseStream, SendFuture, SentFlag, UpstreamChannel,
    UpstreamEndpoint,
};

const MAX_ERROR_BODY_BYTES: usize = 64 * 1024;
/// How long a handshake waits for the GET stream. Some servers delay its headers until the first
/// event.
const STREAM_OPEN_TIMEOUT: Duration = Duration::from_millis(500);
const RECONNECT_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
const DELETE_TIMEOUT: Duration = Duration::from_secs(2);

pub(in crate::transports) struct StreamableEndpoint(
    pub(in crate::transports) Arc<UpstreamHttpClient>,
);

impl UpstreamEndpoint for StreamableEndpoint {
    fn replace_secrets(
        &self,
        transport: &Transport,
        secrets: &SecretValues,
        redactor: &Redactor,
    ) -> Result<bool, UpstreamError> {
        self.0.replace_secrets(transport, secrets, redactor)
    }

    fn open_channel<'a>(
        &'a self,
        _: Option<&'a str>,
        inbox: ChannelInbox,
    ) -> BoxFuture<'a, Result<Box<dyn UpstreamChannel>, UpstreamError>> {
        let session = StreamableSession {
            client: Arc::clone(&self.0),
            inbox,
            id: OnceLock::new(),
            legacy_headers: OnceLock::new(),
            cookies: CookieJar::default(),
            closed: CancellationToken::new(),
        };
        Box::pin(async {
            Ok(Box::new(StreamableChannel(Arc::new(session))) as Box<dyn UpstreamChannel>)
        })
    }
}

struct StreamableChannel(Arc<StreamableSession>);

struct StreamableSession {
    client: Arc<UpstreamHttpClient>,
    inbox: ChannelInbox,
    id: OnceLock<HeaderValue>,
    /// The headers of a request without a body, set once a legacy handshake is complete.
    legacy_headers: OnceLock<RequestHeaders>,
    cookies: CookieJar,
    closed: CancellationToken,
}

impl UpstreamChannel for StreamableChannel {
    fn send(&self, message: OutgoingMessage) -> SendFuture {
        Box::pin(Arc::clone(&self.0).post_message(message))
    }

    fn start_listening(&self, headers: RequestHeaders) -> BoxFuture<'_, ()> {
        self.0.legacy_headers.get_or_init(|| headers);
        let (first_attempt, first_attempt_done) = oneshot::channel();
        tokio::spawn(
            self.0
                .closed
                .clone()
                .run_until_cancelled_owned(Arc::clone(&self.0).run_get_stream(first_attempt)),
        );
        Box::pin(async { drop(timeout(STREAM_OPEN_TIMEOUT, first_attempt_done).await) })
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.0.closed.cancel();
        Box::pin(async {
            if self.0.id.get().is_some() {
                drop(
                    timeout(DELETE_TIMEOUT, self.0.send_session_request(Method::DELETE, None))
                        .await,
                );
            }
        })
    }
}

impl StreamableSession {
    async fn post_message(
        self: Arc<Self>,
        mut message: OutgoingMessage,
    ) -> Result<Option<Box<dyn ResponseStream>>, UpstreamError> {
        self.add_session_header(&mut message.headers);
        let parts = RequestParts {
            method: Method::POST,
            target: &self.client.target,
            headers: message.headers,
            body: message.text,
            cookies: (!message.is_modern).then_some(&self.cookies),
        };
        let response = self.client.send_request(parts, &message.sent_flag).await?;
        if !response.is_success() {
            return Box::pin(self.handle_error_response(response, &message.sent_flag))
                .await
                .map(Some);
        }
        if message.opens_session
            && let Some(id) = response.headers.get(&headers::SESSION)
        {
            // A copy, because `id` shares the connection's read buffer.
            if let Ok(mut id) = HeaderValue::from_bytes(id.as_bytes()) {
                id.set_sensitive(true);
                self.id.get_or_init(|| id);
            }
        }
        let limit = self.client.max_message_bytes;
        Ok(if is_event_stream(&response) {
            Some(Box::new(EventResponseStream {
                reader: EventReader::new(response.body, limit),
                session: self,
            }))
        } else {
            Some(Box::new(JsonBodyReader::new(response.body, limit)))
        })
    }

    fn add_session_header(&self, headers: &mut RequestHeaders) {
        if let Some(id) = self.id.get() {
            headers.push(headers::SESSION.clone(), id.clone());
        }
    }

    async fn handle_error_response(
        &self,
        response: HttpResponse,
        sent_flag: &SentFlag,
    ) -> Result<Box<dyn ResponseStream>, UpstreamError> {
        let status = response.status;
        if matches!(status, 401 | 403) {
            return Err(convert_auth_error(&response, sent_flag));
        }
        let body = JsonBodyReader::new(response.body, MAX_ERROR_BODY_BYTES)
            .read_without_budget()
            .await
            .unwrap_or_default();
        match RejectionKind::classify_response(status, &body) {
            RejectionKind::JsonRpcError => return Ok(Box::new(JsonBodyReader::from_bytes(body))),
            RejectionKind::UnknownSession if self.id.get().is_some() => {}
            RejectionKind::Other if status == 429 => {
                return Err(convert_rate_limit_error(&response.headers, sent_flag));
            }
            RejectionKind::UnknownSession | RejectionKind::Other => {
                return Err(UpstreamError::HttpStatus(status));
            }
        }
        sent_flag.mark_unsent();
        self.inbox.report_session_lost();
        Err(UpstreamError::SessionLost)
    }

    async fn send_session_request(
        &self,
        method: Method,
        last_event_id: Option<&str>,
    ) -> Result<HttpResponse, UpstreamError> {
        let mut headers = self.legacy_headers.get().cloned().unwrap_or_default();
        self.add_session_header(&mut headers);
        if let Some(id) = last_event_id {
            headers.push_text(headers::LAST_EVENT_ID.clone(), id);
        }
        let parts = RequestParts {
            method,
            target: &self.client.target,
            headers,
            body: String::new(),
            cookies: Some(&self.cookies),
        };
        self.client.send_request(parts, &SentFlag::default()).await
    }

    async fn open_stream(&self, last_event_id: Option<&str>) -> Result<DecodedBody, UpstreamError> {
        let response = self.send_session_request(Method::GET, last_event_id).await?;
        if response.is_success() && is_event_stream(&response) {
            Ok(response.body)
        } else {
            Err(UpstreamError::HttpStatus(response.status))
        }
    }

    /// Keeps the standalone GET stream open, if the server has one. `first_attempt` is dropped
    /// after the first request.
    async fn run_get_stream(self: Arc<Self>, first_attempt: oneshot::Sender<()>) {
        let (mut first_attempt, mut reader, mut backoff) =
            (Some(first_attempt), None::<EventReader>, RECONNECT_BACKOFF);
        loop {
            let opened =
                self.open_stream(reader.as_ref().and_then(|reader| reader.events.last_id())).await;
            drop(first_attempt.take());
            let delay = match opened {
                Ok(body) => {
                    let reader = match &mut reader {
                        Some(reader) => reader.resume_stream(body),
                        none => none.insert(EventReader::new(body, self.client.max_message_bytes)),
                    };
                    reader.relay_frames(&self.inbox).await;
                    backoff.reset();
                    reader.get_retry_delay()
                }
                Err(UpstreamError::HttpStatus(400 | 404 | 405)) if reader.is_some() => {
                    return self.inbox.report_session_lost();
                }
                Err(UpstreamError::HttpStatus(status))
                    if reader.is_none() && !matches!(status, 408 | 429 | 500 | 502..) =>
                {
                    return;
                }
                Err(_) => backoff.next_delay(),
            };
            sleep(delay).await;
        }
    }
}

/// The events that respond to one request.
struct EventResponseStream {
    reader: EventReader,
    session: Arc<StreamableSession>,
}

impl ResponseStream for EventResponseStream {
    fn read_frame<'a>(
        &'a mut self,
        mut memory: ResultMemory<'a>,
    ) -> BoxFuture<'a, Result<Option<MessageFrame>, UpstreamError>> {
        Box::pin(async move {
            loop {
                let end_result = match self.reader.read_event(&mut memory).await {
                    Ok(Some(event)) if event.kind.is_none() => return Ok(Some(event.data)),
                    Ok(Some(_)) => continue,
                    Ok(None) => Ok(None),
                    Err(error @ UpstreamError::Disconnected(_)) => Err(error),
                    Err(error) => return Err(error),
                };
                // A legacy server may close a stream whose events have ids. The client then resumes
                // it with `Last-Event-ID`.
                let Some(last_event_id) = self
                    .reader
                    .events
                    .last_id()
                    .filter(|_| self.session.legacy_headers.get().is_some())
                else {
                    return end_result;
                };
                sleep(self.reader.get_retry_delay()).await;
                match Box::pin(self.session.open_stream(Some(last_event_id))).await {
                    Ok(body) => _ = self.reader.resume_stream(body),
                    Err(_) => return end_result,
                }
            }
        })
    }

    fn finish(self: Box<Self>) {
        self.reader.body.drain();
    }
}
