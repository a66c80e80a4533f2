//! Logs a child's stderr: redacted, labelled, and rate limited.

use std::sync::Arc;
use std::time::Duration;

use mcpizer_protocol::framing::MessageFrame;
use tokio::process::ChildStderr;
use tokio::time::Instant;

use super::lines::{LineProgress, LineReader};
use crate::redact::Redactor;
use crate::transport::ChannelInbox;

const MAX_LINES_PER_SECOND: usize = 100;
/// A longer line is omitted, because truncating it before redaction could leave part of a secret.
const MAX_LINE_BYTES: usize = 256 * 1024;
/// A redacted line is truncated to this length.
const MAX_LOGGED_BYTES: usize = 2000;

#[derive(Clone)]
pub(super) struct StderrLogger {
    upstream: Arc<str>,
    redactor: Arc<Redactor>,
    inbox: ChannelInbox,
}

impl StderrLogger {
    pub(super) fn new(upstream: &str, redactor: Arc<Redactor>, inbox: ChannelInbox) -> Self {
        Self { upstream: upstream.into(), redactor, inbox }
    }

    /// Logs the lines of `stderr` until it is closed.
    pub(super) async fn log_stream(self, stderr: ChildStderr) {
        let (mut window_start, mut line_count) = (Instant::now(), 0);
        let mut reader = LineReader::new(stderr, MAX_LINE_BYTES);
        while let Some(progress) = reader.read_next().await {
            let LineProgress::Complete(line) = progress else { continue };
            if window_start.elapsed() >= Duration::from_secs(1) {
                (window_start, line_count) = (Instant::now(), 0);
            }
            line_count += 1;
            match line {
                _ if line_count > MAX_LINES_PER_SECOND + 1 => {}
                _ if line_count > MAX_LINES_PER_SECOND => self.log_line(&format!(
                    "(stderr exceeds {MAX_LINES_PER_SECOND} lines per second; omitting the rest of this second)"
                )),
                MessageFrame::TooLarge(_) => {
                    self.log_line(&format!("(omitted a line of more than {MAX_LINE_BYTES} bytes)"));
                }
                MessageFrame::Complete(bytes) => self.log_line(String::from_utf8_lossy(&bytes).trim_end()),
            }
        }
    }

    /// Logs `text` as `[upstream ID] text`, redacted and truncated.
    pub(super) fn log_line(&self, text: &str) {
        let text = self.redactor.redact_text(text);
        let text = text.get(..text.floor_char_boundary(MAX_LOGGED_BYTES)).unwrap_or_default();
        tracing::info!("[upstream {}] {text}", self.upstream);
        self.inbox.deliver_stderr_line(text);
    }
}
