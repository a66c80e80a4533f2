//! Secrets in environment variables: `env://NAME`.

use std::env::{VarError, var};
use std::time::Duration;

use super::{Secret, SecretError, SecretValueError};

/// Long, because the environment of a process does not change.
const TTL: Duration = Duration::from_hours(24);

pub(super) fn read_secret(name: &str) -> Result<Secret, SecretError> {
    let source = match var(name) {
        Ok(value) if !value.is_empty() => return Ok(Secret { value: value.into(), ttl: TTL }),
        Ok(_) => SecretValueError::Empty,
        Err(VarError::NotPresent) => SecretValueError::NotSet,
        // `VarError` is dropped, because its message quotes the value.
        Err(VarError::NotUnicode(_)) => SecretValueError::NotUtf8,
    };
    Err(SecretError::Variable { name: name.to_owned(), source })
}
