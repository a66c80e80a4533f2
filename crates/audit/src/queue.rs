//! The bounded queue of serialized lines that a sink has not delivered yet.

use std::cell::Cell;
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memchr::{memchr, memrchr};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{AuditEvent, AuditRecord, AuditWriteError};

// As the queue grows, first log lines are dropped, then calls are refused, and last other records
// are dropped.
const LOG_LINE_LIMIT_BYTES: usize = 1 << 20;
const COMMIT_LIMIT_BYTES: usize = 4 << 20;
const RECORD_LIMIT_BYTES: usize = 16 << 20;
/// The capacity to which a buffer shrinks after an outage.
const RETAINED_CAPACITY: usize = 256 << 10;
const RETAINED_LINE_CAPACITY: usize = 4 << 10;

thread_local! {
    static LINE_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A queue of lines with many producers and one consumer.
///
/// An offset counts bytes from the first byte that was ever appended.
#[derive(Default)]
pub(crate) struct LineQueue {
    write_buffer: Mutex<WriteBuffer>,
    delivered_offset: AtomicUsize,
    /// The number of records dropped since the last `lost` record.
    lost_count: AtomicUsize,
    consumer_wakeup: Notify,
}

#[derive(Default)]
struct WriteBuffer {
    bytes: Vec<u8>,
    end_offset: usize,
}

/// The lines that are being delivered. The task that has it locked is the queue's consumer.
#[derive(Default)]
pub(crate) struct ReadBuffer {
    bytes: Vec<u8>,
    start_index: usize,
}

impl LineQueue {
    /// Appends a record that a call waits for, and returns its end offset.
    ///
    /// It does not wake the consumer.
    pub(crate) fn push_for_commit(
        &self,
        record: &AuditRecord<'_>,
    ) -> Result<usize, AuditWriteError> {
        self.append_record(COMMIT_LIMIT_BYTES, record)
    }

    /// Appends a record that no call waits for, and returns whether it fit.
    pub(crate) fn push_record(&self, record: &AuditRecord<'_>) -> bool {
        let is_queued = self.append_record(RECORD_LIMIT_BYTES, record).is_ok();
        self.wake_consumer();
        is_queued
    }

    /// Appends records that another sink or process has serialized.
    pub(crate) fn push_lines(&self, lines: &[u8]) -> Result<(), AuditWriteError> {
        self.append_line(RECORD_LIMIT_BYTES, |bytes| bytes.write_all(lines.trim_ascii_end()))?;
        self.wake_consumer();
        Ok(())
    }

    /// Appends a log line, or drops it if the queue is over `LOG_LINE_LIMIT_BYTES`.
    pub(crate) fn push_log_line(&self, line: &str) {
        let _ = self.append_line(LOG_LINE_LIMIT_BYTES, |bytes| bytes.write_all(line.as_bytes()));
        self.wake_consumer();
    }

    pub(crate) fn wake_consumer(&self) {
        self.consumer_wakeup.notify_one();
    }

    pub(crate) async fn wait_for_wakeup(&self) {
        self.consumer_wakeup.notified().await;
    }

    pub(crate) fn get_end_offset(&self) -> usize {
        self.write_buffer.lock().end_offset
    }

    pub(crate) fn get_queued_bytes(&self) -> usize {
        self.get_end_offset().saturating_sub(self.delivered_offset.load(Relaxed))
    }

    /// Returns whether [`Self::push_for_commit`] would fail.
    pub(crate) fn is_full(&self) -> bool {
        self.get_queued_bytes() > COMMIT_LIMIT_BYTES
    }

    pub(crate) fn is_delivered(&self, end_offset: usize) -> bool {
        self.delivered_offset.load(Relaxed) >= end_offset
    }

    /// Returns the oldest undelivered lines, or an empty slice if there are none.
    pub(crate) fn peek_lines<'b>(&self, buffer: &'b mut ReadBuffer) -> &'b [u8] {
        if buffer.start_index == buffer.bytes.len() {
            buffer.start_index = 0;
            buffer.bytes.clear();
            buffer.bytes.shrink_to(RETAINED_CAPACITY);
            std::mem::swap(&mut buffer.bytes, &mut self.write_buffer.lock().bytes);
        }
        buffer.bytes.get(buffer.start_index..).unwrap_or_default()
    }

    /// Removes the first `byte_count` bytes of [`Self::peek_lines`].
    ///
    /// If records were dropped and the queue has capacity again, calls `enqueue` with the `lost`
    /// record that reports them.
    pub(crate) fn consume_bytes(
        &self,
        buffer: &mut ReadBuffer,
        byte_count: usize,
        enqueue: impl FnOnce(&AuditRecord<'_>),
    ) {
        buffer.start_index += byte_count;
        let delivered_offset = self.delivered_offset.fetch_add(byte_count, Relaxed) + byte_count;
        if self.lost_count.load(Relaxed) > 0
            && self.get_end_offset() - delivered_offset <= COMMIT_LIMIT_BYTES
        {
            enqueue(&AuditRecord::new(AuditEvent::Lost {
                count: self.lost_count.swap(0, Relaxed),
            }));
        }
    }

    /// Removes and returns all undelivered lines.
    pub(crate) fn drain_lines(&self, buffer: &mut ReadBuffer) -> Vec<u8> {
        let mut drained = Vec::new();
        while let lines @ [_, ..] = self.peek_lines(buffer) {
            drained.extend_from_slice(lines);
            let byte_count = lines.len();
            self.consume_bytes(buffer, byte_count, |record| {
                self.push_record(record);
            });
        }
        drained
    }

    fn append_record(
        &self,
        limit_bytes: usize,
        record: &AuditRecord<'_>,
    ) -> Result<usize, AuditWriteError> {
        self.append_line(limit_bytes, |bytes| record.write_json(bytes)).inspect_err(|_| {
            self.lost_count.fetch_add(1, Relaxed);
        })
    }

    fn append_line(
        &self,
        limit_bytes: usize,
        write_line: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
    ) -> Result<usize, AuditWriteError> {
        // Every call appends, so the lock is held only to copy the finished line.
        let mut line = LINE_BUFFER.try_with(Cell::take).unwrap_or_default();
        write_line(&mut line).map_err(|_| AuditWriteError)?;
        line.push(b'\n');
        let end_offset = {
            let mut buffer = self.write_buffer.lock();
            if buffer.end_offset - self.delivered_offset.load(Relaxed) > limit_bytes {
                return Err(AuditWriteError);
            }
            buffer.bytes.extend_from_slice(&line);
            buffer.end_offset += line.len();
            buffer.end_offset
        };
        line.clear();
        line.shrink_to(RETAINED_LINE_CAPACITY);
        let _ = LINE_BUFFER.try_with(|buffer| buffer.set(line));
        Ok(end_offset)
    }
}

/// Returns the leading complete lines that fit into `max_bytes`, but at least the first line.
pub(crate) fn take_complete_lines(lines: &[u8], max_bytes: usize) -> &[u8] {
    let Some(prefix) = lines.get(..max_bytes) else { return lines };
    let newline_index = memrchr(b'\n', prefix).or_else(|| memchr(b'\n', lines));
    newline_index.and_then(|index| lines.get(..=index)).unwrap_or(lines)
}
