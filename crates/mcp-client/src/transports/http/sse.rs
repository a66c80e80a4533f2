//! The HTTP+SSE transport of 2024: one event stream carries all server messages, and its first
//! event names the URL for POSTs.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{Method, Uri};
use mcpizer_credentials::SecretValues;
use mcpizer_policy_engine::document::Transport;
use mcpizer_protocol::framing::{MessageFrame, ServerSentEvent};
use mcpizer_protocol::headers::RequestHeaders;
use tokio_util::task::AbortOnDropHandle;

use super::body::EventReader;
use super::client::{RequestParts, UpstreamHttpClient};
use super::cookies::CookieJar;
use super::decoding::DecodedBody;
use super::rejection::{convert_auth_error, convert_rate_limit_error};
use crate::error::{DisconnectCause, ResponseError, UpstreamError};
use crate::memory::{MemoryReservation, ResultMemory};
use crate::redact::Redactor;
use crate::transport::{
    ChannelInbox, OutgoingMessage, SendFuture, SentFlag, UpstreamChannel, UpstreamEndpoint,
};

pub(in crate::transports) struct SseEndpoint(pub(in crate::transports) Arc<UpstreamHttpClient>);

struct SseSession {
    client: Arc<UpstreamHttpClient>,
    target: Uri,
    cookies: Arc<CookieJar>,
    inbox: ChannelInbox,
    reader_task: AbortOnDropHandle<()>,
}

impl UpstreamEndpoint for SseEndpoint {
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
        Box::pin(async move {
            let client = Arc::clone(&self.0);
            let cookies = Arc::<CookieJar>::default();
            let headers = RequestHeaders::default();
            let parts = RequestParts {
                method: Method::GET,
                target: &client.target,
                headers,
                body: String::new(),
                cookies: Some(&cookies),
            };
            let mut reader = EventReader::new(
                fetch_body(&client, parts, &SentFlag::default()).await?,
                client.max_message_bytes,
            );
            let mut reservation = MemoryReservation::default();
            let target = loop {
                match reader
                    .read_event(&mut ResultMemory::from_reservation(&mut reservation))
                    .await?
                {
                    Some(ServerSentEvent {
                        kind: Some(kind),
                        data: MessageFrame::Complete(url),
                    }) if kind == "endpoint" => {
                        break client.resolve_target(&String::from_utf8_lossy(&url))?;
                    }
                    Some(_) => {}
                    None => {
                        return Err(ResponseError::MissingEndpointEvent.into());
                    }
                }
            };
            let receiver = inbox.clone();
            let reader_task = AbortOnDropHandle::new(tokio::spawn(async move {
                reader.relay_frames(&receiver).await;
                receiver.close(&DisconnectCause::StreamEnded.into());
            }));
            Ok(Box::new(SseSession { client, target, cookies, inbox, reader_task })
                as Box<dyn UpstreamChannel>)
        })
    }
}

impl UpstreamChannel for SseSession {
    fn send(&self, message: OutgoingMessage) -> SendFuture {
        let (client, target, inbox) =
            (Arc::clone(&self.client), self.target.clone(), self.inbox.clone());
        let cookies = Arc::clone(&self.cookies);
        Box::pin(async move {
            let parts = RequestParts {
                method: Method::POST,
                target: &target,
                headers: message.headers,
                body: message.text,
                cookies: Some(&cookies),
            };
            match fetch_body(&client, parts, &message.sent_flag).await {
                Ok(body) => body.drain(),
                Err(UpstreamError::HttpStatus(404)) => {
                    message.sent_flag.mark_unsent();
                    inbox.report_session_lost();
                    return Err(UpstreamError::SessionLost);
                }
                Err(error) => return Err(error),
            }
            Ok(None)
        })
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.reader_task.abort();
        Box::pin(async {})
    }
}

async fn fetch_body(
    client: &UpstreamHttpClient,
    parts: RequestParts<'_>,
    sent_flag: &SentFlag,
) -> Result<DecodedBody, UpstreamError> {
    let response = client.send_request(parts, sent_flag).await?;
    match response.status {
        200..300 => Ok(response.body),
        401 | 403 => Err(convert_auth_error(&response, sent_flag)),
        429 => Err(convert_rate_limit_error(&response.headers, sent_flag)),
        status => Err(UpstreamError::HttpStatus(status)),
    }
}
