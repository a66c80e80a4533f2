//! The JSON-RPC envelope: single-pass parsing, and encoding by concatenation.

use std::sync::Arc;

use serde::de::IgnoredAny;

use crate::json::{JsonScanner, eq_ignore_case, push_quoted, unquote_string};
use crate::{Object, RpcError};

/// A request id as JSON text, so that it is echoed with its original digits. Clones share the text,
/// which a client can make as large as its request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Id(Arc<str>);

impl Id {
    /// Parses an id. Returns `None` unless `json` is a string or an integer.
    pub fn from_json(json: &str) -> Option<Self> {
        let is_integer =
            strip_zero_fraction(json).bytes().all(|byte| matches!(byte, b'-' | b'0'..=b'9'));
        (is_integer || json.starts_with('"')).then(|| Self(json.into()))
    }

    pub fn from_text(text: &str) -> Self {
        Self(crate::json::quote_string(text).into())
    }

    pub fn as_json(&self) -> &str {
        &self.0
    }

    /// Returns the numeric value of an id that the gateway generated. Some peers echo it as a
    /// string, which SDK clients accept.
    pub fn to_number(&self) -> Option<u64> {
        strip_zero_fraction(self.0.trim_matches('"')).parse().ok()
    }
}

/// Strips a trailing `.0`, which a language with a single number type may add to an integer.
fn strip_zero_fraction(number: &str) -> &str {
    number.strip_suffix(".0").unwrap_or(number)
}

impl From<u64> for Id {
    fn from(number: u64) -> Self {
        Self(itoa::Buffer::new().format(number).into())
    }
}

/// The result or error of a request.
pub type RpcOutcome = Result<Object, RpcError>;

/// Returns the number of bytes that `outcome` keeps in memory.
pub fn count_retained_bytes(outcome: &RpcOutcome) -> usize {
    outcome.as_ref().unwrap_or_else(|error| &error.0).count_retained_bytes()
}

/// One JSON-RPC message.
#[derive(Debug)]
pub enum Message {
    Request {
        id: Id,
        method: String,
        params: Object,
    },
    Notification {
        method: String,
        params: Object,
    },
    /// An error has no id when its request could not be read.
    Response {
        id: Option<Id>,
        outcome: RpcOutcome,
    },
}

/// An invalid message, with the id for its error response.
#[derive(Debug)]
pub struct MalformedMessage {
    pub id: Option<Id>,
    pub error: RpcError,
    pub text: Arc<String>,
}

impl Message {
    /// Parses a client's message. Keys that are duplicated or differ only in case are rejected.
    pub fn from_client(text: String) -> Result<Self, MalformedMessage> {
        Self::parse(text, true)
    }

    /// Parses an upstream's message, as leniently as the official clients do.
    pub fn from_upstream(text: String) -> Result<Self, MalformedMessage> {
        Self::parse(text, false)
    }

