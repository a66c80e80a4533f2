//! Tracks the client's background tasks, so that a shutdown can cancel them and wait for them.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[derive(Clone, Default)]
pub(crate) struct TaskSupervisor {
    tasks: TaskTracker,
    shutdown: CancellationToken,
}

impl TaskSupervisor {
    /// Spawns a task that is dropped at shutdown.
    pub(crate) fn spawn_cancellable(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.tasks.spawn(self.shutdown.clone().run_until_cancelled_owned(task));
    }

    /// Spawns a task that watches [`Self::shutdown_token`] itself, and that a shutdown waits for.
    pub(crate) fn spawn_graceful(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    pub(crate) fn shutdown_token(&self) -> &CancellationToken {
        &self.shutdown
    }

    /// Cancels every task, and waits until all have ended.
    pub(crate) async fn shut_down(&self) {
        self.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
