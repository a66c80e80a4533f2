//! Spare file descriptors. Without one, `accept` fails and a client hangs in the listen backlog.

use std::fs::File;
use std::io;

use rustix::io::Errno;

const RESERVE_SIZE: usize = 16;

#[derive(Default)]
pub(super) struct DescriptorReserve(Vec<File>);

impl DescriptorReserve {
    /// Opens as many of the missing descriptors as the process's limit allows. Returns `false` if
    /// the limit is reached.
    pub(super) fn refill(&mut self) -> bool {
        while self.0.len() < RESERVE_SIZE {
            match File::open("/dev/null") {
                Ok(file) => self.0.push(file),
                Err(error) => return !is_exhaustion(&error),
            }
        }
        true
    }

    /// Closes one descriptor. Returns `false` if there is none.
    pub(super) fn release_one(&mut self) -> bool {
        self.0.pop().is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Returns whether `error` means that the process or the system is out of file descriptors.
pub(super) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}
