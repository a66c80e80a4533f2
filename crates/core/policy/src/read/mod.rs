//! Converts the YAML tree to typed values. Each type declares its structure once, for both the
//! parser and the schema.

mod collections;
mod record;
mod scalars;

use serde_json::{Value as Json, json};

pub use collections::{List, Map, NonEmpty, OneOrMany};
pub(crate) use record::{KeyRule, RecordKey, RecordReader, build_record_schema, record};
pub(crate) use scalars::{keywords, read_text, text};

use crate::diagnostic::{Diagnostic, DiagnosticCode};
use crate::formatting::Quoted;
use crate::location::{DocumentKind, PointerSegment, SourceLocation, Spanned};
use crate::report::DiagnosticCollector;
use crate::yaml::{self, NodeKind, ScalarType, YamlNode, YamlValue};

/// The estimated memory of a value, apart from its text and its slot in a list: its location, and
/// the allocator's overhead.
const BYTES_PER_VALUE: usize = 40;

/// The schema's `$defs`.
pub(crate) type SchemaDefinitions = serde_json::Map<String, Json>;

/// A type that can be read from YAML. Its default is the placeholder for an invalid value.
pub(crate) trait FromYaml: Default {
    /// Whether a record may omit a key of this type without declaring a default.
    const OPTIONAL: bool = false;

    /// Reads a value, reporting errors and recovering from them where possible.
    fn read(input: ReadContext<'_>) -> Self;

    /// Returns the JSON schema of the values that [`FromYaml::read`] accepts.
    fn build_schema(definitions: &mut SchemaDefinitions) -> Json;

    /// Attaches a location to the default value of an omitted key.
    fn with_default_location(self, _location: impl FnOnce() -> SourceLocation) -> Self {
        self
    }
}

/// Parses a file. Returns `None` if it is not valid YAML.
pub(crate) fn read_file<T: FromYaml>(
    source: &[u8],
    file: DocumentKind,
    report: &mut DiagnosticCollector,
) -> Option<T> {
    let tree = yaml::parse(source, file, report)?;
    let node = tree.get_root();
    Some(T::read(ReadContext { node, location: SourceLocation::new_root(file, node.span), report }))
}

/// A node to read, with its location and the diagnostic collector.
pub(crate) struct ReadContext<'a> {
    pub(crate) node: YamlNode<'a>,
    pub(crate) location: SourceLocation,
    pub(crate) report: &'a mut DiagnosticCollector,
}

impl ReadContext<'_> {
    pub(crate) fn enter_child<'c>(
        &'c mut self,
        segment: PointerSegment<'_>,
        mut node: YamlNode<'c>,
    ) -> ReadContext<'c> {
        let bytes = BYTES_PER_VALUE + node.as_text().map_or(0, str::len);
        if self.report.budget.reserve_retained(bytes).is_err() {
            node.value = YamlValue::Null;
        }
        ReadContext {
            node,
            location: self.location.new_child(segment, node.span),
            report: self.report,
        }
    }

    /// Returns the text that `write` produces from the value, which must be at most its JSON.
    pub(crate) fn convert_to_json(&mut self, write: impl FnOnce(&mut String)) -> String {
        let length = yaml::estimate_json_length(&self.node.value);
        if !self.report.try_reserve(length) {
            return String::new();
        }
        let mut json = String::with_capacity(length);
        write(&mut json);
        json
    }

    /// Returns the value as compact JSON.
    pub(crate) fn read_json(mut self) -> String {
        let value = self.node.value;
        self.convert_to_json(|json| yaml::write_json(&value, json))
    }

    /// Reports that the value does not match `expected`, and returns the placeholder.
    pub(crate) fn report_mismatch<T: Default>(self, expected: &str) -> T {
        self.report.add_diagnostic(self.build_mismatch_diagnostic(expected));
        T::default()
    }

    /// Like [`Self::report_mismatch`], with a hint if a number or boolean is quoted.
    pub(crate) fn report_scalar_mismatch<T: Default>(self, expected: &str) -> T {
        let mut diagnostic = self.build_mismatch_diagnostic(expected);
        if let YamlValue::Scalar(ScalarType::String, text) = &self.node.value
            && matches!(
                NodeKind::from_plain_scalar(text),
                NodeKind::Number | NodeKind::True | NodeKind::False
            )
        {
            diagnostic = diagnostic.with_hint("remove the quotes");
        }
        self.report.add_diagnostic(diagnostic);
        T::default()
    }

    pub(crate) fn build_mismatch_diagnostic(&self, expected: &str) -> Diagnostic {
        let label = self.location.format_label();
        let mut diagnostic = Diagnostic::new(DiagnosticCode::SchemaViolation, &self.location, "");
        let actual = match &self.node.value {
            YamlValue::Null => {
                diagnostic.message = format!("{label} has no value, and must be {expected}");
                return diagnostic;
            }
            YamlValue::List(items) if items.is_empty() => "an empty list".to_owned(),
            YamlValue::List(_) => "a list".to_owned(),
            YamlValue::Map(_) => "a mapping".to_owned(),
            YamlValue::Scalar(..) if diagnostic.may_show_secret() => "this text".to_owned(),
            YamlValue::Scalar(ScalarType::String, "") => "an empty string".to_owned(),
            YamlValue::Scalar(ScalarType::String, text) => format!("the string {}", Quoted(text)),
            YamlValue::Scalar(_, text) => Quoted(text).to_string(),
        };
        diagnostic.message = format!("{label} must be {expected}, not {actual}");
        diagnostic
    }
}

impl<T: FromYaml> FromYaml for Spanned<T> {
    fn read(input: ReadContext<'_>) -> Self {
        Self { location: input.location.clone(), value: T::read(input) }
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        T::build_schema(definitions)
    }

    fn with_default_location(self, location: impl FnOnce() -> SourceLocation) -> Self {
        Self { value: self.value, location: location() }
    }
}

impl<T: FromYaml> FromYaml for Option<T> {
    const OPTIONAL: bool = true;

    fn read(input: ReadContext<'_>) -> Self {
        Some(T::read(input))
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        T::build_schema(definitions)
    }
}

/// Keeps a large or rarely used value out of its record.
impl<T: FromYaml> FromYaml for Box<T> {
    fn read(input: ReadContext<'_>) -> Self {
        if input.report.try_reserve(size_of::<T>()) {
            Self::new(T::read(input))
        } else {
            Self::default()
        }
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        T::build_schema(definitions)
    }
}

/// Adds `schema` to `$defs` under `name`, and returns a `$ref` to it.
pub(crate) fn define_schema(definitions: &mut SchemaDefinitions, name: &str, schema: Json) -> Json {
    definitions.insert(name.to_owned(), schema);
    json!({ "$ref": format!("#/$defs/{name}") })
}

/// Implements `FromYaml` for a type by reading a record and converting it with `From`.
macro_rules! read_as {
    ($name:ty, $record:ty) => {
        impl $crate::read::FromYaml for $name {
            fn read(input: $crate::read::ReadContext<'_>) -> Self {
                <$record as $crate::read::FromYaml>::read(input).into()
            }

            fn build_schema(
                definitions: &mut $crate::read::SchemaDefinitions,
            ) -> serde_json::Value {
                <$record as $crate::read::FromYaml>::build_schema(definitions)
            }
        }

        impl Default for $name {
            fn default() -> Self {
                <$record>::default().into()
            }
        }
    };
}
pub(crate) use read_as;
