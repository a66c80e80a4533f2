//! `kind: local`: the user who started the process.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use mcpizer_policy_engine::Principal;

use crate::{AuthenticatedCaller, AuthenticationError, Authenticator, Credential};

/// Authenticates every request as this principal, so it is safe only on stdio.
pub struct LocalAuthenticator(pub Arc<Principal>);

impl Authenticator for LocalAuthenticator {
    fn authenticate<'a>(
        &'a self,
        _: &'a Credential,
    ) -> BoxFuture<'a, Result<AuthenticatedCaller, AuthenticationError>> {
        Box::pin(async { Ok(Arc::clone(&self.0).into()) })
    }
}
