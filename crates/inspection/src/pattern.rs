//! A regular expression whose matches are all found in linear time.
//!
//! One search of a DFA is linear, but repeated searches can read the same text again: `a+b|a`
//! reads to the end of `aaa…` for each match. So the forward search runs here, under a budget.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use regex_automata::hybrid::dfa::DFA;
use regex_automata::hybrid::regex::{Cache, Regex};
use regex_automata::nfa::thompson;
use regex_automata::util::pool::{Pool, PoolGuard};
use regex_automata::util::prefilter::Prefilter;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};

const MAX_SOURCE_BYTES: usize = 1024;
const MAX_NFA_BYTES: usize = 256 << 10;
/// The DFA's states are built on demand, in a cache of this size for each direction and thread.
const CACHE_BYTES: usize = 2 << 20;
/// A message that fills the cache more often makes the search build a state for nearly each byte.
const MAX_CACHE_CLEARS: usize = 3;
/// How often the searches of one text may read each of its bytes, on average.
const MAX_READS_PER_BYTE: usize = 16;

type CacheFactory = Box<dyn Fn() -> Cache + Send + Sync>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    #[error("the pattern has {0} bytes, but the limit is {MAX_SOURCE_BYTES}")]
    TooLong(usize),
    #[error("the pattern is not a valid regular expression: {0}")]
    Syntax(String),
    #[error("the pattern matches the empty string")]
    MatchesEmpty,
    #[error("the pattern's only supported word boundaries are `\\b` and `\\B`")]
    UnsupportedBoundary,
    #[error("the pattern compiles to more than {} KiB", MAX_NFA_BYTES >> 10)]
    TooLarge,
}

pub struct Pattern {
    regex: Arc<Regex>,
    /// Finds the literals that every match starts with, if there are any.
    prefilter: Option<Prefilter>,
    caches: Pool<Cache, CacheFactory>,
}

impl Pattern {
    /// Compiles `source`, in the syntax of the `regex` crate. `\d`, `\w` and `\b` are ASCII only.
    pub fn compile(source: &str) -> Result<Self, PatternError> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(PatternError::TooLong(source.len()));
        }
        let source = restrict_classes_to_ascii(source);
        let hir = syntax::parse(&source).map_err(|error| {
            // The other lines of the message repeat the pattern.
            let message = error.to_string();
            let cause = message.lines().last().unwrap_or_default();
            PatternError::Syntax(cause.trim_start_matches("error: ").to_owned())
        })?;
        if hir.properties().minimum_len() == Some(0) {
            return Err(PatternError::MatchesEmpty);
        }
        if hir.properties().look_set().contains_word_unicode() {
            return Err(PatternError::UnsupportedBoundary);
        }
        let dfa_config = DFA::config()
            .cache_capacity(CACHE_BYTES)
            .minimum_cache_clear_count(Some(MAX_CACHE_CLEARS));
        let regex = Regex::builder()
            .thompson(thompson::Config::new().nfa_size_limit(Some(MAX_NFA_BYTES)))
            .dfa(dfa_config)
            .build(&source)
            .map_err(|_| PatternError::TooLarge)?;
        let regex = Arc::new(regex);
        let cache_owner = Arc::clone(&regex);
        let create_cache: CacheFactory = Box::new(move || cache_owner.create_cache());
        let prefilter = Prefilter::from_hir_prefix(MatchKind::LeftmostFirst, &hir);
        Ok(Self { regex, prefilter, caches: Pool::new(create_cache) })
    }

    /// Returns the heap bytes of the compiled pattern, without the caches of its searches.
    pub fn get_memory_usage(&self) -> usize {
        let automata = [self.regex.forward(), self.regex.reverse()];
        automata.map(|dfa| dfa.get_nfa().memory_usage()).iter().sum::<usize>()
            + self.prefilter.as_ref().map_or(0, Prefilter::memory_usage)
    }

    /// Returns a searcher for the strings of one message.
    pub(crate) fn create_searcher(&self) -> PatternSearcher<'_> {
        let mut cache = self.caches.get();
        let (forward, reverse) = cache.as_parts();
        // An earlier message must not use up this one's budget.
        if forward.clear_count() + reverse.clear_count() > 0 {
            self.regex.reset_cache(&mut cache);
        }
        PatternSearcher { pattern: self, cache }
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pattern").finish_non_exhaustive()
    }
}

