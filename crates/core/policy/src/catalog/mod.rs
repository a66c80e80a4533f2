//! The catalog: each upstream's tool, prompt and resource definitions and its instructions,
//! unmodified.

mod definition;
mod file;
mod json;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use definition::{CatalogDefinition, DefinitionError};

use crate::location::DocumentKind;
use crate::memory::{LoadMemoryBudget, MemoryError};
use crate::read::read_file;
use crate::report::{DiagnosticCollector, ParseOutput};

/// Definitions, sorted by section, upstream and name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    sections: BTreeMap<CatalogSection, BTreeMap<String, BTreeMap<Arc<str>, CatalogDefinition>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CatalogSection {
    Tools,
    Prompts,
    Resources,
    ResourceTemplates,
    /// At most one entry for each upstream, whose name is the section's key.
    Instructions,
}

impl CatalogSection {
    pub const ALL: [Self; 5] =
        [Self::Tools, Self::Prompts, Self::Resources, Self::ResourceTemplates, Self::Instructions];

    /// Returns the section's key in the catalog file and in MCP list results.
    pub fn as_key(self) -> &'static str {
        match self {
            Self::Tools => "tools",
            Self::Prompts => "prompts",
            Self::Resources => "resources",
            Self::ResourceTemplates => "resourceTemplates",
            Self::Instructions => "instructions",
        }
    }

    /// Returns the required string field of a definition in this section. It identifies the
    /// definition, except in [`Self::Instructions`].
    pub fn get_name_field(self) -> &'static str {
        match self {
            Self::Tools | Self::Prompts => "name",
            Self::Resources => "uri",
            Self::ResourceTemplates => "uriTemplate",
            Self::Instructions => "text",
        }
    }
}

impl Catalog {
    /// Parses a catalog. If there are errors, the result contains the valid definitions.
    pub fn parse(source: impl AsRef<[u8]>) -> ParseOutput<Self> {
        let mut report = DiagnosticCollector::default();
        let catalog = Self::read_definitions(source.as_ref(), &mut report);
        report.into_parsed(catalog)
    }

    /// As [`Self::parse`], within `budget`.
    pub fn parse_with_budget(
        source: &[u8],
        budget: &mut LoadMemoryBudget,
    ) -> Result<ParseOutput<Self>, MemoryError> {
        let read = |report: &mut DiagnosticCollector| Self::read_definitions(source, report);
        let (document, diagnostics) = DiagnosticCollector::run_with_budget(budget, read)?;
        Ok(ParseOutput { document, diagnostics: diagnostics.into_sorted() })
    }

    fn read_definitions(source: &[u8], report: &mut DiagnosticCollector) -> Self {
        let catalog_file = read_file(source, DocumentKind::Catalog, report).unwrap_or_default();
        file::build_catalog(catalog_file, report)
    }

    /// Serializes the catalog. The output is deterministic and parses back to an equal catalog.
    pub fn to_yaml(&self) -> String {
        file::write_catalog(self)
    }

    /// Inserts `definition`, unless its upstream already has one with the same name.
    pub fn insert(&mut self, definition: CatalogDefinition) {
        let upstreams = self.sections.entry(definition.section()).or_default();
        let definitions = upstreams.entry(definition.upstream().to_owned()).or_default();
        definitions.entry(definition.clone_name()).or_insert(definition);
    }

    /// Finds a definition by its [name](Definition::name).
    pub fn get(
        &self,
        section: CatalogSection,
        upstream: &str,
        name: &str,
    ) -> Option<&CatalogDefinition> {
        self.sections.get(&section)?.get(upstream)?.get(name)
    }

    /// Returns the server instructions of `upstream`.
    pub fn get_instructions(&self, upstream: &str) -> Option<String> {
        let section = CatalogSection::Instructions;
        let definition = self.get(section, upstream, section.as_key())?;
        json::find_unique_string(definition.json(), section.get_name_field())
    }

    /// Iterates over the definitions of `upstream` in `section`.
    pub fn iter_by_upstream<'c>(
        &'c self,
        section: CatalogSection,
        upstream: &str,
    ) -> impl Iterator<Item = &'c CatalogDefinition> + use<'c> {
        let definitions = self.sections.get(&section).and_then(|upstreams| upstreams.get(upstream));
        definitions.into_iter().flat_map(BTreeMap::values)
    }

    /// Iterates over the definitions of all upstreams in `section`.
    pub fn iter_section(
        &self,
        section: CatalogSection,
    ) -> impl Iterator<Item = &CatalogDefinition> {
        self.sections
            .get(&section)
            .into_iter()
            .flat_map(BTreeMap::values)
            .flat_map(BTreeMap::values)
    }
}

impl FromIterator<CatalogDefinition> for Catalog {
    fn from_iter<I: IntoIterator<Item = CatalogDefinition>>(definitions: I) -> Self {
        let mut catalog = Self::default();
        for definition in definitions {
            catalog.insert(definition);
        }
        catalog
    }
}
