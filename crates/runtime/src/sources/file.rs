//! Reads a local file.

use std::fs::File;
use std::io::{self, Read as _};
use std::path::Path;

use mcpizer_memory::read_usable_bytes;
use mcpizer_policy_engine::document::MAX_BYTES;

use super::ReadError;

/// A larger file is read only if it fits in the available memory.
const MAX_UNCHECKED_BYTES: usize = 1 << 20;

/// Reads at most one byte more than the size limit, so that the parser can reject the file.
pub fn read_file(path: &Path) -> Result<Vec<u8>, ReadError> {
    read_bounded(path).map_err(|error| build_read_error(path, error))
}

/// As [`read_file`], on a blocking thread.
pub(super) async fn read_file_async(path: &Path) -> Result<Vec<u8>, ReadError> {
    let owned = path.to_owned();
    let reading = tokio::task::spawn_blocking(move || read_file(&owned));
    reading.await.map_err(|error| build_read_error(path, error.into()))?
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let limit = MAX_BYTES + 1;
    let expected =
        usize::try_from(file.metadata()?.len()).map_or(limit, |length| length.min(limit));
    if expected > MAX_UNCHECKED_BYTES && expected > read_usable_bytes() {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(expected)?;
    file.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn build_read_error(path: &Path, error: io::Error) -> ReadError {
    ReadError { origin: path.display().to_string(), source: error.into() }
}
