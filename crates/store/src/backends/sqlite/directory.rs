//! The directory of a SQLite database and its key file.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

/// Creates the missing parent directories of `file` with mode 0700, syncs them, and returns the
/// innermost.
pub(super) fn create_parent_directories(file: &Path) -> io::Result<&Path> {
    let directory = file.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let missing_count = directory.ancestors().take_while(|directory| !directory.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    for parent in directory.ancestors().skip(1).take(missing_count) {
        sync_directory(parent);
    }
    Ok(directory)
}

/// Syncs `directory`. Errors are ignored, as in SQLite, because some file systems cannot sync a
/// directory.
pub(super) fn sync_directory(directory: &Path) {
    drop(File::open(directory).and_then(|directory| directory.sync_all()));
}
