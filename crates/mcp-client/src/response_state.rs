//! The progress of one request on its channel.

use std::future::pending;
use std::time::Duration;

use mcpizer_protocol::framing::MessageFrame;
use tokio::time::timeout;

use crate::error::{DisconnectCause, UpstreamError};
use crate::memory::ResultMemory;
use crate::transport::{ResponseStream, SendFuture};

/// How long to wait for the status of a POST whose response has arrived on another stream.
const SEND_COMPLETION_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) enum ResponseState {
    Sending(SendFuture),
    Reading(Box<dyn ResponseStream>),
    /// Any message arrives through the session's inbox.
    #[default]
    NoStream,
}

impl ResponseState {
    /// Returns the next message on the request's own stream. This is cancel safe.
    pub(crate) async fn read_frame(
        &mut self,
        memory: ResultMemory<'_>,
    ) -> Result<MessageFrame, UpstreamError> {
        if let Self::Sending(send_future) = self {
            let stream = send_future.await;
            *self = Self::NoStream;
            *self = stream?.map_or(Self::NoStream, Self::Reading);
        }
        let Self::Reading(stream) = self else { return pending().await };
        stream.read_frame(memory).await?.ok_or_else(|| DisconnectCause::EmptyResponse.into())
    }

    /// Releases the connection for reuse, after the response has arrived.
    pub(crate) fn release_connection(self) {
        match self {
            Self::Sending(send_future) => {
                drop(tokio::spawn(timeout(SEND_COMPLETION_TIMEOUT, async {
                    send_future.await.ok()?.map(ResponseStream::finish)
                })));
            }
            Self::Reading(stream) => stream.finish(),
            Self::NoStream => {}
        }
    }
}
