//! The observed state of one upstream: its health, counters, recent stderr and drift.
//!
//! It is updated when a session opens, closes or fails. A successful call only reads one flag.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use mcpizer_protocol::RpcError;
use parking_lot::Mutex;
use serde::Serialize;

const MAX_STDERR_LINES: usize = 50;

/// The state of one upstream, since this process started.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UpstreamStatus {
    pub health: UpstreamHealth,
    #[serde(flatten)]
    pub counters: UpstreamCounters,
    /// The newest failure, which remains after the upstream has recovered.
    pub last_failure: Option<TimestampedText>,
    /// The newest lines of the processes' stderr, redacted, oldest first.
    pub stderr: VecDeque<TimestampedText>,
    pub drift: DriftStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum UpstreamHealth {
    /// The upstream has not been contacted with its current settings.
    #[default]
    Unknown,
    /// The last handshake or call got a response.
    Up,
    /// The last handshake or call failed, or a process has exited unexpectedly since.
    Failing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct UpstreamCounters {
    /// The open sessions, including one for each process.
    #[serde(rename = "sessions")]
    pub session_count: u64,
    /// The running stdio processes.
    #[serde(rename = "processes")]
    pub process_count: u64,
    /// The sessions that were closed because they were idle, or to stay within `maxProcesses`.
    #[serde(rename = "evictions")]
    pub eviction_count: u64,
    /// The part of `eviction_count` that is caused by the limit on sessions or processes.
    #[serde(skip)]
    pub limit_eviction_count: u64,
    /// The processes that ended unexpectedly.
    #[serde(rename = "crashes")]
    pub crash_count: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct TimestampedText {
    pub at: Timestamp,
    pub text: String,
}

/// The result of the last comparison with the pinned catalog.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum DriftStatus {
    /// The catalog is discovered, so there is nothing to compare with.
    NotPinned,
    #[default]
    Unchecked,
    Matching {
        at: Timestamp,
    },
    Drifted(TimestampedText),
    CheckFailed(TimestampedText),
}

impl TimestampedText {
    pub(crate) fn new(text: &str) -> Self {
        Self { at: Timestamp::now(), text: text.to_owned() }
    }
}

/// Collects the [`UpstreamStatus`] of one upstream id, across policy reloads.
#[derive(Default)]
pub(crate) struct UpstreamMonitor {
    /// Whether `status.health` is [`UpstreamHealth::Up`], so that a successful call takes no lock.
    is_up: AtomicBool,
    status: Mutex<UpstreamStatus>,
}

impl UpstreamMonitor {
    pub(crate) fn get_status(&self) -> UpstreamStatus {
        self.status.lock().clone()
    }

    pub(crate) fn get_counters(&self) -> UpstreamCounters {
        self.status.lock().counters
    }

    pub(crate) fn update_counters(&self, update: impl FnOnce(&mut UpstreamCounters)) {
        update(&mut self.status.lock().counters);
    }

    pub(crate) fn record_success(&self) {
        if !self.is_up.load(Relaxed) {
            self.set_health(UpstreamHealth::Up);
        }
    }

    /// Records a failure whose `message` is already redacted.
    pub(crate) fn record_failure(&self, message: &str) {
        let failure = TimestampedText::new(RpcError::truncate_text(message));
        self.status.lock().last_failure = Some(failure);
        self.set_health(UpstreamHealth::Failing);
    }

    pub(crate) fn set_health(&self, health: UpstreamHealth) {
        let mut status = self.status.lock();
        status.health = health;
        self.is_up.store(health == UpstreamHealth::Up, Relaxed);
    }

    /// Appends a `line` that is already redacted and truncated.
    pub(crate) fn record_stderr_line(&self, line: &str) {
        let lines = &mut self.status.lock().stderr;
        if lines.len() == MAX_STDERR_LINES {
            lines.pop_front();
        }
        lines.push_back(TimestampedText::new(line));
    }

    pub(crate) fn set_drift(&self, drift: DriftStatus) {
        self.status.lock().drift = drift;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stderr_keeps_only_the_newest_lines() {
        let monitor = UpstreamMonitor::default();
        (0..120).for_each(|index| monitor.record_stderr_line(&index.to_string()));
        let lines: Vec<_> = monitor.get_status().stderr.into_iter().map(|line| line.text).collect();
        assert_eq!(lines, (70..120).map(|index| index.to_string()).collect::<Vec<_>>());
    }

    #[test]
    fn success_after_failure_restores_health_and_keeps_the_failure() {
        let monitor = UpstreamMonitor::default();
        monitor.record_success();
        monitor.record_failure("timed out");
        assert_eq!(monitor.get_status().health, UpstreamHealth::Failing);
        monitor.record_success();
        let status = monitor.get_status();
        assert_eq!(status.health, UpstreamHealth::Up);
        assert_eq!(status.last_failure.unwrap().text, "timed out");
    }
}
