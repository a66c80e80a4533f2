//! Searches the outputs of a soak for all of its secrets in one pass.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use mcpizer_test_stores::{MASTER_KEY, PASSWORD};

use crate::delegation::EXCHANGE_SECRET;
use crate::harness::*;

/// The prefix of each token that the mock issuer returns in an exchange.
pub(super) const EXCHANGED_TOKEN_PREFIX: &str = "for.user-";
/// The prefixes of the gateway's tokens and API keys, of exchanged tokens, and of JWTs.
const TOKEN_PREFIXES: [&str; 3] = ["mcpz_", EXCHANGED_TOKEN_PREFIX, "eyJhbGci"];

/// Returns the secrets that `text` contains in any encoding, and the token prefixes in it.
pub(super) fn find_secrets(text: &str) -> BTreeSet<&'static str> {
    static SCANNER: LazyLock<(Vec<&str>, AhoCorasick)> = LazyLock::new(|| {
        let secrets = [
            SECRET,
            ANA.key,
            BO.key,
            ADMIN.key,
            MASTER_KEY,
            PASSWORD,
            redis::PASSWORD,
            EXCHANGE_SECRET,
            WEBHOOK_KEY,
            WEBHOOK_PATH,
        ];
        let encodings = secrets.into_iter().flat_map(|secret| {
            list_encodings(secret).into_iter().map(move |(_, pattern)| (secret, pattern))
        });
        let prefixes = TOKEN_PREFIXES.map(|prefix| (prefix, prefix.to_owned()));
        let (secrets, patterns): (_, Vec<_>) = encodings.chain(prefixes).unzip();
        (secrets, AhoCorasick::new(patterns).unwrap())
    });
    let (secrets, automaton) = &*SCANNER;
    automaton.find_iter(text).map(|found| secrets[found.pattern().as_usize()]).collect()
}
