//! Serializes a tree as compact JSON, or as block YAML that round-trips.

use std::fmt::Write as _;

use mcpizer_text::{classify_characters, has_hidden_characters};

use super::{MappingEntry, ScalarType, YamlNode, YamlValue, to_json_number};

/// YAML limits a key to 1,024 characters, unless `?` introduces it.
const MAX_SIMPLE_KEY_LENGTH: usize = 1000;

pub(crate) fn write_json(value: &YamlValue<'_>, output: &mut String) {
    match value {
        YamlValue::Null => output.push_str("null"),
        YamlValue::Scalar(ScalarType::Boolean(boolean), _) => {
            output.push_str(if *boolean { "true" } else { "false" });
        }
        YamlValue::Scalar(ScalarType::Number, text) => output.extend(to_json_number(text)),
        YamlValue::Scalar(ScalarType::String, text) => output.extend(serde_json::to_string(text)),
        YamlValue::List(items) => {
            output.push('[');
            for (index, item) in items.iter().enumerate() {
                output.extend((index > 0).then_some(','));
                write_json(&item.value, output);
            }
            output.push(']');
        }
        YamlValue::Map(entries) => write_json_object(entries.iter(), output),
    }
}

pub(crate) fn write_json_object<'t>(
    entries: impl Iterator<Item = MappingEntry<'t>>,
    output: &mut String,
) {
    output.push('{');
    for (index, entry) in entries.enumerate() {
        output.extend((index > 0).then_some(','));
        output.extend(serde_json::to_string(entry.key));
        output.push(':');
        write_json(&entry.node.value, output);
    }
    output.push('}');
}

/// Returns about the length that [`write_json`] writes, if no character needs an escape.
pub(crate) fn estimate_json_length(value: &YamlValue<'_>) -> usize {
    const PUNCTUATION_BYTES: usize = 4;
    PUNCTUATION_BYTES
        + match value {
            YamlValue::Null => 0,
            YamlValue::Scalar(_, text) => text.len(),
            YamlValue::List(items) => {
                items.iter().map(|item| estimate_json_length(&item.value)).sum()
            }
            YamlValue::Map(entries) => (entries.iter())
                .map(|entry| entry.key.len() + estimate_json_length(&entry.node.value))
                .sum(),
        }
}

/// Writes a block mapping whose first key starts where `output` ends, at column `indent`.
pub(crate) fn write_entries<'t>(
    entries: impl Iterator<Item = MappingEntry<'t>>,
    indent: usize,
    output: &mut String,
) {
    for (index, MappingEntry { key, node, .. }) in entries.enumerate() {
        if index > 0 {
            write_newline(indent, output);
        }
        let start = output.len();
        write_string(key, output);
        if output.len() - start > MAX_SIMPLE_KEY_LENGTH {
            output.insert_str(start, "? ");
            write_newline(indent, output);
        }
        output.push(':');
        match &node.value {
            YamlValue::List(items) if !items.is_empty() => write_newline(indent + 2, output),
            YamlValue::Map(entries) if !entries.is_empty() => write_newline(indent + 2, output),
            _ => output.push(' '),
        }
        write_block(&node, indent + 2, output);
    }
}

fn write_block(node: &YamlNode<'_>, indent: usize, output: &mut String) {
    match &node.value {
        YamlValue::Map(entries) if !entries.is_empty() => {
            write_entries(entries.iter(), indent, output);
        }
        YamlValue::List(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                if index > 0 {
                    write_newline(indent, output);
                }
                output.push_str("- ");
                write_block(&item, indent + 2, output);
            }
        }
        YamlValue::Scalar(ScalarType::String, text) if is_literal_safe(text) => {
            output.push_str(if text.ends_with('\n') { "|" } else { "|-" });
            for line in text.lines() {
                write_newline(if line.is_empty() { 0 } else { indent }, output);
                output.push_str(line);
            }
        }
        YamlValue::Scalar(ScalarType::String, text) => write_string(text, output),
        value => write_json(value, output),
    }
}

fn write_string(text: &str, output: &mut String) {
    if is_plain_safe(text) { output.push_str(text) } else { output.push_str(&quote_yaml(text)) }
}

/// Returns `text` as a double-quoted scalar with invisible characters escaped, so that a reviewer
/// sees everything that a model receives.
pub fn quote_yaml(text: &str) -> String {
    let mut output = String::from('"');
    for (c, is_hidden) in classify_characters(text) {
        // Writing to a string cannot fail.
        let _ = match c {
            '"' | '\\' | '\n' | '\r' | '\t' => write!(output, "{}", c.escape_default()),
            '\u{10000}'.. if is_hidden => write!(output, "\\U{:08x}", u32::from(c)),
            _ if is_hidden => write!(output, "\\u{:04x}", u32::from(c)),
            _ => output.write_char(c),
        };
    }
    output + "\""
}

/// Returns whether YAML 1.1 parses the plain scalar `text` as null or a boolean.
pub fn is_yaml_keyword(text: &str) -> bool {
    const KEYWORDS: [&str; 9] = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"];
    KEYWORDS.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Returns whether YAML 1.1 and 1.2 both parse `text` as a plain string.
fn is_plain_safe(text: &str) -> bool {
    text.starts_with(|c: char| c.is_alphabetic() || matches!(c, '_' | '$' | '/'))
        && !text.ends_with([' ', ':'])
        && !text.contains(": ")
        && !text.contains(" #")
        && !has_hidden_characters(text)
        && !is_yaml_keyword(text)
}

/// Returns whether a literal block scalar preserves `text`, even after an editor trims trailing
/// whitespace.
fn is_literal_safe(text: &str) -> bool {
    text.contains('\n')
        && !text.starts_with([' ', '\n'])
        && !text.ends_with("\n\n")
        && text.split('\n').all(|line| !line.ends_with(' ') && !has_hidden_characters(line))
}

fn write_newline(indent: usize, output: &mut String) {
    output.push('\n');
    output.extend(std::iter::repeat_n(' ', indent));
}
