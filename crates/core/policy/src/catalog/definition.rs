//! One tool, prompt, resource or template.

use std::sync::Arc;

use serde_json::value::RawValue;

use super::{CatalogSection, json};
use crate::location::SourceLocation;
use crate::yaml::write_json;

/// One tool, prompt, resource or template. Equality compares the JSON text, including key order,
/// and ignores the location. Clones share their text.
#[derive(Clone, Debug)]
pub struct CatalogDefinition {
    content: Arc<DefinitionContent>,
    pub(super) location: SourceLocation,
}

#[derive(Debug)]
struct DefinitionContent {
    section: CatalogSection,
    upstream: Box<str>,
    name: Arc<str>,
    json: Box<RawValue>,
}

#[derive(Debug, thiserror::Error)]
#[error("an entry of `{}` must be an object with exactly one string member `{}`", .0.as_key(), .0.get_name_field())]
pub struct DefinitionError(CatalogSection);

impl CatalogDefinition {
    /// Creates a definition from one entry of an upstream's list result.
    pub fn new(
        section: CatalogSection,
        upstream: &str,
        definition: &RawValue,
    ) -> Result<Self, DefinitionError> {
        // Normalize escapes and whitespace, so that a definition equals itself after a round trip
        // through the catalog file.
        let compact = json::to_tree(definition).map_or_else(
            || json::strip_whitespace(definition),
            |tree| {
                let mut compact = String::new();
                write_json(&tree.get_root().value, &mut compact);
                compact
            },
        );
        Self::from_compact(section, upstream, compact)
    }

    /// Creates the entry for the server instructions of `upstream`.
    pub fn from_instructions(upstream: &str, text: &str) -> Result<Self, DefinitionError> {
        let section = CatalogSection::Instructions;
        let json = serde_json::json!({ section.get_name_field(): text });
        Self::from_compact(section, upstream, json.to_string())
    }

    pub(super) fn from_compact(
        section: CatalogSection,
        upstream: &str,
        json: String,
    ) -> Result<Self, DefinitionError> {
        let json = RawValue::from_string(json).map_err(|_| DefinitionError(section))?;
        let name = json::find_unique_string(&json, section.get_name_field())
            .ok_or(DefinitionError(section))?;
        let name = if section == CatalogSection::Instructions {
            section.as_key().to_owned()
        } else {
            name
        };
        let content =
            DefinitionContent { section, upstream: upstream.into(), name: name.into(), json };
        Ok(Self { content: Arc::new(content), location: SourceLocation::default() })
    }

    pub fn section(&self) -> CatalogSection {
        self.content.section
    }

    pub fn upstream(&self) -> &str {
        &self.content.upstream
    }

    /// Returns the value of the section's [name field](Section::get_name_field): for a resource,
    /// the URI.
    pub fn name(&self) -> &str {
        &self.content.name
    }

    pub(super) fn clone_name(&self) -> Arc<str> {
        Arc::clone(&self.content.name)
    }

    /// Returns the definition as compact JSON, preserving the upstream's keys, key order and
    /// digits.
    pub fn json(&self) -> &RawValue {
        &self.content.json
    }

    /// Returns the location in the catalog file, if the definition was read from one.
    pub fn location(&self) -> &SourceLocation {
        &self.location
    }
}

impl PartialEq for CatalogDefinition {
    fn eq(&self, other: &Self) -> bool {
        (self.section(), self.upstream(), self.json().get())
            == (other.section(), other.upstream(), other.json().get())
    }
}

impl Eq for CatalogDefinition {}
