//! The process-wide `tracing` subscriber.

use std::io::{self, Write};
use std::sync::{Arc, PoisonError, RwLock};

use mcpizer_audit::logging::{LogConfig, LogWriter, create_subscriber};

/// Where log lines currently go. Without a writer they go directly to stderr.
static ACTIVE_WRITER: RwLock<Option<Arc<dyn LogWriter>>> = RwLock::new(None);

/// Installs the global subscriber. Only the first call has an effect.
pub fn install_subscriber(config: LogConfig) {
    let subscriber = create_subscriber(config, Arc::new(ActiveWriter));
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// Sends log lines to `writer` until the returned guard is dropped.
///
/// Returns `None` and changes nothing while another redirection is active.
pub fn redirect_log(writer: Arc<dyn LogWriter>) -> Option<RedirectGuard> {
    let mut active_writer = ACTIVE_WRITER.write().unwrap_or_else(PoisonError::into_inner);
    active_writer.is_none().then(|| {
        *active_writer = Some(writer);
        RedirectGuard(())
    })
}

/// Ends the redirection when dropped.
pub struct RedirectGuard(());

impl Drop for RedirectGuard {
    fn drop(&mut self) {
        *ACTIVE_WRITER.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

struct ActiveWriter;

impl LogWriter for ActiveWriter {
    fn write_line(&self, line: &str) {
        match &*ACTIVE_WRITER.read().unwrap_or_else(PoisonError::into_inner) {
            Some(writer) => writer.write_line(line),
            None => drop(io::stderr().write_all(format!("{line}\n").as_bytes())),
        }
    }
}
