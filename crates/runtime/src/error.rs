//! The error of a failed startup, check or administrative operation.

use std::error::Error;
use std::fmt::Display;

use serde::Serialize;

/// An error with a stable code, an optional hint and its source. It serializes as `--json` prints it.
///
/// The message and the hint may quote user input, so escape them before printing.
#[derive(Debug, Serialize, thiserror::Error)]
#[error("{message}")]
#[must_use]
pub struct RuntimeError {
    code: ErrorCode,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
    #[serde(skip)]
    source: Option<Box<dyn Error + Send + Sync>>,
}

/// The `code` of an error in `--json` output. Scripts depend on these spellings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    AccountNotConnected,
    AuditUnavailable,
    CannotListen,
    CannotPublish,
    CannotStart,
    CannotWrite,
    CatalogDrift,
    ClientUnusable,
    CredentialUnavailable,
    FileExists,
    InputFailed,
    InsufficientMemory,
    Interrupted,
    InvalidConfiguration,
    IssuerUnavailable,
    IssuerUnusable,
    LoginUnusable,
    MasterKeyUnusable,
    NotConfigured,
    NotFound,
    NothingPublished,
    OutputFailed,
    SearchModelUnusable,
    StoreNotEmpty,
    StoreUnavailable,
    UnreadableFile,
    UnreadableSource,
    UnwritableFile,
    UpstreamUnavailable,
    Usage,
    UsageUnknown,
    /// The authenticator's own code for a rejected credential.
    #[serde(untagged)]
    Authentication(&'static str),
}

impl RuntimeError {
    pub fn new(code: ErrorCode, message: impl Display) -> Self {
        Self { code, message: message.to_string(), hint: None, source: None }
    }

    /// Returns an error for an invalid flag or an invalid combination of flags.
    pub fn new_usage_error(message: impl Display) -> Self {
        Self::new(ErrorCode::Usage, message)
    }

    /// Returns an error with the message of `source`.
    pub fn from_source(code: ErrorCode, source: impl Error + Send + Sync + 'static) -> Self {
        Self::new(code, &source).with_source(source)
    }

    pub fn with_source(self, source: impl Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Box::new(source)), ..self }
    }

    pub fn with_hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    pub fn code(&self) -> ErrorCode {
        self.code
    }

    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn codes_serialize_as_snake_case_strings() {
        let codes = [ErrorCode::NothingPublished, ErrorCode::Authentication("credential_invalid")];
        assert_eq!(json!(codes), json!(["nothing_published", "credential_invalid"]));
    }
}
