//! The resident cache: columns that stay in device memory between queries, with LRU eviction.

use std::any::Any;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

use lru::LruCache;
use parking_lot::{Condvar, Mutex};

use super::ExecutionContext;
use crate::error::{Error, Result};

/// The percentage of the memory limit that resident columns may use.
const MAX_RESIDENT_PERCENT: usize = 80;

/// A digest of everything that determines a column's contents.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheKey([u8; 32]);

impl CacheKey {
    /// Returns the digest of `description`.
    pub fn from_description(description: &[u8]) -> Self {
        Self(*blake3::hash(description).as_bytes())
    }

    /// Returns the key of the subset of this key's data that `description` identifies.
    pub fn derive_key(&self, description: &[u8]) -> Self {
        Self(*blake3::keyed_hash(&self.0, description).as_bytes())
    }

    /// Returns the 32 bytes of the BLAKE3 digest.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Returns the key of the ordered pair of this key and `other`.
    pub fn combine_with(&self, other: &Self) -> Self {
        self.derive_key(&other.0)
    }
}

/// The source of a resident column.
pub struct ColumnOrigin {
    /// The display name of the table or files.
    pub source: String,
    /// The name of the column in `source`.
    pub column: String,
    /// The key that all versions of the column share.
    pub lineage: CacheKey,
    /// Loading one version removes the other versions with the same `lineage`.
    pub version: CacheKey,
    /// Returns false once no query can request the column again. The closure lives as long as the
    /// cache entry, so it can own whatever prevents reuse of the column's key for other data.
    pub is_alive: Box<dyn Fn() -> bool + Send + Sync>,
}

/// The description of a resident column.
#[derive(Debug, Clone)]
pub struct CacheEntry {
    /// The display name of the table or files.
    pub source: String,
    /// The name of the column in `source`.
    pub column: String,
    /// The number of rows.
    pub row_count: usize,
    /// The description of the storage layout.
    pub encoding: String,
    /// The device memory used, in bytes.
    pub byte_count: usize,
}

/// A value in device memory that the cache can hold. Its clones share that memory.
pub(crate) trait CachedValue: Any + Send {
    /// Returns the device memory used, in bytes.
    fn get_byte_count(&self) -> usize;

    /// Returns the number of rows.
    fn get_row_count(&self) -> usize;

    /// Returns the description of the storage layout.
    fn describe_encoding(&self) -> String;

    /// Whether a clone exists, so that dropping this value would not free its memory.
    fn is_shared(&self) -> bool;
}

struct Entry {
    value: Box<dyn CachedValue>,
    origin: ColumnOrigin,
    /// The value of [`CacheState::clock`] at the last use.
    last_used: u64,
}

struct CacheState {
    entries: LruCache<CacheKey, Entry>,
    loading_keys: HashSet<CacheKey>,
    /// A logical clock that each hit and insertion increments.
    clock: u64,
}

impl Default for CacheState {
    fn default() -> Self {
        Self {
            entries: LruCache::unbounded(),
            loading_keys: HashSet::new(),
            clock: 0,
        }
    }
}

impl CacheState {
    /// Returns the value for `key` and makes it the most recently used.
    fn get_value(&mut self, key: &CacheKey) -> Option<&dyn Any> {
        let entry = self.entries.get_mut(key)?;
        self.clock += 1;
        entry.last_used = self.clock;
        Some(&*entry.value)
    }

    fn insert_value(&mut self, key: CacheKey, value: Box<dyn CachedValue>, origin: ColumnOrigin) {
        self.clock += 1;
        let entry = Entry {
            value,
            origin,
            last_used: self.clock,
        };
        self.entries.put(key, entry);
    }

    fn iter_values(&self) -> impl Iterator<Item = &dyn CachedValue> {
        self.entries.iter().map(|(_, entry)| &*entry.value)
    }

    fn get_byte_count(&self) -> usize {
        self.iter_values().map(CachedValue::get_byte_count).sum()
    }

    /// Removes the least recently used entry that no query holds and whose `last_used` is at most
    /// `max_last_used`. Returns false if there is none.
    fn evict_entry(&mut self, max_last_used: u64) -> bool {
        let evicted_key = (self.entries.iter().rev())
            .take_while(|(_, entry)| entry.last_used <= max_last_used)
            .find(|(_, entry)| !entry.value.is_shared())
            .map(|(key, _)| *key);
        evicted_key.and_then(|key| self.entries.pop(&key)).is_some()
    }
}

