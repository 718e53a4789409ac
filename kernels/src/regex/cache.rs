//! An LRU cache of compiled automata and compile errors, which keeps query planning fast.

use std::hash::Hash;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use crate::error::Result;

pub(super) const MAX_ENTRIES: usize = 256;
/// The maximum total size of the cached tables.
pub(super) const MAX_TABLE_BYTES: usize = 64 << 20;

/// A cached value whose table counts against [`MAX_TABLE_BYTES`].
pub(super) trait TableSize {
    fn table_byte_count(&self) -> usize;
}

pub(super) struct CompileCache<K, V>(Mutex<LruCache<K, Result<Arc<V>>>>);

impl<K: Hash + Eq, V: TableSize> CompileCache<K, V> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }

    pub(super) fn get_or_build(&self, key: K, build: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        if let Some(result) = self.get(&key) {
            return result;
        }
        // The lock is not held during `build`, so that a slow pattern blocks no other query.
        let result = build().map(Arc::new);
        self.insert(key, result.clone());
        result
    }

    pub(super) fn get(&self, key: &K) -> Option<Result<Arc<V>>> {
        self.0.lock().get(key).cloned()
    }

    /// Replaces any entry that another thread inserted for `key`, then evicts down to both limits.
    pub(super) fn insert(&self, key: K, result: Result<Arc<V>>) {
        let mut entries = self.0.lock();
        entries.put(key, result);
        while entries.len() > MAX_ENTRIES || Self::sum_table_bytes(&entries) > MAX_TABLE_BYTES {
            entries.pop_lru();
        }
    }

    fn sum_table_bytes(entries: &LruCache<K, Result<Arc<V>>>) -> usize {
        let values = entries.iter().flat_map(|(_, result)| result);
        values.map(|value| value.table_byte_count()).sum()
    }
}
