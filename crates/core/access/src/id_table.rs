//! Typed indices, and the tables that they index.

use std::marker::PhantomData;
use std::ops::Index;

/// The index of a `T` in its [`IdTable`].
pub struct Id<T>(u32, PhantomData<fn() -> T>);

impl<T> Id<T> {
    #[expect(clippy::cast_possible_truncation, reason = "a policy has fewer than 2^32 values")]
    pub const fn new(index: usize) -> Self {
        Self(index as u32, PhantomData)
    }

    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

// Derived implementations would require each of these traits of `T`.
impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Id<T> {}

impl<T> PartialOrd for Id<T> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for Id<T> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.cmp(&other.0)
    }
}

impl<T> std::hash::Hash for Id<T> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<T> std::fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "#{}", self.0)
    }
}

/// One row of type `V` for each `T`, in declaration order.
#[derive(Debug)]
pub struct IdTable<T, V = T>(Vec<V>, PhantomData<fn() -> T>);

impl<T, V> IdTable<T, V> {
    pub fn push(&mut self, row: V) -> Id<T> {
        self.0.push(row);
        Id::new(self.0.len() - 1)
    }

    pub fn as_slice(&self) -> &[V] {
        &self.0
    }

    pub fn iter_entries(&self) -> impl Iterator<Item = (Id<T>, &V)> {
        self.0.iter().enumerate().map(|(index, row)| (Id::new(index), row))
    }

    pub fn get_mut(&mut self, id: Id<T>) -> Option<&mut V> {
        self.0.get_mut(id.index())
    }
}

impl<T, V> Default for IdTable<T, V> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<T, V> From<Vec<V>> for IdTable<T, V> {
    fn from(rows: Vec<V>) -> Self {
        Self(rows, PhantomData)
    }
}

impl<T, V> FromIterator<V> for IdTable<T, V> {
    fn from_iter<I: IntoIterator<Item = V>>(rows: I) -> Self {
        Self(rows.into_iter().collect(), PhantomData)
    }
}

impl<T, V> Index<Id<T>> for IdTable<T, V> {
    type Output = V;

    #[expect(
        clippy::indexing_slicing,
        reason = "an `Id` indexes only the tables of the policy that created the `Id`"
    )]
    fn index(&self, id: Id<T>) -> &V {
        &self.0[id.index()]
    }
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use super::*;

    #[test]
    fn table_push_returns_row_index() {
        let mut table = IdTable::<char>::default();
        let [a, b] = ['a', 'b'].map(|row| table.push(row));
        assert_eq!([a.index(), b.index()], [0, 1]);
        assert_eq!(format!("{b:?} is {}", table[b]), "#1 is b");
        let hasher = foldhash::fast::FixedState::default();
        assert_ne!(hasher.hash_one(a), hasher.hash_one(b));
    }
}
