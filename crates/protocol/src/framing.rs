//! Message framing: lines on stdio, and events in an SSE stream.
//!
//! A message over the size limit is skipped, so that it fails only its own call, even on a shared
//! stream.

mod events;
mod id_scan;

use std::mem;

pub use events::{EventDecoder, ServerSentEvent, encode_event};
use id_scan::IdScanner;

use crate::Id;

/// The bytes of one message.
#[derive(Debug, PartialEq, Eq)]
pub enum MessageFrame {
    Complete(Vec<u8>),
    TooLarge(MessageIdentity),
}

impl MessageFrame {
    /// Returns the number of bytes that the frame holds.
    pub fn get_buffered_len(&self) -> usize {
        match self {
            Self::Complete(bytes) => bytes.len(),
            Self::TooLarge(_) => 0,
        }
    }
}

/// The kind and id of a message that cannot be parsed.
#[derive(Debug, PartialEq, Eq)]
pub enum MessageIdentity {
    Request(Id),
    Response(Id),
    Unknown,
}

impl MessageIdentity {
    /// Finds the id in text that need not be valid JSON.
    pub fn from_bytes(text: &[u8]) -> Self {
        let mut scanner = IdScanner::default();
        scanner.scan_bytes(text);
        scanner.into_identity()
    }

    /// Returns the id, if the message is a request.
    pub fn into_request_id(self) -> Option<Id> {
        if let Self::Request(id) = self { Some(id) } else { None }
    }
}

/// Accumulates one frame from chunks, buffering at most `max_bytes` bytes.
#[derive(Debug)]
struct FrameBuffer {
    max_bytes: usize,
    bytes: Vec<u8>,
    overflow: Option<IdScanner>,
}

impl FrameBuffer {
    fn new(max_bytes: usize) -> Self {
        Self { max_bytes, bytes: Vec::new(), overflow: None }
    }

    fn push(&mut self, chunk: &[u8]) {
        if self.overflow.is_none() && self.bytes.len() + chunk.len() > self.max_bytes {
            self.overflow.insert(IdScanner::default()).scan_bytes(&mem::take(&mut self.bytes));
        }
        match &mut self.overflow {
            Some(scanner) => scanner.scan_bytes(chunk),
            None => self.bytes.extend_from_slice(chunk),
        }
    }

    /// Removes and returns the buffered frame, or `None` if it is blank.
    fn take_frame(&mut self) -> Option<MessageFrame> {
        let bytes = mem::take(&mut self.bytes);
        match self.overflow.take() {
            Some(scanner) => Some(MessageFrame::TooLarge(scanner.into_identity())),
            None => (!bytes.trim_ascii().is_empty()).then_some(MessageFrame::Complete(bytes)),
        }
    }
}

/// Splits a stream into its lines, skipping blank ones.
#[derive(Debug)]
pub struct LineDecoder(FrameBuffer);

impl LineDecoder {
    pub fn new(max_bytes: usize) -> Self {
        Self(FrameBuffer::new(max_bytes))
    }

    /// Consumes `input` through the next non-blank line. Returns `None` when `input` is exhausted.
    pub fn read_frame(&mut self, input: &mut &[u8]) -> Option<MessageFrame> {
        while let Some(end) = memchr::memchr(b'\n', input) {
            self.0.push(input.split_off(..end)?);
            input.split_off_first();
            if let Some(frame) = self.0.take_frame() {
                return Some(frame);
            }
        }
        self.0.push(mem::take(input));
        None
    }

    /// Returns the number of bytes that are buffered for the current line.
    pub fn get_buffered_len(&self) -> usize {
        self.0.bytes.len()
    }

    /// Returns the last line of a stream that ends without a newline.
    pub fn finish_stream(&mut self) -> Option<MessageFrame> {
        self.0.take_frame()
    }
}

/// Encodes `message` as one line for stdio.
pub fn encode_line(message: String) -> Vec<u8> {
    let mut line = strip_line_breaks(message);
    line.push(b'\n');
    line
}

/// Removes line breaks, which in valid JSON occur only between tokens.
fn strip_line_breaks(message: String) -> Vec<u8> {
    let mut bytes = message.into_bytes();
    if memchr::memchr2(b'\n', b'\r', &bytes).is_some() {
        bytes.retain(|byte| !matches!(byte, b'\n' | b'\r'));
    }
    bytes
}
