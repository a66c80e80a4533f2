//! Lists, and mappings whose keys the user chooses.

use std::ops::Deref;

use serde_json::{Value as Json, json};

use super::{FromYaml, ReadContext, SchemaDefinitions};
use crate::diagnostic_list::MAX_DIAGNOSTICS;
use crate::location::{PointerSegment, Spanned};
use crate::yaml::{ScalarType, YamlNode, YamlValue};

/// This many elements are read before the rest is allocated, so that a long list of errors stops
/// first.
const INITIAL_CAPACITY: usize = 2 * MAX_DIAGNOSTICS;
const ENTRIES_PER_LOCATION_TABLE: usize = 2048;

/// A list in source order, with placeholders for invalid entries.
pub type List<T> = Spanned<Vec<Spanned<T>>>;

impl<T: FromYaml> FromYaml for Vec<T> {
    fn read(mut input: ReadContext<'_>) -> Self {
        let YamlValue::List(items) = input.node.value else {
            return input.report_mismatch("a list");
        };
        read_elements(&mut input, items.iter(), items.len(), |input, index, item| {
            if (index + 1).is_multiple_of(ENTRIES_PER_LOCATION_TABLE)
                && let Some(location) = input.location.continue_in_new_table()
            {
                input.location = location;
            }
            T::read(input.enter_child(PointerSegment::Index(index), item))
        })
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        json!({ "type": "array", "items": T::build_schema(definitions) })
    }
}

/// Converts the `count` children of `input`. The result is incomplete if reading stops.
fn read_elements<'a, C, T>(
    input: &mut ReadContext<'a>,
    children: impl Iterator<Item = C>,
    count: usize,
    read_element: impl Fn(&mut ReadContext<'a>, usize, C) -> T,
) -> Vec<T> {
    let mut elements = Vec::new();
    for (index, child) in children.enumerate() {
        let additional = match index {
            0 => count.min(INITIAL_CAPACITY),
            INITIAL_CAPACITY => count - INITIAL_CAPACITY,
            _ => 0,
        };
        if !input.report.try_reserve(additional * size_of::<T>()) {
            break;
        }
        elements.reserve_exact(additional);
        elements.push(read_element(input, index, child));
    }
    elements
}

/// A list that must not be empty, because an empty list could mean "all" or "none".
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NonEmpty<T>(Box<[Spanned<T>]>);

impl<T> NonEmpty<T> {
    pub(crate) fn into_boxed_slice(self) -> Box<[Spanned<T>]> {
        self.0
    }
}

impl<T: FromYaml> FromYaml for NonEmpty<T> {
    fn read(input: ReadContext<'_>) -> Self {
        match &input.node.value {
            YamlValue::List(items) if items.is_empty() => {
                input.report_mismatch("a list of one or more")
            }
            _ => Self(Vec::read(input).into()),
        }
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        json!({ "type": "array", "items": T::build_schema(definitions), "minItems": 1 })
    }
}

impl<T> Deref for NonEmpty<T> {
    type Target = [Spanned<T>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// One value, or a non-empty list. Empty only if its key is omitted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OneOrMany<T>(NonEmpty<T>);

impl<T: FromYaml> FromYaml for OneOrMany<T> {
    fn read(input: ReadContext<'_>) -> Self {
        match input.node.value {
            YamlValue::List(_) => Self(NonEmpty::read(input)),
            _ if !input.report.try_reserve(size_of::<Spanned<T>>()) => Self::default(),
            _ => Self(NonEmpty(Box::new([Spanned::read(input)]))),
        }
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        json!({ "anyOf": [T::build_schema(definitions), NonEmpty::<T>::build_schema(definitions)] })
    }
}

impl<T> Deref for OneOrMany<T> {
    type Target = [Spanned<T>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// A mapping, sorted by key so that source order is not significant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Map<T>(Box<[(Spanned<String>, Spanned<T>)]>);

impl<T> Map<T> {
    pub(crate) fn iter_values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|(_, value)| &mut value.value)
    }

    pub fn get(&self, key: &str) -> Option<&Spanned<T>> {
        let index = self.0.binary_search_by(|(candidate, _)| candidate.as_str().cmp(key)).ok()?;
        self.0.get(index).map(|(_, value)| value)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(key, _)| key.as_str())
    }
}

impl<T: FromYaml> FromYaml for Map<T> {
    fn read(mut input: ReadContext<'_>) -> Self {
        let YamlValue::Map(entries) = input.node.value else {
            return input.report_mismatch("a mapping");
        };
        let mut map =
            read_elements(&mut input, entries.iter(), entries.len(), |input, _, entry| {
                let segment = PointerSegment::Key(entry.key);
                let value = YamlValue::Scalar(ScalarType::String, entry.key);
                let key = YamlNode { value, span: entry.key_span };
                let key = Spanned::<String>::read(input.enter_child(segment, key));
                (key, Spanned::read(input.enter_child(segment, entry.node)))
            });
        map.sort_by(|(a, _), (b, _)| a.value.cmp(&b.value));
        Self(map.into())
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        json!({ "type": "object", "additionalProperties": T::build_schema(definitions) })
    }
}

impl<T> Deref for Map<T> {
    type Target = [(Spanned<String>, Spanned<T>)];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
