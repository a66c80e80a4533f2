//! Reads and writes the catalog as YAML.

use serde_json::value::RawValue;
use serde_json::{Value as Json, json};

use super::{Catalog, CatalogDefinition, CatalogSection, DefinitionError, json};
use crate::diagnostic::{Diagnostic, DiagnosticCode};
use crate::document::FormatVersion;
use crate::formatting::Quoted;
use crate::location::{SourceSpan, Spanned};
use crate::read::{FromYaml, ReadContext, SchemaDefinitions, record};
use crate::report::DiagnosticCollector;
use crate::yaml::{
    MappingEntry, ScalarType, YamlNode, YamlValue, write_entries, write_json_object,
};

const UPSTREAM_KEY: &str = "upstream";
/// The key that holds a definition as JSON text, if YAML cannot represent it or it has an
/// `upstream` key itself.
const VERBATIM_KEY: &str = "definitionJson";
/// The estimated memory of a definition in the catalog's index.
const BYTES_PER_DEFINITION: usize = 256;

record! {
    /// The top-level keys of a catalog file.
    pub(super) struct CatalogFile {
        /// The version of this format.
        version: FormatVersion,
        /// The result of `tools/list`.
        tools: Vec<Spanned<CatalogEntry>> = Vec::new(),
        /// The result of `prompts/list`.
        prompts: Vec<Spanned<CatalogEntry>> = Vec::new(),
        /// The result of `resources/list`.
        resources: Vec<Spanned<CatalogEntry>> = Vec::new(),
        /// The result of `resources/templates/list`.
        templates as "resourceTemplates": Vec<Spanned<CatalogEntry>> = Vec::new(),
        /// The `instructions` of `initialize` or `server/discover`.
        instructions: Vec<Spanned<CatalogEntry>> = Vec::new(),
    }
}

/// One catalog entry: the upstream id, and the remaining keys as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct CatalogEntry {
    upstream: String,
    json: String,
    is_verbatim: bool,
}

impl FromYaml for CatalogEntry {
    fn read(mut input: ReadContext<'_>) -> Self {
        let YamlValue::Map(entries) = input.node.value else {
            return input.report_mismatch("a mapping");
        };
        let upstream = entries.iter().find(|entry| entry.key == UPSTREAM_KEY);
        let Some(upstream) = upstream.and_then(|entry| entry.node.as_text()) else {
            let message = format!(
                "{} requires `{UPSTREAM_KEY}`, the id of an upstream",
                input.location.format_label()
            );
            input.report.add_violation(&input.location, message);
            return Self::default();
        };
        let other_entries = || entries.iter().filter(|entry| entry.key != UPSTREAM_KEY);
        let verbatim =
            other_entries().next().filter(|entry| entries.len() == 2 && entry.key == VERBATIM_KEY);
        let json = input.convert_to_json(|json| match verbatim {
            Some(entry) => json.extend(entry.node.as_text()),
            None => write_json_object(other_entries(), json),
        });
        Self { upstream: upstream.to_owned(), json, is_verbatim: verbatim.is_some() }
    }

    fn build_schema(_: &mut SchemaDefinitions) -> Json {
        json!({ "type": "object", "required": [UPSTREAM_KEY] })
    }
}

pub(super) fn build_catalog(file: CatalogFile, report: &mut DiagnosticCollector) -> Catalog {
    let CatalogFile { version: FormatVersion, tools, prompts, resources, templates, instructions } =
        file;
    let mut catalog = Catalog::default();
    for (section, entries) in
        CatalogSection::ALL.into_iter().zip([tools, prompts, resources, templates, instructions])
    {
        for Spanned { value, location } in entries.into_iter().filter(Spanned::is_valid) {
            if !report.try_reserve(BYTES_PER_DEFINITION) {
                break;
            }
            let mut definition = match value.into_definition(section) {
                Ok(definition) => definition,
                Err(error) => {
                    report.add_violation(&location, error.to_string());
                    continue;
                }
            };
            let (upstream, name) = (definition.upstream(), definition.name());
            if let Some(first) = catalog.get(section, upstream, name) {
                let message = format!(
                    "the catalog entry {} of upstream {} is listed twice",
                    Quoted(name),
                    Quoted(upstream)
                );
                let diagnostic = Diagnostic::new(DiagnosticCode::DuplicateId, &location, message);
                report
                    .add_diagnostic(diagnostic.with_related(first.location(), "first listed here"));
            }
            definition.location = location;
            catalog.insert(definition);
        }
    }
    catalog
}

#[derive(Debug, thiserror::Error)]
enum CatalogEntryError {
    #[error("`{VERBATIM_KEY}` is not valid JSON: {0}")]
    InvalidJson(#[source] serde_json::Error),
    #[error(transparent)]
    InvalidDefinition(#[from] DefinitionError),
}

impl CatalogEntry {
    fn into_definition(
        self,
        section: CatalogSection,
    ) -> Result<CatalogDefinition, CatalogEntryError> {
        let definition = if self.is_verbatim {
            let json = RawValue::from_string(self.json).map_err(CatalogEntryError::InvalidJson)?;
            CatalogDefinition::new(section, &self.upstream, &json)
        } else {
            CatalogDefinition::from_compact(section, &self.upstream, self.json)
        };
        Ok(definition?)
    }
}

pub(super) fn write_catalog(catalog: &Catalog) -> String {
    let mut output = String::from("version: 1\n");
    for section in CatalogSection::ALL {
        let mut definitions = catalog.iter_section(section).peekable();
        if definitions.peek().is_some() {
            output.extend(["\n", section.as_key(), ":"]);
        } else if section == CatalogSection::Tools {
            output.push_str("\ntools: []\n");
        }
        for definition in definitions {
            output.push_str("\n  - ");
            write_definition(definition, &mut output);
            output.push('\n');
        }
    }
    output
}

fn write_definition(definition: &CatalogDefinition, output: &mut String) {
    let tree = json::to_tree(definition.json());
    let mut entries = vec![build_string_entry(UPSTREAM_KEY, definition.upstream())];
    match tree.as_ref().map(|tree| tree.get_root().value) {
        Some(YamlValue::Map(fields)) if fields.iter().all(|field| field.key != UPSTREAM_KEY) => {
            entries.extend(fields.iter());
        }
        _ => entries.push(build_string_entry(VERBATIM_KEY, definition.json().get())),
    }
    write_entries(entries.into_iter(), "  - ".len(), output);
}

fn build_string_entry<'a>(key: &'a str, text: &'a str) -> MappingEntry<'a> {
    let node =
        YamlNode { value: YamlValue::Scalar(ScalarType::String, text), span: SourceSpan::START };
    MappingEntry { key, key_span: SourceSpan::START, node }
}
