use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Finds values for as long as someone else holds them.
pub(crate) struct WeakMap<K, V> {
    inner: Mutex<Inner<K, V>>,
}

struct Inner<K, V> {
    values: BTreeMap<K, Weak<V>>,
    prune_at: usize,
}

impl<K: Ord, V> WeakMap<K, V> {
    pub fn new() -> Self {
        Self { inner: Mutex::new(Inner { values: BTreeMap::new(), prune_at: 0 }) }
    }

    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.inner.lock().values.get(key)?.upgrade()
    }

    pub fn get_or_insert(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut inner = self.inner.lock();
        if let Some(value) = inner.values.get(&key).and_then(Weak::upgrade) {
            return value;
        }
        if inner.values.len() >= inner.prune_at {
            inner.values.retain(|_, value| value.strong_count() > 0);
            inner.prune_at = 2 * inner.values.len() + 16;
        }
        let value = Arc::new(make());
        inner.values.insert(key, Arc::downgrade(&value));
        value
    }

    pub fn values(&self) -> Vec<Arc<V>> {
        self.inner.lock().values.values().filter_map(Weak::upgrade).collect()
    }
}
