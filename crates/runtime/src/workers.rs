//! The async runtimes of the process: the main one, and for HTTP one more for each further core.
//!
//! Each has one worker thread, so a connection stays on one thread with its timers and its upstream
//! HTTP/1.1 connections. With work stealing, calls would move between the cores' caches and share
//! one timer lock. A task that calls share, such as a stdio server's, runs where it was started.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::available_parallelism;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::runtime::{Builder, Handle, Runtime};

/// Calls pass each stage in batches, and a larger batch does not fit a core's cache.
const CALLS_PER_BATCH: usize = 64;
/// Enough for a batch to finish before the runtime polls for I/O again.
const POLLS_PER_BATCH: u32 = 512;
/// A runtime holds four descriptors, so the runtimes take at most a sixteenth of the limit.
const DESCRIPTOR_LIMIT_PER_RUNTIME: u64 = 64;
/// A DNS lookup cannot be cancelled, so the shutdown does not wait for it.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(100);

fn count_cores() -> usize {
    available_parallelism().map_or(1, NonZeroUsize::get)
}

pub(crate) fn build_runtime() -> io::Result<Runtime> {
    // With a second core, a worker thread keeps serving while the main thread is busy.
    let mut builder = if count_cores() == 1 {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    builder.max_io_events_per_tick(CALLS_PER_BATCH).event_interval(POLLS_PER_BATCH);
    builder.worker_threads(1).enable_all().build()
}

/// Owns the runtimes other than the main one, whose tasks must outlive the listener.
#[derive(Default)]
pub struct WorkerRuntimes(Mutex<Vec<Runtime>>);

impl WorkerRuntimes {
    /// Returns a pool of the current runtime and a new one for each further core, as far as the limit
    /// on descriptors allows.
    pub fn start_pool(&self) -> io::Result<WorkerPool> {
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_count = usize::try_from(descriptor_limit / DESCRIPTOR_LIMIT_PER_RUNTIME);
        let mut pool = WorkerPool::from_current_runtime();
        for _ in 1..count_cores().min(max_count.unwrap_or(usize::MAX)) {
            let runtime = build_runtime()?;
            pool.0.push(Arc::new(runtime.handle().clone()));
            self.0.lock().push(runtime);
        }
        Ok(pool)
    }

    /// Drops the tasks of these runtimes and of `main_runtime`.
    pub(crate) fn shut_down_runtimes(&self, main_runtime: Runtime) {
        for runtime in std::mem::take(&mut *self.0.lock()).into_iter().chain([main_runtime]) {
            runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
        }
    }
}

/// The runtimes among which a listener distributes its connections.
pub struct WorkerPool(Vec<WorkerLease>);

/// Counts as one connection of its runtime until it is dropped.
pub type WorkerLease = Arc<Handle>;

impl WorkerPool {
    pub fn from_current_runtime() -> Self {
        Self(vec![Arc::new(Handle::current())])
    }

    /// Leases the runtime with the fewest leases. The first wins a tie, so that a lone caller
    /// shares its thread with the tasks that were started before it.
    pub fn lease_worker(&self) -> WorkerLease {
        let worker = self.0.iter().min_by_key(|worker| Arc::strong_count(worker));
        worker.map_or_else(|| Arc::new(Handle::current()), Arc::clone)
    }

    pub fn spawn_on_each<F: Future<Output = ()> + Send + 'static>(&self, build_task: fn() -> F) {
        for worker in &self.0 {
            worker.spawn(build_task());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_goes_to_the_runtime_with_the_fewest_leases() {
        let runtimes = [(); 2].map(|()| build_runtime().unwrap());
        let [first_id, second_id] = runtimes.each_ref().map(|runtime| runtime.handle().id());
        let pool =
            WorkerPool(runtimes.iter().map(|runtime| runtime.handle().clone().into()).collect());
        let mut leases = Vec::from([(); 4].map(|()| pool.lease_worker()));
        let ids: Vec<_> = leases.iter().map(|lease| lease.id()).collect();
        assert_eq!(ids, [first_id, second_id, first_id, second_id]);

        leases.retain(|lease| lease.id() == first_id);
        let ids = [(); 3].map(|()| pool.lease_worker()).map(|lease| lease.id());
        assert_eq!(ids, [second_id, second_id, first_id]);
    }
}
