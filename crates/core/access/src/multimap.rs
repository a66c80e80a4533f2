//! An immutable hash table with several values for each key.

use std::hash::Hash;
use std::ops::Range;

use foldhash::{HashMap, HashMapExt as _};

use crate::Id;

/// Stores all values in one slice, so that a key costs a range of 8 bytes and no allocation.
#[derive(Debug)]
pub(crate) struct Multimap<K, V> {
    ranges: HashMap<K, Range<Id<V>>>,
    values: Box<[V]>,
}

impl<K: Copy + Ord + Hash, V: Copy + Ord> Multimap<K, V> {
    pub(crate) fn from_pairs(mut pairs: Vec<(K, V)>) -> Self {
        pairs.sort_unstable();
        let groups = pairs.chunk_by(|(left_key, _), (right_key, _)| left_key == right_key);
        let mut ranges = HashMap::with_capacity(groups.clone().count());
        let mut start = 0;
        for group in groups {
            let range = Id::new(start)..Id::new(start + group.len());
            ranges.extend(group.first().map(|(key, _)| (*key, range)));
            start += group.len();
        }
        Self { ranges, values: pairs.iter().map(|(_, value)| *value).collect() }
    }

    /// Returns the sorted values of `key`.
    pub(crate) fn get_values(&self, key: K) -> &[V] {
        let range = self.ranges.get(&key).map(|range| range.start.index()..range.end.index());
        range.and_then(|range| self.values.get(range)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn get_values_returns_the_sorted_values_of_one_key() {
        let map = Multimap::from_pairs(vec![(3, 'c'), (1, 'z'), (3, 'a'), (0, 'm'), (3, 'b')]);
        let actual = [0, 1, 2, 3].map(|key| String::from_iter(map.get_values(key)));
        assert_eq!(actual, ["m", "z", "", "abc"]);
    }
}
