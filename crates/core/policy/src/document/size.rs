//! Sizes in bytes.

use std::fmt;

use serde_json::{Value as Json, json};

use crate::read::{FromYaml, ReadContext, SchemaDefinitions, read_text};

/// In descending order of scale within each family, which `Display` relies on.
const UNITS: [(&str, u64); 8] = [
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
    ("kB", 1000),
    ("B", 1),
    ("", 1),
];

/// A number of bytes, written as in `512MiB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

impl ByteSize {
    /// Parses a positive integer with an optional unit in any letter case.
    pub fn parse(text: &str) -> Option<Self> {
        let (number, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()))?;
        number.parse::<u64>().ok()?.checked_mul(*scale).filter(|bytes| *bytes > 0).map(Self)
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact_unit = UNITS.into_iter().find(|(_, scale)| self.0.is_multiple_of(*scale));
        let (name, scale) = exact_unit.unwrap_or(("B", 1));
        write!(f, "{}{name}", self.0 / scale)
    }
}

/// A policy must state the unit, because `memory: 512` is more likely a mistake than 512 bytes.
impl FromYaml for ByteSize {
    fn read(input: ReadContext<'_>) -> Self {
        read_text(input, "a size with a unit, such as `512MiB` or `2GiB`", |text| {
            Self::parse(text).filter(|_| text.ends_with(['B', 'b']))
        })
    }

    fn build_schema(_: &mut SchemaDefinitions) -> Json {
        json!({ "type": "string", "pattern": "^0*[1-9][0-9]* *([KMGkmg][Ii]?)?[Bb]$" })
    }
}
