//! The ordered view that rules are written over, whether a tree or a client's cache lies behind it.

use std::ops::Range;

use bytes::Bytes;

use super::{Blob, Content, Item, Key};

pub type Change = coppice_tree::Change<Item>;
pub type Changes = coppice_tree::Delta<Item>;
pub type Found = coppice_tree::Found<Item>;
pub type Lookup = coppice_tree::Lookup<Item>;

/// The most that one step of a scan takes from a layer.
const STEP_ITEMS_MAX: usize = 1024;

pub trait Source: Sync {
    type Error: From<crate::VolumeError> + Send;

    /// Finishes a lookup. Only a limited one may end early, and never at its start.
    fn resolve(&self, lookup: Lookup) -> impl Future<Output = Result<Found, Self::Error>> + Send;

    fn get(&self, key: Key) -> impl Future<Output = Result<Option<Blob>, Self::Error>> + Send {
        async {
            Ok(match self.resolve(Lookup::new(key.alone())).await?.entries.pop() {
                Some(Item { content: Content::Value(value), .. }) => Some(value),
                _ => None,
            })
        }
    }

    /// The first `count` items within `keys`, whose start is moved past them.
    fn take(
        &self,
        keys: &mut Range<Key>,
        count: usize,
    ) -> impl Future<Output = Result<Vec<Item>, Self::Error>> + Send {
        async move {
            let (mut items, mut step) = (Vec::new(), count.min(STEP_ITEMS_MAX));
            while items.len() < count && keys.start < keys.end {
                let found = self.resolve(Lookup::limited(keys.clone(), step)).await?;
                items.extend(found.entries);
                keys.start = found.end;
                // What ended the step may have been deletions.
                step = (2 * step).min(STEP_ITEMS_MAX);
            }
            if let Some(surplus) = items.get(count) {
                keys.start = surplus.key.clone();
                items.truncate(count);
            }
            Ok(items)
        }
    }
}

/// Changes that are being put together, over the state that they start from.
pub struct Draft<'a, S> {
    base: &'a S,
    changes: Changes,
}

impl<'a, S: Source> Draft<'a, S> {
    pub fn new(base: &'a S) -> Self {
        Self { base, changes: Changes::default() }
    }

    pub fn put(&mut self, key: Key, value: Blob) {
        self.put_item(Item { key, content: Content::Value(value) });
    }

    pub fn put_item(&mut self, item: Item) {
        self.changes.apply(Change::Put(item));
    }

    /// A transaction may write one run of at most [`super::RUN_BYTES_MAX`].
    pub fn write(&mut self, object: u64, offset: u64, bytes: Bytes) {
        if !bytes.is_empty() {
            self.put_item(Item::of_bytes(object, offset, bytes));
        }
    }

    pub fn remove(&mut self, key: Key) {
        self.clear(key.alone());
    }

    pub fn clear(&mut self, keys: Range<Key>) {
        if !keys.is_empty() {
            self.changes.apply(Change::Clear(keys));
        }
    }

    pub fn into_changes(self) -> Changes {
        self.changes
    }
}

impl<S: Source> Source for Draft<'_, S> {
    type Error = S::Error;

    fn resolve(&self, mut lookup: Lookup) -> impl Future<Output = Result<Found, S::Error>> + Send {
        lookup.consult(&self.changes);
        self.base.resolve(lookup)
    }
}
