//! Formats selectors for reports.

use std::fmt;

use mcpizer_access::{Attributes, QuotedIfNeeded};
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct SelectorSummary<'a> {
    pub issuer: &'a str,
    #[serde(serialize_with = "serialize_attributes")]
    pub attributes: &'a Attributes,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subjects: Option<&'a [String]>,
}

impl SelectorSummary<'_> {
    /// Formats this as one principal with all the values, instead of a selector that accepts any of
    /// them.
    pub fn format_as_principal(&self) -> String {
        let values = self.attributes.iter_sets().flat_map(|(name, values)| {
            values
                .iter()
                .map(move |value| format!("{}={}", QuotedIfNeeded(name), QuotedIfNeeded(value)))
        });
        self.format_with_attributes(&values.collect::<Vec<_>>())
    }

    fn format_with_attributes(&self, attributes: &[String]) -> String {
        let issuer = QuotedIfNeeded(self.issuer);
        let principals = match self.subjects {
            Some(subjects) => format!("{issuer}:{}", format_any_of(subjects)),
            None if attributes.is_empty() => format!("anyone of {issuer}"),
            None => issuer.to_string(),
        };
        if attributes.is_empty() {
            principals
        } else {
            format!("{principals} with {}", attributes.join(", "))
        }
    }
}

impl fmt::Display for SelectorSummary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sets = self
            .attributes
            .iter_sets()
            .map(|(name, values)| format!("{}={}", QuotedIfNeeded(name), format_any_of(values)));
        f.write_str(&self.format_with_attributes(&sets.collect::<Vec<_>>()))
    }
}

/// Formats `values` as `a|b|c`.
pub fn format_any_of(values: &[String]) -> String {
    values.iter().map(|value| QuotedIfNeeded(value).to_string()).collect::<Vec<_>>().join("|")
}

/// Serializes attributes as an object with a list of values for each name.
pub(super) fn serialize_attributes<S: Serializer>(
    sets: &Attributes,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(sets.iter_sets())
}