pub(crate) struct BudgetExceeded;

pub(crate) struct PatternSearcher<'a> {
    pattern: &'a Pattern,
    cache: PoolGuard<'a, Cache, CacheFactory>,
}

impl PatternSearcher<'_> {
    /// Iterates over the non-overlapping matches in `text`. It must not be resumed after an error.
    pub(crate) fn iter_matches(
        &mut self,
        text: &str,
    ) -> impl Iterator<Item = Result<Range<usize>, BudgetExceeded>> {
        let (mut position, mut read_budget) = (0, MAX_READS_PER_BYTE * text.len().max(64));
        std::iter::from_fn(move || {
            let result = self.find_match(text, position, &mut read_budget).transpose()?;
            Some(result.inspect(|range| position = range.end))
        })
    }

    fn find_match(
        &mut self,
        text: &str,
        mut position: usize,
        read_budget: &mut usize,
    ) -> Result<Option<Range<usize>>, BudgetExceeded> {
        if let Some(prefilter) = &self.pattern.prefilter {
            let literal = prefilter.find(text.as_bytes(), (position..text.len()).into());
            let Some(literal) = literal else { return Ok(None) };
            position = literal.start;
        }
        let input = Input::new(text).range(position..);
        let (end, read_count) = self.find_match_end(&input).ok_or(BudgetExceeded)?;
        *read_budget = read_budget.checked_sub(read_count).ok_or(BudgetExceeded)?;
        let Some(end) = end else { return Ok(None) };
        let input = input.range(position..end).anchored(Anchored::Yes);
        let start = self.pattern.regex.reverse().try_search_rev(self.cache.reverse_mut(), &input);
        Ok(Some(start.ok().flatten().ok_or(BudgetExceeded)?.offset()..end))
    }

    /// Returns the end of the first match and the number of bytes read, or `None` if the cache was
    /// cleared too often.
    fn find_match_end(&mut self, input: &Input<'_>) -> Option<(Option<usize>, usize)> {
        let (dfa, cache) = (self.pattern.regex.forward(), self.cache.forward_mut());
        let bytes = input.haystack().get(input.start()..)?;
        let (mut state, mut end) = (dfa.start_state_forward(cache, input).ok()?, None);
        for (index, byte) in bytes.iter().enumerate() {
            state = dfa.next_state(cache, state, *byte).ok()?;
            // The DFA reports a match one byte after its end.
            if state.is_match() {
                end = Some(input.start() + index);
            } else if state.is_dead() {
                return Some((end, index));
            }
        }
        if dfa.next_eoi_state(cache, state).ok()?.is_match() {
            end = Some(input.end());
        }
        Some((end, bytes.len()))
    }
}

/// Rewrites the shorthand classes as in RE2 and JavaScript. A DFA supports no Unicode word
/// boundary, and a Unicode `\w` takes hundreds of states for each repetition.
fn restrict_classes_to_ascii(source: &str) -> String {
    let (mut output, mut characters) = (String::new(), source.chars());
    while let Some(character) = characters.next() {
        let escaped = (character == '\\').then(|| characters.next()).flatten();
        match escaped {
            Some('d') => output.push_str("[0-9]"),
            Some('D') => output.push_str("[^0-9]"),
            Some('w') => output.push_str("[0-9A-Za-z_]"),
            Some('W') => output.push_str("[^0-9A-Za-z_]"),
            Some('b') => output.push_str(r"(?-u:\b)"),
            Some('B') => output.push_str(r"(?-u:\B)"),
            _ => output.extend([character].into_iter().chain(escaped)),
        }
    }
    output
}
