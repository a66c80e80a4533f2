//! YAML 1.2 as a tree of JSON values with spans.

mod number;
mod parse;
mod text;
mod tree;
mod write;

pub(crate) use number::to_json_number;
pub(crate) use parse::{MAX_DEPTH, parse};
pub use text::MAX_BYTES;
pub(crate) use tree::{NodeKind, YamlEntries, YamlItems, YamlTree};
pub(crate) use write::{estimate_json_length, write_entries, write_json, write_json_object};
pub use write::{is_yaml_keyword, quote_yaml};

use crate::location::{DocumentKind, SourceSpan};
use crate::report::{DiagnosticCollector, ParseOutput};

/// Returns the document in `source` as JSON, with aliases and merge keys expanded, or `None` if it
/// has a syntax error.
pub fn convert_yaml_to_json(source: &str) -> Option<String> {
    let output = read_yaml_as_json(source.as_bytes());
    if output.has_errors() { None } else { output.document }
}

/// As [`convert_yaml_to_json`], with the diagnostics. The JSON is also returned after an error that
/// the parser recovers from, such as a duplicate key.
pub fn read_yaml_as_json(source: &[u8]) -> ParseOutput<Option<String>> {
    let mut report = DiagnosticCollector::default();
    let json = parse(source, DocumentKind::Policy, &mut report).map(|tree| {
        let mut json = String::new();
        write_json(&tree.get_root().value, &mut json);
        json
    });
    report.into_parsed(json)
}

/// A decoded node of a [`YamlTree`]. An alias decodes to the node of its anchor.
#[derive(Clone, Copy)]
pub(crate) struct YamlNode<'t> {
    pub(crate) value: YamlValue<'t>,
    pub(crate) span: SourceSpan,
}

#[derive(Clone, Copy)]
pub(crate) enum YamlValue<'t> {
    Null,
    /// The resolved type and the source text.
    Scalar(ScalarType, &'t str),
    List(YamlItems<'t>),
    Map(YamlEntries<'t>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScalarType {
    String,
    Number,
    Boolean(bool),
}

#[derive(Clone, Copy)]
pub(crate) struct MappingEntry<'t> {
    pub(crate) key: &'t str,
    pub(crate) key_span: SourceSpan,
    pub(crate) node: YamlNode<'t>,
}

impl NodeKind {
    /// Resolves an unquoted scalar by the core schema (YAML 1.2.2, section 10.3.2).
    pub(crate) fn from_plain_scalar(text: &str) -> Self {
        match text {
            "" | "~" | "null" | "Null" | "NULL" => Self::Null,
            "true" | "True" | "TRUE" => Self::True,
            "false" | "False" | "FALSE" => Self::False,
            text if to_json_number(text).is_some() => Self::Number,
            _ => Self::String,
        }
    }
}

impl<'t> YamlNode<'t> {
    /// Returns the source text of a scalar.
    pub(crate) fn as_text(&self) -> Option<&'t str> {
        match self.value {
            YamlValue::Scalar(_, text) => Some(text),
            _ => None,
        }
    }
}
