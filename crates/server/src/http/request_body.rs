//! Reads a request body into memory, within a size limit and a timeout.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::poll_immediate;
use http_body_util::BodyExt;
use hyper::body::Body;
use mcpizer_mcp_client::SMALL_MESSAGE_BYTES;
use tokio::time::{Instant, timeout_at};

pub(super) enum BodyError<E> {
    TooLarge,
    TimedOut,
    /// The body is truncated, or its chunks are malformed.
    Malformed,
    /// The caller's `reserve` function has failed.
    Rejected(E),
}

/// Why [`read_body`] calls its `reserve` function.
pub(super) enum ReadEvent {
    /// The buffer is about to have a capacity of `buffer_size` bytes.
    Received { buffer_size: usize },
    /// The rest of the body has not arrived yet.
    Waiting,
}

/// Reads the whole `body`. All of its chunks share one `timeout`.
///
/// `reserve` gets the bytes received so far. An announced length is allocated only once a large
/// body has begun to arrive, since a header would otherwise be enough to hold that memory.
pub(super) async fn read_body<E>(
    mut body: impl Body<Data = Bytes> + Unpin,
    max_size: usize,
    timeout: Duration,
    mut reserve: impl FnMut(&[u8], ReadEvent) -> Result<(), E>,
) -> Result<Vec<u8>, BodyError<E>> {
    let (mut bytes, mut deadline) = (Vec::new(), None);
    loop {
        let remaining_size = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        if remaining_size.saturating_add(bytes.len()) > max_size {
            return Err(BodyError::TooLarge);
        }
        let added_size = if bytes.len() > SMALL_MESSAGE_BYTES { remaining_size } else { 0 };
        let event = ReadEvent::Received { buffer_size: bytes.len() + added_size };
        reserve(&bytes, event).map_err(BodyError::Rejected)?;
        bytes.reserve_exact(added_size);
        if body.is_end_stream() {
            return Ok(bytes);
        }
        let mut next_frame = body.frame();
        let frame = if let Some(frame) = poll_immediate(&mut next_frame).await {
            frame
        } else {
            reserve(&bytes, ReadEvent::Waiting).map_err(BodyError::Rejected)?;
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + timeout);
            timeout_at(deadline, next_frame).await.map_err(|_| BodyError::TimedOut)?
        };
        let Some(frame) = frame.transpose().map_err(|_| BodyError::Malformed)? else {
            return Ok(bytes);
        };
        // Trailers are ignored.
        if let Some(data) = frame.data_ref() {
            bytes.extend_from_slice(data);
        }
    }
}
