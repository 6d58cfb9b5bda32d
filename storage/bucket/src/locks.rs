use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

/// A lock for each name, which takes no memory while nobody wants it.
#[derive(Default)]
pub(crate) struct Locks<K>(parking_lot::Mutex<BTreeMap<K, Weak<Mutex<()>>>>);

impl<K: Ord> Locks<K> {
    pub async fn lock(&self, name: K) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&name).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(name, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
