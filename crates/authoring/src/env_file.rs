//! Reads an `envFile`.

mod syntax;

use std::path::Path;

use mcpizer_policy::Quoted;
use mcpizer_runtime::sources::read_file;

use crate::template::ImportError;
use syntax::parse_variables;

const MAX_ENV_FILE_BYTES: usize = 256 << 10;

pub(crate) fn read_env_file(path: &Path) -> Result<Vec<(String, String)>, ImportError> {
    let name = format!("`envFile` {}", Quoted(&path.to_string_lossy()));
    let bytes = read_file(path).map_err(|error| {
        ImportError::Invalid(format!(
            "{name} cannot be read: {}",
            std::error::Error::source(&error).map_or_default(ToString::to_string)
        ))
    })?;
    let text = String::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_ENV_FILE_BYTES);
    let text = text.ok_or_else(|| {
        ImportError::Invalid(format!("{name} is not UTF-8 text of at most 256 KiB"))
    })?;
    parse_variables(&text)
        .map_err(|line| ImportError::Invalid(format!("{name} has no `NAME=value` on line {line}")))
}
