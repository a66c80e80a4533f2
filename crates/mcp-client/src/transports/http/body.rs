//! Readers for the messages in a response body: one JSON message, or an event stream.

use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use mcpizer_protocol::framing::{EventDecoder, MessageFrame, ServerSentEvent};
use mcpizer_protocol::headers::{EVENT_STREAM, has_media_type};

use super::decoding::DecodedBody;
use super::response::HttpResponse;
use crate::error::UpstreamError;
use crate::memory::{MemoryReservation, ResultMemory};
use crate::shared_stream::SharedStreamReceiver;
use crate::transport::{ChannelInbox, ResponseStream};

const DEFAULT_RETRY_DELAY: Duration = Duration::from_millis(500);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);

pub(super) fn is_event_stream(response: &HttpResponse) -> bool {
    response.get_header(CONTENT_TYPE).is_some_and(|value| has_media_type(value, EVENT_STREAM))
}

/// Reads a body that contains one JSON message.
pub(super) struct JsonBodyReader {
    body: Option<DecodedBody>,
    bytes: Vec<u8>,
    max_bytes: usize,
}

impl JsonBodyReader {
    pub(super) fn new(body: DecodedBody, max_bytes: usize) -> Self {
        Self { body: Some(body), bytes: Vec::new(), max_bytes }
    }

    pub(super) fn from_bytes(bytes: Vec<u8>) -> Self {
        Self { body: None, max_bytes: bytes.len(), bytes }
    }

    /// Reads the body, and pauses while `memory` cannot cover it. This is cancel safe.
    pub(super) async fn read_to_end(
        &mut self,
        mut memory: ResultMemory<'_>,
    ) -> Result<Vec<u8>, UpstreamError> {
        while let Some(body) = &mut self.body {
            // The announced size counts, so that an oversized body is rejected without reading it.
            let remaining_size = body.get_min_remaining_bytes();
            let size = self.bytes.len().saturating_add(remaining_size);
            if size > self.max_bytes {
                return Err(UpstreamError::ResultTooLarge);
            }
            memory.reserve_bytes(size).await;
            self.bytes.reserve(remaining_size);
            let Some(chunk) = body.read_chunk().await? else { break };
            if self.bytes.len() + chunk.len() > self.max_bytes {
                return Err(UpstreamError::ResultTooLarge);
            }
            self.bytes.extend_from_slice(&chunk);
        }
        Ok(std::mem::take(&mut self.bytes))
    }

    /// Reads a body that is no caller's result.
    pub(super) async fn read_without_budget(&mut self) -> Result<Vec<u8>, UpstreamError> {
        self.read_to_end(ResultMemory::from_reservation(&mut MemoryReservation::default())).await
    }
}

impl ResponseStream for JsonBodyReader {
    fn read_frame<'a>(
        &'a mut self,
        memory: ResultMemory<'a>,
    ) -> BoxFuture<'a, Result<Option<MessageFrame>, UpstreamError>> {
        Box::pin(async {
            Ok(Some(self.read_to_end(memory).await?)
                .filter(|bytes| !bytes.is_empty())
                .map(MessageFrame::Complete))
        })
    }

    fn finish(self: Box<Self>) {
        self.body.into_iter().for_each(DecodedBody::drain);
    }
}

/// Reads a body that contains server-sent events.
pub(super) struct EventReader {
    pub(super) body: DecodedBody,
    pub(super) events: EventDecoder,
    /// The unparsed remainder of the last chunk.
    chunk: Bytes,
    /// A complete event that waits for its memory.
    event: Option<ServerSentEvent>,
}

impl EventReader {
    pub(super) fn new(body: DecodedBody, max_bytes: usize) -> Self {
        Self { body, events: EventDecoder::new(max_bytes), chunk: Bytes::new(), event: None }
    }

    /// Returns the next event, or `None` at the end. It pauses while `memory` cannot cover the
    /// event. This is cancel safe.
    pub(super) async fn read_event(
        &mut self,
        memory: &mut ResultMemory<'_>,
    ) -> Result<Option<ServerSentEvent>, UpstreamError> {
        loop {
            let size = match &self.event {
                Some(event) => event.data.get_buffered_len(),
                None => self.events.get_buffered_len().ok_or(UpstreamError::ResultTooLarge)?,
            };
            memory.reserve_bytes(size).await;
            if self.event.is_some() || !self.parse_chunk().await? {
                return Ok(self.event.take());
            }
        }
    }

    /// Delivers each message to `inbox` until the stream ends or fails.
    pub(super) async fn relay_frames(&mut self, inbox: &ChannelInbox) {
        let mut receiver = SharedStreamReceiver::new(inbox.clone());
        while matches!(self.parse_chunk().await, Ok(true)) {
            match self.event.take() {
                Some(ServerSentEvent { kind: None, data }) => receiver.deliver_frame(data).await,
                _ => receiver.reserve_bytes(self.events.get_buffered_len().unwrap_or(0)).await,
            }
        }
    }

    /// Parses to the end of an event or of a chunk. Returns `false` at the end of the stream.
    async fn parse_chunk(&mut self) -> Result<bool, UpstreamError> {
        if self.chunk.is_empty() {
            // Release the connection's read buffer before waiting.
            self.chunk = Bytes::new();
            let Some(chunk) = self.body.read_chunk().await? else { return Ok(false) };
            self.chunk = chunk;
        }
        let mut input = &*self.chunk;
        self.event = self.events.read_event(&mut input);
        let parsed_count = self.chunk.len() - input.len();
        self.chunk.advance(parsed_count);
        Ok(true)
    }

    /// Returns the delay before the stream is reopened.
    pub(super) fn get_retry_delay(&self) -> Duration {
        self.events.retry().unwrap_or(DEFAULT_RETRY_DELAY).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY)
    }

    /// Continues the stream in the body of a new response.
    pub(super) fn resume_stream(&mut self, body: DecodedBody) -> &mut Self {
        self.events.reset_for_reconnect();
        self.body = body;
        self
    }
}
