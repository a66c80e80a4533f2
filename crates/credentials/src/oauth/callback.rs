//! The authorization response that a browser carries to a redirect URI (RFC 6749 §4.1.2, RFC 9207).

use super::Form;

/// Why an authorization response has no usable code.
pub enum AuthorizationResponseError<'a> {
    /// `iss` is missing or names another server. The `error` and `code` must both be ignored.
    IssuerMismatch,
    RepeatedParameter(&'static str),
    AccessDenied,
    /// The response has this other `error`.
    ErrorCode(&'a str),
    MissingCode,
}

impl Form {
    /// Returns the `code` of an authorization response, if `issuer` sent it.
    pub fn get_authorization_code(
        &self,
        issuer: &str,
        is_iss_required: bool,
    ) -> Result<&str, AuthorizationResponseError<'_>> {
        let get_parameter = |name| {
            self.get_optional(name).map_err(|_| AuthorizationResponseError::RepeatedParameter(name))
        };
        if get_parameter("iss")?.map_or(is_iss_required, |iss| iss != issuer) {
            return Err(AuthorizationResponseError::IssuerMismatch);
        }
        match get_parameter("error")? {
            None => get_parameter("code")?.ok_or(AuthorizationResponseError::MissingCode),
            Some("access_denied") => Err(AuthorizationResponseError::AccessDenied),
            Some(code) => Err(AuthorizationResponseError::ErrorCode(code)),
        }
    }
}
