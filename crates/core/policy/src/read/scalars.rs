//! Strings, numbers, booleans and keywords.

use serde_json::{Value as Json, json};

use super::{FromYaml, ReadContext, SchemaDefinitions};
use crate::yaml::{ScalarType, YamlValue, to_json_number};

/// Reads any scalar as its source text: `8080` equals `"8080"`, and `1.0` differs from `1`.
impl FromYaml for String {
    fn read(input: ReadContext<'_>) -> Self {
        match input.node.as_text() {
            Some(text) => text.to_owned(),
            None => input.report_mismatch("a string"),
        }
    }

    fn build_schema(_: &mut SchemaDefinitions) -> Json {
        json!({ "type": ["string", "number", "boolean"] })
    }
}

impl FromYaml for bool {
    fn read(input: ReadContext<'_>) -> Self {
        match input.node.value {
            YamlValue::Scalar(ScalarType::Boolean(boolean), _) => boolean,
            _ => input.report_scalar_mismatch("`true` or `false`"),
        }
    }

    fn build_schema(_: &mut SchemaDefinitions) -> Json {
        json!({ "type": "boolean" })
    }
}

/// The largest integer that every JSON parser and counter store represents exactly.
const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

impl FromYaml for u64 {
    fn read(input: ReadContext<'_>) -> Self {
        let number = match &input.node.value {
            YamlValue::Scalar(ScalarType::Number, text) => {
                to_json_number(text).and_then(|n| n.parse().ok())
            }
            _ => None,
        };
        match number {
            Some(number @ ..=MAX_SAFE_INTEGER) => number,
            Some(_) => input.report_mismatch(&format!("at most {MAX_SAFE_INTEGER}")),
            None => input.report_scalar_mismatch("a non-negative integer"),
        }
    }

    fn build_schema(_: &mut SchemaDefinitions) -> Json {
        json!({ "type": "integer", "minimum": 0, "maximum": MAX_SAFE_INTEGER })
    }
}

/// Reads a scalar with `parse`, and reports a mismatch with `expected` if that returns `None`.
pub(crate) fn read_text<T: Default>(
    input: ReadContext<'_>,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> T {
    input.node.as_text().and_then(parse).unwrap_or_else(|| input.report_mismatch(expected))
}

/// Declares a validated string type. A malformed value is reported but retained, so that references
/// to it cause no further errors. `Name as "Key"` sets the name in the schema's `$defs`.
macro_rules! text {
    ($(#[$meta:meta])* $name:ident $(as $schema_name:literal)?, $expected:literal, $valid:expr, $schema:tt) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Box<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        impl $crate::read::FromYaml for $name {
            fn read(input: $crate::read::ReadContext<'_>) -> Self {
                let text = input.node.as_text();
                if !text.is_some_and($valid) {
                    input.report_mismatch::<()>($expected);
                }
                Self(text.unwrap_or_default().into())
            }

            fn build_schema(definitions: &mut $crate::read::SchemaDefinitions) -> serde_json::Value {
                $crate::read::define_schema(definitions, $crate::read::record!(@key $name $($schema_name)?), serde_json::json!($schema))
            }
        }
    };
}
pub(crate) use text;

/// Declares an enum of keywords. The first variant is the placeholder.
macro_rules! keywords {
    ($(#[$meta:meta])* $vis:vis enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $vis enum $name { $($(#[$variant_meta])* $variant,)+ }

        impl $name {
            $vis fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }
        }

        impl Default for $name {
            fn default() -> Self {
                let [first, ..] = [$(Self::$variant),+];
                first
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.as_str().fmt(f)
            }
        }

        impl $crate::read::FromYaml for $name {
            fn read(input: $crate::read::ReadContext<'_>) -> Self {
                match input.node.as_text() {
                    $(Some($word) => Self::$variant,)+
                    _ => input.report_mismatch(&$crate::formatting::format_alternatives([$($word),+])),
                }
            }

            fn build_schema(_: &mut $crate::read::SchemaDefinitions) -> serde_json::Value {
                serde_json::json!({ "enum": [$($word),+] })
            }
        }
    };
}
pub(crate) use keywords;
