//! The channel to a running child: messages to its stdin, and from its stdout.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use mcpizer_protocol::framing;
use mcpizer_sandbox::Supervisor;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::lines::{LineProgress, LineReader};
use super::process::ServerProcess;
use super::stderr::StderrLogger;
use crate::error::DisconnectCause;
use crate::memory::SMALL_MESSAGE_BYTES;
use crate::shared_stream::SharedStreamReceiver;
use crate::transport::{ChannelInbox, OutgoingMessage, SendFuture, UpstreamChannel};

/// Further calls wait for capacity, and so can still be cancelled without having been sent.
const MAX_QUEUED_LINES: usize = 64;
/// How long to wait for an ending child's remaining output, or for its exit status.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) struct ChildChannel {
    stdin_queue: mpsc::Sender<QueuedLine>,
    /// Admits one large line at a time, since a queued line outlives the reservation of a cancelled
    /// call.
    large_line_semaphore: Arc<Semaphore>,
    shutdown: CancellationToken,
    /// Tracks the task that waits for the child's exit and cleans up.
    monitor: TaskTracker,
}

struct QueuedLine {
    bytes: Vec<u8>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl ChildChannel {
    /// Starts the tasks that serve the pipes of `process`, which belongs to `upstream`.
    pub(super) fn start(
        upstream: String,
        mut process: ServerProcess,
        inbox: ChannelInbox,
        max_message_bytes: usize,
        stderr_logger: StderrLogger,
    ) -> io::Result<Self> {
        let child = process.get_child();
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(stdin), Some(stdout), Some(stderr)) = pipes else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let (stdin_queue, queued_lines) = mpsc::channel(MAX_QUEUED_LINES);
        let channel = Self {
            stdin_queue,
            large_line_semaphore: Arc::new(Semaphore::new(1)),
            shutdown: CancellationToken::new(),
            monitor: TaskTracker::new(),
        };

        let (shutdown, receiver) =
            (channel.shutdown.clone(), SharedStreamReceiver::new(inbox.clone()));
        let drain_token = receiver.get_drain_token();
        let write_stdin =
            write_lines(stdin, queued_lines, process.get_supervisor(), shutdown.clone());
        let read_stdout = read_lines(stdout, max_message_bytes, receiver);
        let mut stdin_task = AbortOnDropHandle::new(tokio::spawn(write_stdin));
        let mut stdout_task = AbortOnDropHandle::new(tokio::spawn(read_stdout));
        let stderr_task = AbortOnDropHandle::new(tokio::spawn(stderr_logger.log_stream(stderr)));
        channel.monitor.spawn(async move {
            let has_unread_output = tokio::select! {
                biased;
                () = shutdown.cancelled() => false,
                _ = &mut stdout_task => false,
                _ = &mut stdin_task => true,
                _ = process.wait_for_exit() => true,
            };
            if has_unread_output {
                drain_token.cancel();
                drop(timeout(DRAIN_TIMEOUT, &mut stdout_task).await);
            }
            if shutdown.is_cancelled() {
                tracing::debug!("stopping a process of upstream `{upstream}`");
            } else {
                let status =
                    timeout(DRAIN_TIMEOUT, process.wait_for_exit()).await.ok().and_then(Result::ok);
                let cause = status.map_or(DisconnectCause::PipeClosed, DisconnectCause::Exited);
                tracing::warn!("a process of upstream `{upstream}` ended unexpectedly: {cause}");
                inbox.close(&cause.into());
                shutdown.cancel();
            }
            process.shut_down().await;
            drop(timeout(DRAIN_TIMEOUT, stderr_task).await);
        });
        channel.monitor.close();
        Ok(channel)
    }
}

impl UpstreamChannel for ChildChannel {
    fn send(&self, message: OutgoingMessage) -> SendFuture {
        let stdin_queue = self.stdin_queue.clone();
        let large_line_permit = (message.text.len() > SMALL_MESSAGE_BYTES)
            .then(|| Box::pin(Arc::clone(&self.large_line_semaphore).acquire_owned()));
        Box::pin(async move {
            let large_line_permit = match large_line_permit {
                Some(acquisition) => acquisition.await.ok(),
                None => None,
            };
            let permit = stdin_queue.reserve().await.map_err(|_| DisconnectCause::PipeClosed)?;
            message.sent_flag.mark_sent();
            let bytes = framing::encode_line(message.text);
            permit.send(QueuedLine { bytes, _permit: large_line_permit });
            Ok(None)
        })
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.shutdown.cancel();
        Box::pin(self.monitor.wait())
    }
}

/// Delivers the lines of `stdout` to `receiver`, and pauses while there is no memory for a line.
async fn read_lines(
    stdout: ChildStdout,
    max_message_bytes: usize,
    mut receiver: SharedStreamReceiver,
) {
    let mut reader = LineReader::new(stdout, max_message_bytes);
    while let Some(progress) = reader.read_next().await {
        match progress {
            LineProgress::Complete(line) => receiver.deliver_frame(line).await,
            LineProgress::Incomplete(size) => receiver.reserve_bytes(size).await,
        }
    }
}

/// Writes `queued_lines` until `shutdown`. It then closes stdin, which signals the child to exit.
async fn write_lines(
    mut stdin: ChildStdin,
    mut queued_lines: mpsc::Receiver<QueuedLine>,
    supervisor: Option<Arc<Supervisor>>,
    shutdown: CancellationToken,
) -> io::Result<()> {
    let mut lines: Vec<QueuedLine> = Vec::new();
    loop {
        tokio::select! {
            biased;
            1.. = queued_lines.recv_many(&mut lines, MAX_QUEUED_LINES) => {
                if let Some(supervisor) = &supervisor {
                    supervisor.wait_until_protected().await?;
                }
                let mut slices: Vec<_> = lines.iter().map(|line| IoSlice::new(&line.bytes)).collect();
                let mut unwritten = slices.as_mut_slice();
                while !unwritten.is_empty() {
                    let byte_count = stdin.write_vectored(unwritten).await?;
                    IoSlice::advance_slices(&mut unwritten, byte_count);
                }
                lines.clear();
            }
            () = shutdown.cancelled() => return Ok(()),
        }
    }
}
