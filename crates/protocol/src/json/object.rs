//! A JSON object, parsed one level deep.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{JsonScanner, push_quoted, quote_string, unquote_string};

/// The initial member capacity, including the members that a relay adds.
const INITIAL_CAPACITY: usize = 6;
/// Limits memory use, because the member table of an object with many small members is larger than
/// its text.
const MAX_MEMBERS: usize = 65_536;

/// A JSON object whose values are raw JSON text.
///
/// Accessors take and return JSON text. For a duplicate key the last value applies, as in
/// JavaScript and Python. Setting or removing a key affects all its occurrences.
#[derive(Clone, Default)]
pub struct Object {
    source: Option<Arc<String>>,
    members: Vec<(JsonText, JsonText)>,
}

#[derive(Clone)]
enum JsonText {
    Source(Range<usize>),
    Owned(Cow<'static, str>),
}

impl Object {
    /// Parses an object. Returns `None` for any other value or for invalid JSON.
    pub fn parse(json: impl Into<String>) -> Option<Self> {
        let source = Arc::new(json.into());
        Self::from_span(&source, 0..source.len())
    }

    fn from_span(source: &Arc<String>, span: Range<usize>) -> Option<Self> {
        let mut scanner = JsonScanner::new(source, span);
        let object = Self::from_scanner(source, &mut scanner)?;
        scanner.expect_end().map(|()| object)
    }

    /// Parses the object at the position of `scanner` in `source`.
    pub(crate) fn from_scanner(
        source: &Arc<String>,
        scanner: &mut JsonScanner<'_>,
    ) -> Option<Self> {
        let mut members = Vec::new();
        scanner.scan_object(|scanner, key| {
            let key = match key.get_unescaped_range() {
                Some(key_range) => JsonText::Source(key_range),
                None => JsonText::Owned(key.decode_text(source)?.into_owned().into()),
            };
            if members.is_empty() {
                members = Vec::with_capacity(INITIAL_CAPACITY);
            }
            members.push((key, JsonText::Source(scanner.scan_value()?)));
            (members.len() <= MAX_MEMBERS).then_some(())
        })?;
        Some(Self { source: Some(Arc::clone(source)), members })
    }

    /// Iterates over the members in order, as unescaped keys and JSON text.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> + Clone {
        let source = self.source();
        self.members.iter().map(move |(key, value)| (key.as_str(source), value.as_str(source)))
    }

