//! A map by principal id that is split into shards, so that calls do not contend for one lock.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use parking_lot::{Mutex, MutexGuard};

const SHARD_COUNT: usize = 64;

pub struct PrincipalMap<V> {
    shard_hasher: RandomState,
    shards: Box<[MapShard<V>; SHARD_COUNT]>,
}

/// The alignment keeps the locks of two shards in separate cache lines.
#[repr(align(64))]
struct MapShard<V>(Mutex<HashMap<Arc<str>, V>>);

impl<V> Default for PrincipalMap<V> {
    fn default() -> Self {
        let shards = Box::new(std::array::from_fn(|_| MapShard(Mutex::default())));
        Self { shard_hasher: RandomState::default(), shards }
    }
}

impl<V> PrincipalMap<V> {
    /// Locks the shard to which `principal_id` belongs.
    #[expect(clippy::indexing_slicing, reason = "the index is a remainder of `SHARD_COUNT`")]
    pub fn lock_shard(&self, principal_id: &str) -> MutexGuard<'_, HashMap<Arc<str>, V>> {
        let [hash_byte, ..] = self.shard_hasher.hash_one(principal_id).to_le_bytes();
        self.shards[usize::from(hash_byte) % SHARD_COUNT].0.lock()
    }

    /// Returns the sum of `count_value` over all values.
    pub fn sum_values(&self, count_value: impl Fn(&V) -> usize) -> usize {
        let sum_shard =
            |shard: &MapShard<V>| -> usize { shard.0.lock().values().map(&count_value).sum() };
        self.shards.iter().map(sum_shard).sum()
    }

    pub fn retain(&self, mut should_keep: impl FnMut(&mut V) -> bool) {
        for shard in &*self.shards {
            shard.0.lock().retain(|_, value| should_keep(value));
        }
    }
}
