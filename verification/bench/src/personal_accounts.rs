//! 1,000 users, and the authorization server at which each connects a personal account.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use mcpizer_credentials::AccountBinding;
use mcpizer_credentials::oauth::Form;
use mcpizer_credentials::personal::PersonalAccounts;
use mcpizer_credentials::secrets::SecretSources;
use mcpizer_store::Storage;
use mcpizer_store::backends::{GeneratedKey, SqliteStore};
use memchr::memmem;
use serde_json::{Value, json};

/// Small in a debug build, which only checks that the scenarios run.
pub(crate) const USER_COUNT: usize = if cfg!(debug_assertions) { 100 } else { 1000 };

/// Each user's access token for the upstream.
static TOKENS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let hash_index = |user_index: usize| BASE64.encode(digest(&SHA256, &user_index.to_be_bytes()));
    (0..USER_COUNT).map(|user_index| format!("{user_index}.{}", hash_index(user_index))).collect()
});

/// Returns the index of the user who makes `call`. Users call round-robin.
fn identify_caller(call: u64) -> usize {
    usize::try_from(call).unwrap_or_default() % USER_COUNT
}

pub(crate) fn format_subject(user_index: usize) -> String {
    format!("person-{user_index}")
}

/// Returns whether `token` is valid and, if `request` is a call, belongs to its caller.
pub(crate) fn is_authorized(token: &str, request: &[u8]) -> bool {
    let user_index = find_caller(request).or_else(|| token.split('.').next()?.parse().ok());
    user_index
        .and_then(|user_index| TOKENS.get(user_index))
        .is_some_and(|expected| expected == token)
}

/// Returns the index of the user who sent `request`, if it is a call.
pub(crate) fn find_caller(request: &[u8]) -> Option<usize> {
    const TEXT_PREFIX: &str = "hello from call ";
    let call = memmem::find(request, TEXT_PREFIX.as_bytes()).and_then(|start| {
        str::from_utf8(request.get(start + TEXT_PREFIX.len()..)?)
            .ok()?
            .split('"')
            .next()?
            .parse()
            .ok()
    });
    call.map(identify_caller)
}

/// Returns the response at `path` of the authorization server at `address`. An authorization code
/// is a user index.
pub(crate) fn handle_request(path: &str, form: &[u8], address: SocketAddr) -> Option<Value> {
    match path {
        "/.well-known/oauth-authorization-server" => Some(json!({
            "issuer": format!("http://{address}"),
            "authorization_endpoint": format!("http://{address}/authorize"),
            "token_endpoint": format!("http://{address}/token"),
            "code_challenge_methods_supported": ["S256"],
        })),
        "/token" => {
            let token = TOKENS.get(Form::parse(form).get("code")?.parse::<usize>().ok()?)?;
            Some(json!({ "access_token": token, "expires_in": 3600 }))
        }
        _ => None,
    }
}

/// Completes the authorization flow for every user, as the panel does.
pub(crate) async fn connect_accounts(policy: &Path, store: &Path) -> Result<()> {
    let compiled =
        mcpizer_policy_engine::compile_source(std::fs::read(policy)?, "policy.yaml", None);
    let compiled_policy =
        compiled.compiled_policy.context("the generated policy does not compile")?;
    let (account, upstream) = compiled_policy
        .list_personal_uses()
        .pop()
        .context("the generated policy has no personal account")?;
    let key = Box::new(GeneratedKey::for_database(store.into()));
    let accounts = PersonalAccounts::new(
        Storage::new(Arc::new(SqliteStore::new(store.into())), vec![key]),
        Arc::new(SecretSources::new(Arc::default())),
        tokio_util::task::TaskTracker::new(),
    );
    for user_index in 0..USER_COUNT {
        let binding = AccountBinding {
            principal: &format!("bench:{}", format_subject(user_index)),
            account,
            upstream,
        };
        let authorization_url =
            accounts.start_authorization(binding, "http://127.0.0.1/callback").await?;
        let callback_query =
            format!("{}&code={user_index}", authorization_url.query().unwrap_or_default());
        accounts.complete_authorization(binding, &Form::parse(callback_query.as_bytes())).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_authorized_accepts_only_token_of_calling_user() {
        let call = br#"{"text":"hello from call 2007"}"#;
        assert!(is_authorized(&TOKENS[7], call) && is_authorized(&TOKENS[8], b"{}"));
        assert!(!is_authorized(&TOKENS[8], call) && !is_authorized("7.other", b"{}"));
    }
}