/// The resident columns of one device.
#[derive(Default)]
pub(super) struct ResidentCache {
    state: Mutex<CacheState>,
    load_finished: Condvar,
}

impl ResidentCache {
    pub fn get_clock(&self) -> u64 {
        self.state.lock().clock
    }

    /// Whether `key` has an entry. Does not count as a use.
    pub fn contains_key(&self, key: &CacheKey) -> bool {
        self.state.lock().entries.contains(key)
    }

    /// Returns the number of bytes that [`Self::evict_entry`] can free.
    pub fn get_evictable_bytes(&self) -> usize {
        (self.state.lock().iter_values())
            .filter(|value| !value.is_shared())
            .map(CachedValue::get_byte_count)
            .sum()
    }

    /// Removes the least recently used entry that no query holds. Returns false if there is none.
    pub fn evict_entry(&self) -> bool {
        self.state.lock().evict_entry(u64::MAX)
    }

    /// Removes the entries whose origin satisfies `predicate`. Returns false if there is none.
    pub fn remove_where(&self, predicate: impl Fn(&ColumnOrigin) -> bool) -> bool {
        let entries = &mut self.state.lock().entries;
        let removed_keys: Vec<_> = (entries.iter())
            .filter(|(_, entry)| predicate(&entry.origin))
            .map(|(key, _)| *key)
            .collect();
        for key in &removed_keys {
            entries.pop(key);
        }
        !removed_keys.is_empty()
    }

    /// Describes all entries, sorted by source and column name.
    pub fn list_entries(&self) -> Vec<CacheEntry> {
        let mut entries: Vec<_> = (self.state.lock().entries.iter())
            .map(|(_, entry)| CacheEntry {
                source: entry.origin.source.clone(),
                column: entry.origin.column.clone(),
                row_count: entry.value.get_row_count(),
                encoding: entry.value.describe_encoding(),
                byte_count: entry.value.get_byte_count(),
            })
            .collect();
        entries.sort_by(|a, b| (&a.source, &a.column).cmp(&(&b.source, &b.column)));
        entries
    }
}

/// Wakes the queries that wait for the load of `key` when dropped, also after a panic.
struct LoadGuard<'a> {
    cache: &'a ResidentCache,
    key: CacheKey,
}

impl Drop for LoadGuard<'_> {
    fn drop(&mut self) {
        self.cache.state.lock().loading_keys.remove(&self.key);
        self.cache.load_finished.notify_all();
    }
}

/// Returns the cached value for `key`. On a miss, calls `load_value` and caches its result if that
/// fits the budget. Concurrent calls for one key load it once.
///
/// The insertion never evicts an entry used since `context` was created. Otherwise each scan of a
/// table that exceeds the budget would evict the table's own columns.
pub(crate) fn get_or_load<T: CachedValue + Clone>(
    context: &ExecutionContext,
    key: &CacheKey,
    create_origin: impl FnOnce() -> ColumnOrigin,
    load_value: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let cache = &context.gpu.cache;
    let record_scan = |value: T| {
        let resident_bytes = &context.stats.resident_bytes;
        resident_bytes.fetch_add(value.get_byte_count(), Relaxed);
        value
    };
    let mut state = cache.state.lock();
    cache
        .load_finished
        .wait_while(&mut state, |state| state.loading_keys.contains(key));
    if let Some(value) = state.get_value(key) {
        return (value.downcast_ref().cloned().map(record_scan)).ok_or_else(|| {
            let expected_type = std::any::type_name::<T>();
            Error::Internal(format!(
                "the cached value for {key:?} is not a {expected_type}"
            ))
        });
    }
    state.loading_keys.insert(*key);
    drop(state);
    let _guard = LoadGuard { cache, key: *key };
    let origin = create_origin();
    cache.remove_where(|cached| {
        cached.lineage == origin.lineage && cached.version != origin.version || !(cached.is_alive)()
    });
    let value = load_value()?;

    let budget = context.settings.memory_limit / 100 * MAX_RESIDENT_PERCENT;
    let byte_count = value.get_byte_count();
    let mut state = cache.state.lock();
    while state.get_byte_count() + byte_count > budget {
        if byte_count > budget || !state.evict_entry(context.cache_clock_at_start) {
            return Ok(value);
        }
    }
    state.insert_value(*key, Box::new(value.clone()), origin);
    Ok(record_scan(value))
}