    fn parse(text: String, is_strict: bool) -> Result<Self, MalformedMessage> {
        let source = Arc::new(text);
        let envelope =
            MessageEnvelope::parse(&source).ok_or_else(|| diagnose_malformed(&source))?;
        let id = envelope.id.and_then(Id::from_json);
        let build_invalid_error = |reason| MalformedMessage {
            id: id.clone(),
            error: RpcError::invalid_request(reason),
            text: Arc::clone(&source),
        };
        if is_strict && envelope.is_ambiguous {
            return Err(build_invalid_error(
                "The message has a duplicate key, or a JSON-RPC key in the wrong letter case",
            ));
        }
        if envelope.version.and_then(unquote_string).as_deref() != Some("2.0") {
            return Err(build_invalid_error(r#"The message requires "jsonrpc": "2.0""#));
        }
        match (envelope.method, envelope.result, envelope.error) {
            (Some(method), None, None) => {
                let method = unquote_string(method)
                    .ok_or_else(|| build_invalid_error("`method` must be a string"))?
                    .into_owned();
                if envelope.id.is_some() && id.is_none() {
                    return Err(build_invalid_error("`id` must be a string or an integer"));
                }
                let params = envelope.params.unwrap_or_default();
                Ok(match id {
                    Some(id) => Self::Request { id, method, params },
                    None => Self::Notification { method, params },
                })
            }
            (None, Some(result), None) if id.is_some() => {
                Ok(Self::Response { id, outcome: Ok(result) })
            }
            (None, None, Some(error)) => Ok(Self::Response { id, outcome: Err(RpcError(error)) }),
            _ => Err(build_invalid_error(
                "The message requires exactly one of `method`, `result` and `error`",
            )),
        }
    }
}

/// Builds the error for `text`, which is either invalid JSON or not a JSON-RPC message.
fn diagnose_malformed(text: &Arc<String>) -> MalformedMessage {
    if let Err(error) = serde_json::from_str::<IgnoredAny>(text) {
        return MalformedMessage {
            id: None,
            error: RpcError::new(RpcError::PARSE, &format!("Parse error: {error}")),
            text: Arc::clone(text),
        };
    }
    let id = Object::parse(text.as_str()).and_then(|message| Id::from_json(message.get("id")?));
    let message =
        "A message and its `params`, `result` and `error` must be objects of at most 65,536 keys";
    MalformedMessage { id, error: RpcError::invalid_request(message), text: Arc::clone(text) }
}

/// Returns the messages of a batch, or `None` if `text` is not a JSON array.
pub fn split_batch(text: &str) -> Option<Vec<&str>> {
    text.trim_ascii_start().starts_with('[').then(|| crate::json::split_items(text))?
}

/// Encodes a request.
pub fn encode_request(id: &Id, method: &str, params: &Object) -> String {
    encode_call(Some(id), method, params)
}

/// Encodes a notification.
pub fn encode_notification(method: &str, params: &Object) -> String {
    encode_call(None, method, params)
}

fn encode_call(id: Option<&Id>, method: &str, params: &Object) -> String {
    let mut output = start_envelope(id.map(Id::as_json), method.len() + params.estimate_len());
    output.push_str(r#""method":"#);
    push_quoted(&mut output, method);
    if !params.is_empty() {
        output.push_str(r#","params":"#);
        params.write_json(&mut output);
    }
    output.push('}');
    output
}

/// Encodes a response.
pub fn encode_response(id: Option<&Id>, outcome: &RpcOutcome) -> String {
    let (key, body) = match outcome {
        Ok(result) => (r#""result":"#, result),
        Err(error) => (r#""error":"#, &error.0),
    };
    let mut output = start_envelope(Some(id.map_or("null", Id::as_json)), body.estimate_len());
    output.push_str(key);
    body.write_json(&mut output);
    output.push('}');
    output
}

fn start_envelope(id: Option<&str>, content_length: usize) -> String {
    let mut output = String::with_capacity(content_length + id.map_or(0, str::len) + 64);
    output.push_str(r#"{"jsonrpc":"2.0","#);
    if let Some(id) = id {
        output.push_str(r#""id":"#);
        output.push_str(id);
        output.push(',');
    }
    output
}

/// The top level of a message. Its objects are split in the same pass that validates them.
#[derive(Default)]
struct MessageEnvelope<'a> {
    version: Option<&'a str>,
    id: Option<&'a str>,
    method: Option<&'a str>,
    params: Option<Object>,
    result: Option<Object>,
    error: Option<Object>,
    is_ambiguous: bool,
}

impl<'a> MessageEnvelope<'a> {
    fn parse(source: &'a Arc<String>) -> Option<Self> {
        const KEYS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
        let (mut envelope, mut seen) = (Self::default(), [false; KEYS.len()]);
        let mut scanner = JsonScanner::new(source, 0..source.len());
        let parse_object_or_null = |scanner: &mut JsonScanner<'_>| match scanner.peek_byte()? {
            b'n' => scanner.scan_value().map(|_| None),
            _ => Object::from_scanner(source, scanner).map(Some),
        };
        scanner.scan_object(|scanner, key| {
            let key = key.decode_text(source)?;
            match KEYS.iter().zip(&mut seen).find(|(envelope_key, _)| **envelope_key == key) {
                Some((_, seen)) => envelope.is_ambiguous |= std::mem::replace(seen, true),
                None => {
                    envelope.is_ambiguous |=
                        KEYS.iter().any(|envelope_key| eq_ignore_case(envelope_key, &key));
                }
            }
            match &*key {
                "jsonrpc" => envelope.version = source.get(scanner.scan_value()?),
                "id" => envelope.id = source.get(scanner.scan_value()?),
                "method" => envelope.method = source.get(scanner.scan_value()?),
                "params" => envelope.params = parse_object_or_null(scanner)?,
                "result" => envelope.result = parse_object_or_null(scanner)?,
                "error" => envelope.error = parse_object_or_null(scanner)?,
                _ => _ = scanner.scan_value()?,
            }
            Some(())
        })?;
        scanner.expect_end().map(|()| envelope)
    }
}