    /// Returns the complete text of the message that this object was parsed from.
    pub fn source(&self) -> &str {
        self.source.as_deref().map_or("", String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Returns the JSON text of the member `key`. `null` is treated as absent, because several SDKs
    /// write it for unset fields.
    pub fn get(&self, key: &str) -> Option<&str> {
        Some(self.find_value(key)?.as_str(self.source())).filter(|value| *value != "null")
    }

    #[inline]
    fn find_value(&self, key: &str) -> Option<&JsonText> {
        let source = self.source();
        self.members.iter().rfind(|(name, _)| name.eq_str(key, source)).map(|(_, value)| value)
    }

    /// Returns the member `key`, if it is a string.
    pub fn get_string(&self, key: &str) -> Option<Cow<'_, str>> {
        unquote_string(self.get(key)?)
    }

    /// Returns whether the member `key` is `true`.
    pub fn is_true(&self, key: &str) -> bool {
        self.get(key) == Some("true")
    }

    /// Returns the member `key`, if it is an object.
    pub fn get_object(&self, key: &str) -> Option<Self> {
        match (self.find_value(key)?, &self.source) {
            (JsonText::Source(span), Some(source)) => Self::from_span(source, span.clone()),
            (value, _) => Self::parse(value.as_str(self.source())),
        }
    }

    /// Returns the member `key`, if it is an array of objects.
    pub fn get_objects(&self, key: &str) -> Option<Vec<Self>> {
        super::split_items(self.get(key)?)?.into_iter().map(Self::parse).collect()
    }

    /// Sets the member `key`, at its existing index or else at the end.
    pub fn set(&mut self, key: impl Into<Cow<'static, str>>, json: impl Into<Cow<'static, str>>) {
        let key = key.into();
        let source = self.source();
        let index = self.members.iter().position(|(name, _)| name.eq_str(&key, source));
        let json = JsonText::Owned(json.into());
        let Some(index) = index else { return self.members.push((JsonText::Owned(key), json)) };
        self.remove(&key);
        self.members.insert(index, (JsonText::Owned(key), json));
    }

    /// Returns this object with the member `key` set to `json`.
    #[must_use]
    pub fn with(
        mut self,
        key: impl Into<Cow<'static, str>>,
        json: impl Into<Cow<'static, str>>,
    ) -> Self {
        self.set(key, json);
        self
    }

    /// Returns this object with the member `key` set to the string `text`.
    #[must_use]
    pub fn with_text(self, key: &'static str, text: &str) -> Self {
        self.with(key, quote_string(text))
    }

    /// Sets a member that is an object, or removes it if that object is empty.
    pub fn set_unless_empty(&mut self, key: &'static str, object: &Self) {
        if object.is_empty() {
            self.remove(key);
        } else {
            self.set(key, object.to_json());
        }
    }

    pub fn remove(&mut self, key: &str) {
        let source = self.source.as_deref().map_or("", String::as_str);
        self.members.retain(|(name, _)| !name.eq_str(key, source));
    }

    /// Retains only the members whose key satisfies `predicate`.
    pub fn retain(&mut self, mut predicate: impl FnMut(&str) -> bool) {
        let source = self.source.as_deref().map_or("", String::as_str);
        self.members.retain(|(key, _)| predicate(key.as_str(source)));
    }

    /// Returns the length of [`Self::to_json`], excluding escapes in keys.
    pub fn estimate_len(&self) -> usize {
        self.members.iter().map(|(key, value)| key.len() + value.len() + 4).sum::<usize>() + 2
    }

    /// Returns the length of the source and of the values that were set.
    pub(crate) fn count_retained_bytes(&self) -> usize {
        let set_values =
            self.members.iter().filter(|(_, value)| matches!(value, JsonText::Owned(_)));
        self.source().len() + set_values.map(|(_, value)| value.len()).sum::<usize>()
    }

    pub fn to_json(&self) -> String {
        let mut output = String::with_capacity(self.estimate_len());
        self.write_json(&mut output);
        output
    }

    /// Serializes the object with `extra_members` appended. Their keys must be new and need no
    /// escaping.
    pub fn to_json_with(&self, extra_members: &[(&'static str, &str)]) -> String {
        let size: usize = extra_members.iter().map(|(key, json)| key.len() + json.len() + 4).sum();
        let mut output = String::with_capacity(self.estimate_len() + size);
        self.write_json(&mut output);
        output.pop();
        for (key, json) in extra_members {
            if output.len() > 1 {
                output.push(',');
            }
            output.push('"');
            output.push_str(key);
            output.push_str("\":");
            output.push_str(json);
        }
        output.push('}');
        output
    }

    pub(crate) fn write_json(&self, output: &mut String) {
        output.push('{');
        let source = self.source();
        for (index, (key, value)) in self.members.iter().enumerate() {
            if index > 0 {
                output.push(',');
            }
            match key {
                // A key in the source has no escapes, so copy it with its quotes.
                JsonText::Source(key) => {
                    output.push_str(source.get(key.start - 1..=key.end).unwrap_or_default());
                }
                JsonText::Owned(key) => push_quoted(output, key),
            }
            output.push(':');
            output.push_str(value.as_str(source));
        }
        output.push('}');
    }
}

/// Collects members from their keys and JSON texts. Duplicate keys are retained.
impl FromIterator<(String, String)> for Object {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(members: I) -> Self {
        let to_text = |text: String| JsonText::Owned(text.into());
        let members = members.into_iter().map(|(key, json)| (to_text(key), to_text(json)));
        Self { source: None, members: members.collect() }
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_json())
    }
}

impl JsonText {
    fn as_str<'a>(&'a self, source: &'a str) -> &'a str {
        match self {
            Self::Source(range) => source.get(range.clone()).unwrap_or_default(),
            Self::Owned(text) => text,
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Source(range) => range.len(),
            Self::Owned(text) => text.len(),
        }
    }

    fn eq_str(&self, text: &str, source: &str) -> bool {
        match self {
            Self::Source(range) => {
                range.len() == text.len()
                    && source.as_bytes().get(range.clone()) == Some(text.as_bytes())
            }
            Self::Owned(owned) => owned == text,
        }
    }
}
