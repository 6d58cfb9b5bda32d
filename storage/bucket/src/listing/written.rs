//! A listing says nothing of a key that write-back has changed since the listing began.

use std::collections::BTreeMap;
use std::ops::Bound;

use crate::BucketMirror;

#[derive(Default)]
pub(crate) struct Written {
    clock: u64,
    /// How many watches began at each time.
    watches: BTreeMap<u64, usize>,
    /// When each was last written. Empty while nothing watches.
    keys: BTreeMap<String, u64>,
}

impl Written {
    /// Call it while holding the writer that records the outcome.
    pub fn add(&mut self, key: &str) {
        self.clock += 1;
        if !self.watches.is_empty() {
            self.keys.insert(key.into(), self.clock);
        }
    }
}

pub(super) struct Watch {
    mirror: BucketMirror,
    since: u64,
}

impl Watch {
    pub fn start(mirror: &BucketMirror) -> Self {
        let written = &mut mirror.state.lock().written;
        *written.watches.entry(written.clock).or_default() += 1;
        Self { mirror: mirror.clone(), since: written.clock }
    }

    pub fn saw(&self, key: &str) -> bool {
        self.mirror.state.lock().written.keys.get(key).is_some_and(|time| *time > self.since)
    }

    pub fn saw_under(&self, prefix: &str) -> bool {
        let written = &self.mirror.state.lock().written;
        let later = written.keys.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        later.take_while(|(key, _)| key.starts_with(prefix)).any(|(_, time)| *time > self.since)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Written { watches, keys, .. } = &mut self.mirror.state.lock().written;
        watches.entry(self.since).and_modify(|count| *count -= 1);
        watches.retain(|_, count| *count > 0);
        let oldest = watches.keys().next().copied().unwrap_or(u64::MAX);
        if oldest > self.since {
            keys.retain(|_, time| *time > oldest);
        }
    }
}
