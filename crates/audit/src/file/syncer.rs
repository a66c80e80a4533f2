//! Syncs the audit file and its directory on a dedicated thread.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

/// The delay from the first unsynced write to its sync, so that a record is durable within about
/// one second.
const SYNC_DELAY: Duration = Duration::from_millis(500);
/// Writes fail while one sync has run for longer than this.
const SYNC_TIMEOUT: Duration = Duration::from_secs(30);
/// Bounds the descriptors that are held when files rotate faster than they sync.
const MAX_PENDING_FILES: usize = 256;

/// The handle of the sync thread, which exits after a last sync when this is dropped.
pub(crate) struct FileSyncer(Arc<SyncQueue>);

#[derive(Default)]
struct SyncQueue {
    state: Mutex<SyncState>,
    changed: Condvar,
}

#[derive(Default)]
struct SyncState {
    /// Files and directories with unsynced changes, oldest first.
    pending: Vec<Arc<File>>,
    waiters: Vec<oneshot::Sender<()>>,
    is_urgent: bool,
    is_closed: bool,
    sync_started_at: Option<Instant>,
    /// Permanent: the kernel may have dropped the unwritten pages, so a retry could succeed without
    /// persisting them.
    error: Option<String>,
}

impl FileSyncer {
    pub(super) fn spawn(file_name: String) -> io::Result<Self> {
        let queue = Arc::new(SyncQueue::default());
        let syncer = Self(Arc::clone(&queue));
        thread::Builder::new().name("audit-sync".into()).spawn(move || {
            if let Err(error) = queue.sync_until_closed() {
                tracing::warn!(
                    "cannot sync the audit file {file_name}, so its latest records may be lost, and calls are refused until a restart: {error}"
                );
                let mut state = queue.state.lock();
                *state = SyncState { error: Some(error.to_string()), ..SyncState::default() };
            }
        })?;
        Ok(syncer)
    }

    /// Fails if a record that is written now could not be synced.
    pub(crate) fn check_writable(&self) -> io::Result<()> {
        let state = self.0.state.lock();
        if let Some(error) = &state.error {
            return Err(io::Error::other(format!("a sync failed: {error}")));
        }
        if state.sync_started_at.is_some_and(|start| start.elapsed() > SYNC_TIMEOUT) {
            return Err(io::Error::other(format!("fsync timed out after {SYNC_TIMEOUT:?}")));
        }
        if state.pending.len() >= MAX_PENDING_FILES {
            let message = format!("{MAX_PENDING_FILES} rotated files and directories await a sync");
            return Err(io::Error::new(ErrorKind::WouldBlock, message));
        }
        Ok(())
    }

    /// Schedules a sync of `file` within `SYNC_DELAY`.
    pub(super) fn schedule_sync(&self, file: &Arc<File>) {
        let mut state = self.0.state.lock();
        if !state.pending.last().is_some_and(|last| Arc::ptr_eq(last, file)) {
            state.pending.push(Arc::clone(file));
            self.0.changed.notify_one();
        }
    }

    /// Schedules an immediate sync of `directory`, after the pending files.
    pub(super) fn sync_directory(&self, directory: File) {
        let mut state = self.0.state.lock();
        state.pending.push(Arc::new(directory));
        state.is_urgent = true;
        self.0.changed.notify_one();
    }

    /// Syncs all earlier writes now, and returns whether that succeeded within `SYNC_TIMEOUT`.
    pub(crate) async fn sync_all(&self) -> bool {
        let (sender, receiver) = oneshot::channel();
        {
            let mut state = self.0.state.lock();
            if state.error.is_some() {
                return false;
            }
            state.waiters.push(sender);
            state.is_urgent = true;
            self.0.changed.notify_one();
        }
        matches!(tokio::time::timeout(SYNC_TIMEOUT, receiver).await, Ok(Ok(())))
    }
}

impl Drop for FileSyncer {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.is_closed, state.is_urgent) = (true, true);
        self.0.changed.notify_one();
    }
}

impl SyncQueue {
    /// On an error, the waiters stay queued until the caller has reported it.
    fn sync_until_closed(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        while !(state.is_closed && state.pending.is_empty()) {
            self.changed
                .wait_while(&mut state, |state| state.pending.is_empty() && !state.is_urgent);
            self.changed.wait_while_for(&mut state, |state| !state.is_urgent, SYNC_DELAY);
            let (files, waiter_count) = (std::mem::take(&mut state.pending), state.waiters.len());
            (state.is_urgent, state.sync_started_at) = (state.is_closed, Some(Instant::now()));
            MutexGuard::unlocked(&mut state, || files.iter().try_for_each(|file| sync_file(file)))?;
            state.sync_started_at = None;
            for waiter in state.waiters.drain(..waiter_count) {
                let _ = waiter.send(());
            }
        }
        Ok(())
    }
}

fn sync_file(file: &File) -> io::Result<()> {
    match file.sync_all() {
        // Some file systems do not support syncing a directory.
        Err(error)
            if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported)
                && file.metadata()?.is_dir() =>
        {
            Ok(())
        }
        result => result,
    }
}
