//! Stores locations as rows of 24 bytes, because a large policy has millions of them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::{HashMap, HashSet};

use super::{DocumentKind, PointerSegment, SourceLocation, SourceSpan, ValueSize};

/// The index of the document's root, in every table.
pub(super) const ROOT_INDEX: u32 = 0;
/// Rows are stored in chunks of this length, so that growth copies none of them.
const CHUNK_LENGTH: usize = 2048;
/// Set in a row's segment if it is the id of a key, and not an index into a list.
const KEY_FLAG: u32 = 1 << 31;
/// A longer key is truncated in pointers, because the pointer of each descendant repeats it.
const MAX_KEY_BYTES: usize = 1024;

pub(super) struct LocationTable {
    pub(super) file: DocumentKind,
    /// The top-level list whose entries this table continues, if it does.
    pub(super) continued_list: Option<SourceLocation>,
    /// Lets a valid document skip the lock.
    has_invalid_rows: AtomicBool,
    rows: Mutex<LocationRows>,
}

/// A row always follows its parent.
#[derive(Default)]
pub(super) struct LocationRows {
    chunks: Vec<Vec<LocationRow>>,
    length: u32,
    keys: Vec<Arc<str>>,
    key_ids: HashMap<Arc<str>, u32>,
    invalid_indices: HashSet<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct LocationRow {
    parent: u32,
    segment: u32,
    span: SourceSpan,
}

impl LocationTable {
    pub(super) fn new(file: DocumentKind, root_span: SourceSpan) -> Self {
        let mut rows = LocationRows::default();
        rows.push_row(ROOT_INDEX, PointerSegment::Index(0), root_span);
        Self {
            file,
            continued_list: None,
            has_invalid_rows: AtomicBool::new(false),
            rows: Mutex::new(rows),
        }
    }

    pub(super) fn lock_rows(&self) -> MutexGuard<'_, LocationRows> {
        self.rows.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn is_valid(&self, index: u32) -> bool {
        !self.has_invalid_rows.load(Ordering::Relaxed)
            || !self.lock_rows().invalid_indices.contains(&index)
    }

    /// Marks the row at `index` and all its ancestors as invalid.
    pub(super) fn mark_invalid(&self, mut index: u32) {
        self.has_invalid_rows.store(true, Ordering::Relaxed);
        let mut rows = self.lock_rows();
        while rows.invalid_indices.insert(index) {
            index = rows.get_row(index).map_or(ROOT_INDEX, |row| row.parent);
        }
        drop(rows);
        self.continued_list.iter().for_each(SourceLocation::mark_invalid);
    }
}

impl LocationRows {
    pub(super) fn push_row(
        &mut self,
        parent: u32,
        segment: PointerSegment<'_>,
        span: SourceSpan,
    ) -> u32 {
        let row = LocationRow { parent, segment: self.encode_segment(segment), span };
        match self.chunks.last_mut() {
            Some(chunk) if chunk.len() < CHUNK_LENGTH => chunk.push(row),
            Some(_) => self.chunks.push_mut(Vec::with_capacity(CHUNK_LENGTH)).push(row),
            None => self.chunks.push(vec![row]),
        }
        self.length += 1;
        self.length - 1
    }

    /// As [`Self::push_row`], but returns an equal row if the last row or an ancestor of it is one.
    pub(super) fn find_or_push_row(
        &mut self,
        parent: u32,
        segment: PointerSegment<'_>,
        span: SourceSpan,
    ) -> u32 {
        let expected = LocationRow { parent, segment: self.encode_segment(segment), span };
        let mut index = self.length - 1;
        while let Some(row) = self.get_row(index).filter(|_| index != ROOT_INDEX) {
            if *row == expected {
                return index;
            }
            index = row.parent;
        }
        self.push_row(parent, segment, span)
    }

    pub(super) fn get_span(&self, index: u32) -> SourceSpan {
        self.get_row(index).map_or(SourceSpan::START, |row| row.span)
    }

    /// Returns the segment and the span of each row on the path from the root to `index`.
    pub(super) fn list_path(&self, mut index: u32) -> Vec<(PointerSegment<'_>, SourceSpan)> {
        let mut path = Vec::new();
        while let Some(row) = self.get_row(index).filter(|_| index != ROOT_INDEX) {
            path.push((self.get_segment(row), row.span));
            index = row.parent;
        }
        path.reverse();
        path
    }

    /// Measures the row at `index` with its descendants, which the reader stores right after it.
    pub(super) fn measure_value(&self, index: u32) -> ValueSize {
        let mut size = ValueSize::default();
        let get_descendant = |next: u32| self.get_row(next).filter(|row| row.parent >= index);
        let (mut current, mut current_index) = (self.get_row(index), index);
        while let Some(row) = current {
            let next = get_descendant(current_index + 1);
            let is_leaf = next.is_none_or(|next| next.parent != current_index);
            // An omitted key has the span of its mapping.
            if is_leaf && row.span != self.get_span(row.parent) {
                size.text_bytes += row.span.to_range().len();
            }
            size.value_count += 1;
            (current, current_index) = (next, current_index + 1);
        }
        size
    }

    fn get_row(&self, index: u32) -> Option<&LocationRow> {
        let index = index as usize;
        self.chunks.get(index / CHUNK_LENGTH)?.get(index % CHUNK_LENGTH)
    }

    fn get_segment(&self, row: &LocationRow) -> PointerSegment<'_> {
        let number = (row.segment & !KEY_FLAG) as usize;
        if row.segment & KEY_FLAG == 0 {
            PointerSegment::Index(number)
        } else {
            PointerSegment::Key(self.keys.get(number).map_or("", |key| key))
        }
    }

    fn encode_segment(&mut self, segment: PointerSegment<'_>) -> u32 {
        match segment {
            PointerSegment::Key(key) => self.intern_key(key) | KEY_FLAG,
            PointerSegment::Index(index) => u32::try_from(index).unwrap_or_default(),
        }
    }

    fn intern_key(&mut self, key: &str) -> u32 {
        let key = key.get(..key.floor_char_boundary(MAX_KEY_BYTES)).unwrap_or(key);
        if let Some(id) = self.key_ids.get(key) {
            return *id;
        }
        let (key, id) = (Arc::<str>::from(key), u32::try_from(self.keys.len()).unwrap_or_default());
        self.keys.push(Arc::clone(&key));
        self.key_ids.insert(key, id);
        id
    }
}
