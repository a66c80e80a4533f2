//! The only writer of stderr while the gateway serves, for audit records and log lines alike.

use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::pipe::PIPE_BUF;

use crate::logging::LogWriter;
use crate::queue::take_complete_lines;
use crate::writer_sink::WriterSink;

/// The sink of `--recorder stderr`, and the writer of the log.
pub type StderrSink = WriterSink<StderrWriter>;

/// A descriptor that other processes may share, and whose reader may stop reading.
pub struct StderrWriter {
    descriptor: OwnedFd,
    is_file: bool,
}

impl StderrSink {
    /// Creates the sink on this process's stderr, and spawns its flush task.
    pub fn spawn() -> io::Result<Arc<Self>> {
        Self::spawn_with_descriptor(io::stderr().as_fd().try_clone_to_owned()?)
    }

    /// Creates the sink on `descriptor`, and spawns its flush task.
    pub fn spawn_with_descriptor(descriptor: OwnedFd) -> io::Result<Arc<Self>> {
        let is_file = FileType::from_raw_mode(fstat(&descriptor)?.st_mode).is_file();
        Ok(Self::spawn_with_writer(StderrWriter { descriptor, is_file }, None, None))
    }
}

impl LogWriter for StderrSink {
    fn write_line(&self, line: &str) {
        self.queue.push_log_line(line);
    }
}

impl Write for StderrWriter {
    /// Polls before writing at most [`PIPE_BUF`] bytes, which then cannot block. `O_NONBLOCK` would
    /// affect every process that shares the descriptor.
    fn write(&mut self, mut lines: &[u8]) -> io::Result<usize> {
        if !self.is_file {
            let poll_fds = &mut [PollFd::new(&self.descriptor, PollFlags::OUT)];
            if poll(poll_fds, Some(&Timespec::default()))? == 0 {
                return Err(ErrorKind::WouldBlock.into());
            }
            // Write complete lines, so that another writer of the pipe cannot split one.
            lines = take_complete_lines(lines, PIPE_BUF);
            lines = lines.get(..PIPE_BUF).unwrap_or(lines);
        }
        Ok(rustix::io::write(&self.descriptor, lines)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use crate::AuditWriteError;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn flush_to_a_full_pipe_times_out_and_loses_no_line() {
        let (mut reader, writer) = io::pipe().unwrap();
        let sink = StderrSink::spawn_with_descriptor(writer.into()).unwrap();
        let line = "x".repeat(999);
        (0..500).for_each(|_| sink.write_line(&line));
        assert_eq!(sink.flush().await, Err(AuditWriteError));

        let reader_thread = std::thread::spawn(move || {
            let mut bytes = vec![0; 500_000];
            reader.read_exact(&mut bytes).map(|()| bytes)
        });
        while sink.flush().await.is_err() {}
        assert!(
            reader_thread.join().unwrap().unwrap() == format!("{line}\n").repeat(500).as_bytes()
        );
    }
}
