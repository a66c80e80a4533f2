//! API keys that principals enter.

use std::collections::BTreeSet;

use mcpizer_policy_engine::Upstream;
use mcpizer_policy_engine::document::Transport;

use super::credential::{CredentialSecret, NewCredential, compute_destination};
use super::{AccountBinding, ConnectError, InputError, PersonalAccounts};

/// The header size that common servers accept.
const MAX_KEY_BYTES: usize = 8 * 1024;

impl PersonalAccounts {
    /// Stores the key in `input`, to be sent only to the upstreams of `bindings`.
    ///
    /// `bindings` are all the uses that the policy gives one principal of one account.
    pub async fn store_api_key(
        &self,
        bindings: &[AccountBinding<'_>],
        input: &str,
    ) -> Result<(), ConnectError> {
        let binding = bindings.first().filter(|binding| !binding.account.uses_oauth());
        let binding = *binding.ok_or(InputError::KeyNotSupported)?;
        let key = parse_key(input)?;
        bindings.iter().try_for_each(|binding| check_option_injection(key, binding.upstream))?;
        let credential = NewCredential {
            secret: &CredentialSecret::ApiKey(key.to_owned()),
            destinations: bindings.iter().copied().map(compute_destination).collect(),
            scopes: BTreeSet::new(),
        };
        self.store_credential(binding, &credential, || async { Ok(Some(Vec::new())) }).await?;
        Ok(())
    }
}

/// Validates `input`, and returns it without the surrounding whitespace that copying adds.
fn parse_key(input: &str) -> Result<&str, InputError> {
    match input.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}')) {
        "" => Err(InputError::EmptyKey),
        key if key.len() > MAX_KEY_BYTES => Err(InputError::KeyTooLong),
        key if key.bytes().all(|byte| matches!(byte, b' '..=b'~')) => Ok(key),
        _ => Err(InputError::InvalidKeyCharacter),
    }
}

/// Fails if the command of `upstream` could parse `key` as a command-line option.
pub(super) fn check_option_injection(key: &str, upstream: &Upstream) -> Result<(), InputError> {
    match &upstream.transport.value {
        Transport::Stdio(program)
            if key.starts_with('-')
                && program
                    .args
                    .iter()
                    .any(|argument| argument.iter_secret_names().next().is_some()) =>
        {
            Err(InputError::KeyStartsWithHyphen)
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_key_trims_whitespace_and_rejects_invalid_keys() {
        for input in ["lin_key", " lin_key\r\n", "\u{feff}lin_key\u{a0}", "lin_key\u{200b}"] {
            assert_eq!(parse_key(input), Ok("lin_key"), "{input:?}");
        }
        for input in [" \n", "lin\nkey", "lin\0key", "“lin_key”", &"k".repeat(MAX_KEY_BYTES + 1)]
        {
            assert!(parse_key(input).is_err(), "{input:?}");
        }
    }
}
