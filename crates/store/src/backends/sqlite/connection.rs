//! One lazily opened connection, whose operations run on the blocking thread pool.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rusqlite::Connection;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::spawn_blocking;

use super::file;
use crate::StoreError;
use crate::backends::BackendResult;

/// A connection that is opened on first use, and reopened after any error. Clones share it.
#[derive(Clone)]
pub(super) struct SharedConnection {
    /// `None` for an in-memory database.
    pub(super) path: Option<PathBuf>,
    slot: Arc<Mutex<Option<Connection>>>,
}

/// The exclusive use of a [`SharedConnection`], for one operation.
pub(super) struct ConnectionGuard {
    path: Option<PathBuf>,
    slot: OwnedMutexGuard<Option<Connection>>,
}

impl SharedConnection {
    pub(super) fn new(path: Option<PathBuf>) -> Self {
        Self { path, slot: Arc::default() }
    }

    pub(super) async fn lock(&self) -> ConnectionGuard {
        ConnectionGuard { slot: Arc::clone(&self.slot).lock_owned().await, path: self.path.clone() }
    }

    pub(super) async fn run_blocking<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Connection) -> BackendResult<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.lock().await.run_blocking(operation).await
    }
}

impl fmt::Display for SharedConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sqlite:{}", self.path.as_deref().unwrap_or(Path::new(":memory:")).display())
    }
}

impl ConnectionGuard {
    /// Runs `operation` on the blocking thread pool, since it may wait for the disk or another
    /// process's lock.
    pub(super) async fn run_blocking<T: Send + 'static>(
        self,
        operation: impl FnOnce(&mut Connection) -> BackendResult<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let Self { path, mut slot } = self;
        let result = spawn_blocking(move || -> BackendResult<T> {
            let mut connection = match (slot.take(), path) {
                (Some(connection), _) => connection,
                (None, Some(path)) => file::open_database(&path)?,
                (None, None) => file::open_in_memory()?,
            };
            let value = operation(&mut connection)?;
            *slot = Some(connection);
            Ok(value)
        });
        (result.await.unwrap_or_else(|error| Err(error.into()))).map_err(StoreError::from_backend)
    }
}
