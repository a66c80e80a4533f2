//! Source locations of values.

mod table;

use std::fmt::{self, Write as _};
use std::ops::{Deref, Range};
use std::sync::Arc;

use serde::Serialize;

use crate::formatting::Quoted;
use table::{LocationTable, ROOT_INDEX};

/// A value with its location. Equality ignores the location.
#[derive(Clone, Debug, Default)]
pub struct Spanned<T> {
    pub value: T,
    pub location: SourceLocation,
}

impl<T> Spanned<T> {
    /// Returns whether this value was fully parsed and all its references resolve.
    ///
    /// Always true in a document without errors. An invalid value may be a placeholder, and its
    /// error is already reported, so checks must skip it. Its children may still be valid.
    pub fn is_valid(&self) -> bool {
        self.location.is_valid()
    }
}

impl<T> Deref for Spanned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: PartialEq> PartialEq for Spanned<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<T: Eq> Eq for Spanned<T> {}

impl<T: fmt::Display> fmt::Display for Spanned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}

/// A JSON pointer and a position, as cheap to clone as an `Arc`.
///
/// An omitted key has its own pointer, and the position of its parent mapping.
///
/// It retains a table that it shares with its neighbours. [`LocationCopier`] avoids that.
#[derive(Clone, Default)]
pub struct SourceLocation {
    table: Option<Arc<LocationTable>>,
    index: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum PointerSegment<'a> {
    Key(&'a str),
    Index(usize),
}

/// The size of a value with its descendants, after the expansion of aliases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ValueSize {
    pub value_count: usize,
    /// The total length of the scalars in the source.
    pub text_bytes: usize,
}

/// The document that contains a location.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DocumentKind {
    #[default]
    Policy,
    Catalog,
}

/// A line and a column in characters, both counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct SourcePosition {
    pub line: u32,
    pub column: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SourceSpan {
    pub(crate) position: SourcePosition,
    pub(crate) start: u32,
    pub(crate) end: u32,
}

impl SourceSpan {
    pub(crate) const START: Self =
        Self { position: SourcePosition { line: 1, column: 1 }, start: 0, end: 0 };

    pub(crate) fn to_range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

impl SourceLocation {
    /// Returns the JSON pointer (RFC 6901) from the root of the document.
    pub fn to_pointer(&self) -> String {
        let mut pointer = String::new();
        let Some(table) = &self.table else { return pointer };
        for (segment, _) in table.lock_rows().list_path(self.index) {
            // Writing to a string cannot fail.
            let _ = match segment {
                PointerSegment::Key(key) => {
                    write!(pointer, "/{}", mcpizer_text::escape_pointer_key(key))
                }
                PointerSegment::Index(index) => write!(pointer, "/{index}"),
            };
        }
        pointer
    }

    /// Returns the start position of the value.
    pub fn get_position(&self) -> SourcePosition {
        self.get_span().position
    }

    /// Returns the byte range of the value in the file.
    pub fn get_byte_range(&self) -> Range<usize> {
        self.get_span().to_range()
    }

    /// Returns whether the value at this location is [valid](Spanned::is_valid).
    pub fn is_valid(&self) -> bool {
        self.table.as_ref().is_some_and(|table| table.is_valid(self.index))
    }

    pub fn get_file(&self) -> DocumentKind {
        self.table.as_ref().map_or_default(|table| table.file)
    }

    /// Returns the size of the value, which must not be a top-level list.
    pub fn measure_value(&self) -> ValueSize {
        self.table.as_ref().map_or_default(|table| table.lock_rows().measure_value(self.index))
    }

    pub(crate) fn new_root(file: DocumentKind, span: SourceSpan) -> Self {
        Self { table: Some(Arc::new(LocationTable::new(file, span))), index: ROOT_INDEX }
    }

    /// Each top-level key gets its own table, so that its locations are freed with its values.
    pub(crate) fn new_child(&self, segment: PointerSegment<'_>, span: SourceSpan) -> Self {
        let table = match &self.table {
            Some(table) if self.index != ROOT_INDEX => Arc::clone(table),
            _ => Arc::new(LocationTable::new(self.get_file(), self.get_span())),
        };
        let index = table.lock_rows().push_row(self.index, segment, span);
        Self { table: Some(table), index }
    }

    /// Returns an equal location of this list, whose new entries go to a new table. Each table is
    /// then freed with its entries. Returns `None` unless the list is a top-level value.
    pub(crate) fn continue_in_new_table(&self) -> Option<Self> {
        let current = self.table.as_ref()?;
        let rows = current.lock_rows();
        let [(segment, span)] = rows.list_path(self.index)[..] else { return None };
        let mut table = LocationTable::new(current.file, rows.get_span(ROOT_INDEX));
        table.continued_list = Some(current.continued_list.as_ref().unwrap_or(self).clone());
        let index = table.lock_rows().push_row(ROOT_INDEX, segment, span);
        Some(Self { table: Some(Arc::new(table)), index })
    }

    pub(crate) fn get_span(&self) -> SourceSpan {
        let table = self.table.as_ref();
        table.map_or(SourceSpan::START, |table| table.lock_rows().get_span(self.index))
    }

    /// Marks this value and all its ancestors as invalid.
    pub(crate) fn mark_invalid(&self) {
        if let Some(table) = &self.table {
            table.mark_invalid(self.index);
        }
    }

    /// Returns the name of this value for use in a message.
    pub(crate) fn format_label(&self) -> String {
        let root_label = match self.get_file() {
            DocumentKind::Policy => "the policy",
            DocumentKind::Catalog => "the catalog",
        };
        let rows = self.table.as_ref().map(|table| table.lock_rows());
        let path = rows.as_ref().map_or_default(|rows| rows.list_path(self.index));
        let mut label = String::new();
        for (segment, _) in path.into_iter().rev() {
            match segment {
                PointerSegment::Key(key) => return format!("{label}{}", Quoted(key)),
                PointerSegment::Index(_) => label.push_str("an entry of "),
            }
        }
        label + root_label
    }
}

/// Copies the few locations of a policy that outlive its document, so that the others are freed.
pub struct LocationCopier(Arc<LocationTable>);

impl Default for LocationCopier {
    fn default() -> Self {
        Self(Arc::new(LocationTable::new(DocumentKind::Policy, SourceSpan::START)))
    }
}

impl LocationCopier {
    /// Returns a location with the pointer, the position and the validity of `location`.
    pub fn copy_location(&self, location: &SourceLocation) -> SourceLocation {
        let Some(table) = location.table.as_ref().filter(|table| !Arc::ptr_eq(table, &self.0))
        else {
            return location.clone();
        };
        let mut index = ROOT_INDEX;
        for (segment, span) in table.lock_rows().list_path(location.index) {
            index = self.0.lock_rows().find_or_push_row(index, segment, span);
        }
        if !location.is_valid() {
            self.0.mark_invalid(index);
        }
        SourceLocation { table: Some(Arc::clone(&self.0)), index }
    }
}

impl fmt::Debug for SourceLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.to_pointer(), self.get_position())
    }
}

impl fmt::Display for SourcePosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.line, self.column)
    }
}

impl<T> From<T> for Spanned<T> {
    /// Wraps a value that has no source location.
    fn from(value: T) -> Self {
        Self { value, location: SourceLocation::default() }
    }
}
