//! The values with which a policy overrides an upstream's definitions and a caller's arguments.

use serde_json::{Value as Json, json};

use crate::read::{FromYaml, ReadContext, SchemaDefinitions, record};
use crate::yaml::{ScalarType, YamlValue};

record! {
    /// A tool's annotations, which clients use as hints.
    pub struct ToolAnnotations {
        /// A display name for the tool.
        title: Option<String>,
        /// Whether the tool modifies nothing.
        read_only as "readOnlyHint": Option<bool>,
        /// Whether the tool may delete or overwrite data.
        destructive as "destructiveHint": Option<bool>,
        /// Whether a repeated call has no further effect.
        idempotent as "idempotentHint": Option<bool>,
        /// Whether the tool interacts with external systems.
        open_world as "openWorldHint": Option<bool>,
    }
}

impl ToolAnnotations {
    /// Returns the annotations as a JSON object.
    pub fn to_json(&self) -> String {
        let members = [
            ("title", json!(self.title)),
            ("readOnlyHint", json!(self.read_only)),
            ("destructiveHint", json!(self.destructive)),
            ("idempotentHint", json!(self.idempotent)),
            ("openWorldHint", json!(self.open_world)),
        ];
        members.into_iter().filter(|(_, value)| !value.is_null()).collect::<Json>().to_string()
    }
}

/// The value of a fixed argument as compact JSON, with its numbers as written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FixedValue(String);

impl FixedValue {
    pub fn as_json(&self) -> &str {
        &self.0
    }

    /// Returns whether the value is a string in the format of a credential.
    pub fn is_likely_secret(&self) -> bool {
        // The argument's name is ignored, because names such as `project_key` are common.
        serde_json::from_str::<String>(&self.0)
            .is_ok_and(|text| crate::check::is_likely_secret("", &text))
    }
}

impl FromYaml for FixedValue {
    fn read(input: ReadContext<'_>) -> Self {
        if matches!(input.node.value, YamlValue::Null) {
            return input.report_mismatch("a string, a number, a boolean, a list or a mapping");
        }
        Self(input.read_json())
    }

    fn build_schema(_: &mut SchemaDefinitions) -> Json {
        json!({ "type": ["string", "number", "boolean", "array", "object"] })
    }
}

/// The policy's replacement for a server's `instructions`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum InstructionsOverride {
    #[default]
    Disabled,
    Text(String),
}

impl FromYaml for InstructionsOverride {
    fn read(input: ReadContext<'_>) -> Self {
        match input.node.value {
            YamlValue::Scalar(ScalarType::Boolean(false), _) => Self::Disabled,
            YamlValue::Scalar(ScalarType::String | ScalarType::Number, text) => {
                Self::Text(text.to_owned())
            }
            _ => input.report_mismatch("a string or `false`"),
        }
    }

    fn build_schema(_: &mut SchemaDefinitions) -> Json {
        json!({ "anyOf": [{ "type": ["string", "number"] }, { "const": false }] })
    }
}
