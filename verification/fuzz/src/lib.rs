//! Invariants of each parser for arbitrary input. A target panics when one is violated.
//!
//! A parser that is private to its crate is compiled in from its source file. So the product
//! exports nothing for the sake of these checks, and they link no database or TLS library.

#![expect(
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used,
    reason = "a target reports a violation by panicking"
)]

mod argument_schema;
mod audit_filter;
mod certificate;
mod claims;
mod client_address;
mod destination;
mod env_file;
mod envelope;
mod escaping;
mod framing;
mod headers;
mod inspection;
mod mirrored_headers;
mod openapi;
mod pointer;
mod policy;
mod redaction;
mod request_head;
mod search;
mod uris;
mod word_piece;

pub type Target = fn(&[u8]);

/// Each target has a directory with its name in `seeds/`.
pub const TARGETS: [(&str, Target); 24] = [
    ("argument-schema", argument_schema::check_input),
    ("audit-filter", audit_filter::check_input),
    ("certificate", certificate::check_input),
    ("claims", claims::check_input),
    ("client-address", client_address::check_input),
    ("destination", destination::check_input),
    ("env-file", env_file::check_input),
    ("envelope", envelope::check_input),
    ("escaping", escaping::check_input),
    ("framing", framing::check_input),
    ("headers", headers::check_input),
    ("inspection", inspection::check_input),
    ("mirrored-headers", mirrored_headers::check_input),
    ("openapi-request", openapi::check_arguments),
    ("openapi-spec", openapi::check_spec),
    ("pointer", pointer::check_input),
    ("policy", policy::check_input),
    ("redaction", redaction::check_input),
    ("redirect", uris::check_redirect),
    ("reference", uris::check_reference),
    ("request-head", request_head::check_input),
    ("resource", uris::check_resource),
    ("search", search::check_input),
    ("word-piece", word_piece::check_input),
];

pub fn find_target(name: &str) -> Option<Target> {
    TARGETS.into_iter().find(|(known, _)| *known == name).map(|(_, target)| target)
}

/// Derives a number below `bound` from all input bytes, so that seeds need no header.
fn derive_selector(input: &[u8], bound: usize) -> usize {
    input.iter().map(|byte| usize::from(*byte)).sum::<usize>() % bound
}

/// Splits the input into at most 64 chunks, as a network might.
fn split_into_chunks(input: &[u8]) -> std::slice::Chunks<'_, u8> {
    input.chunks(input.len() / 64 + 1 + derive_selector(input, 23))
}

/// Splits UTF-8 input into its first line and the remainder.
fn split_first_line(input: &[u8]) -> Option<(&str, &str)> {
    str::from_utf8(input).ok()?.split_once('\n')
}
