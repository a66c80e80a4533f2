//! Splits a child's output into lines of bounded length.

use mcpizer_protocol::framing::{LineDecoder, MessageFrame};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

const READ_BUFFER_BYTES: usize = 64 * 1024;

pub(super) struct LineReader<R> {
    pipe: BufReader<R>,
    lines: LineDecoder,
}

pub(super) enum LineProgress {
    Complete(MessageFrame),
    /// Contains the number of bytes that are buffered for the line.
    Incomplete(usize),
}

impl<R: AsyncRead + Unpin> LineReader<R> {
    pub(super) fn new(pipe: R, max_line_bytes: usize) -> Self {
        Self {
            pipe: BufReader::with_capacity(READ_BUFFER_BYTES, pipe),
            lines: LineDecoder::new(max_line_bytes),
        }
    }

    /// Reads at most one buffer. Returns `None` once the pipe is closed or has failed.
    pub(super) async fn read_next(&mut self) -> Option<LineProgress> {
        let Ok(mut input @ [_, ..]) = self.pipe.fill_buf().await else {
            return self.lines.finish_stream().map(LineProgress::Complete);
        };
        let input_size = input.len();
        let line = self.lines.read_frame(&mut input);
        let parsed_size = input_size - input.len();
        self.pipe.consume(parsed_size);
        Some(match line {
            Some(line) => LineProgress::Complete(line),
            None => LineProgress::Incomplete(self.lines.get_buffered_len()),
        })
    }
}
