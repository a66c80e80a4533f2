//! The WordPiece tokenizer: each token is the longest one that continues the word.

#[path = "../../../crates/tool-search/src/word_piece.rs"]
#[expect(dead_code, reason = "the embedding model uses the rest")]
mod tokenizer;

use serde_json::{Value, json};

use crate::split_first_line;
use tokenizer::WordPieceTokenizer;

/// The longest word that tool search passes to the tokenizer, once it is in lowercase.
const MAX_WORD_BYTES: usize = 96;

/// The first line is a word, the second the prefix of a subword, and each further one a token.
pub(crate) fn check_input(input: &[u8]) {
    let Some((word, rest)) = split_first_line(input) else { return };
    let Some((prefix, rest)) = rest.split_once('\n') else { return };
    if word.len() > MAX_WORD_BYTES {
        return;
    }
    let tokens: Vec<_> = rest.split('\n').collect();
    let vocab: Value = tokens.iter().copied().zip(0_usize..).collect();
    let model = json!({"type": "WordPiece", "vocab": vocab, "continuing_subword_prefix": prefix});
    let encode_word = |strips_accents: bool| {
        let settings = json!({"normalizer": {"strip_accents": strips_accents}, "model": model});
        let tokenizer: WordPieceTokenizer = serde_json::from_value(settings).unwrap();
        let token_ids = tokenizer.encode_word(word)?;
        Some(token_ids.into_iter().map(|token_id| tokens[token_id]).collect::<Vec<_>>())
    };
    let (actual, without_accents) = (encode_word(false), encode_word(true));
    assert_eq!(actual, split_greedily(word, prefix, &tokens));
    assert!(actual == without_accents || !word.is_ascii());
}

/// A reference implementation that compares every token at each position.
fn split_greedily<'a>(mut word: &str, prefix: &str, tokens: &[&'a str]) -> Option<Vec<&'a str>> {
    let mut matches = Vec::new();
    while !word.is_empty() {
        let required_prefix = if matches.is_empty() { "" } else { prefix };
        let candidates = tokens.iter().filter_map(|token| {
            let text = token.strip_prefix(required_prefix).filter(|text| !text.is_empty())?;
            Some((*token, word.strip_prefix(text)?))
        });
        let token;
        (token, word) = candidates.max_by_key(|(token, _)| token.len())?;
        matches.push(token);
    }
    Some(matches)
}
