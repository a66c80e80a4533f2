//! Finds any of thousands of access tokens, at a cost that is independent of their count.
//!
//! Each pattern of a token has a 15-byte fingerprint, whose eight 8-byte windows are indexed.
//! Wherever the fingerprint occurs in a text, one of them equals an aligned 8-byte chunk of that
//! text.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use secrecy::{ExposeSecret, SecretString};

use super::pattern::EncodedPattern;

const CHUNK_BYTES: usize = 8;
const FINGERPRINT_BYTES: usize = 2 * CHUNK_BYTES - 1;
/// At this count, the older half is evicted.
pub(super) const MAX_TOKENS: u16 = 8192;

#[derive(Default)]
pub(super) struct TokenIndex {
    /// The oldest is first.
    tokens: Vec<SecretString>,
    /// Each window with the index of a token that has it. A token has about 70 entries, so an entry
    /// owns no allocation.
    windows: HashTable<([u8; CHUNK_BYTES], u16)>,
    hasher: RandomState,
    /// The length of the shortest pattern that was ever indexed.
    min_length: Option<usize>,
}

impl TokenIndex {
    pub(super) fn insert(&mut self, token: &str) {
        if self.find_candidates(token).any(|candidate| candidate == token) {
            return;
        }
        let mut index = u16::try_from(self.tokens.len()).unwrap_or(MAX_TOKENS);
        if index == MAX_TOKENS {
            self.evict_older_half();
            index /= 2;
        }
        self.tokens.push(token.into());
        let patterns = EncodedPattern::derive_from_secret(token);
        self.min_length =
            patterns.iter().map(EncodedPattern::get_length).chain(self.min_length).min();
        let fingerprints =
            patterns.iter().filter_map(|pattern| pattern.get_fingerprint(FINGERPRINT_BYTES));
        let windows: BTreeSet<_> = fingerprints.flat_map(<[u8]>::array_windows).collect();
        for &window in windows {
            let hash = hash_window(&self.hasher, window);
            self.windows.insert_unique(hash, (window, index), |(window, _)| {
                hash_window(&self.hasher, *window)
            });
        }
    }

    fn evict_older_half(&mut self) {
        let evicted_count = MAX_TOKENS / 2;
        self.tokens.drain(..usize::from(evicted_count));
        self.windows.retain(|(_, index)| {
            index.checked_sub(evicted_count).map(|new_index| *index = new_index).is_some()
        });
    }

    /// Returns the tokens that `text` may contain, each once.
    pub(super) fn find_candidates(&self, text: &str) -> impl Iterator<Item = &str> {
        let mut indexes = BTreeSet::new();
        if self.min_length.is_some_and(|min_length| text.len() >= min_length) {
            for chunk in text.as_bytes().as_chunks::<CHUNK_BYTES>().0 {
                let hash = hash_window(&self.hasher, *chunk);
                let entries = self.windows.iter_hash(hash).filter(|(window, _)| window == chunk);
                indexes.extend(entries.map(|(_, index)| usize::from(*index)));
            }
        }
        let tokens = indexes.into_iter().filter_map(|index| self.tokens.get(index));
        tokens.map(ExposeSecret::expose_secret)
    }
}

fn hash_window(hasher: &RandomState, window: [u8; CHUNK_BYTES]) -> u64 {
    hasher.hash_one(u64::from_ne_bytes(window))
}
