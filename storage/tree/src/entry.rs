use std::fmt::Debug;
use std::ops::Range;

use coppice_log::Extent;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What a kind of volume keeps in its tree.
pub trait Entry: Clone + Debug + PartialEq + Send + Sync + 'static {
    /// Stored in each node, so that no node is read as another kind.
    const KIND: u8;

    type Key: Clone + Debug + Ord + Serialize + DeserializeOwned + Send + Sync;
    /// The stored form, which may be relative to the entry before.
    type Packed: Serialize + DeserializeOwned;

    /// Never empty.
    fn keys(&self) -> Range<Self::Key>;

    /// The part that covers `keys`, which lie within [`Self::keys`].
    fn slice(&self, keys: Range<Self::Key>) -> Self;

    /// The stored bytes that this entry keeps alive.
    fn extent(&self) -> Option<Extent>;

    /// The memory that it takes beyond its own size, and roughly what it adds to a stored node.
    fn heap_bytes(&self) -> usize {
        0
    }

    fn key_heap_bytes(_key: &Self::Key) -> usize {
        0
    }

    fn pack(&self, previous: Option<&Self>) -> Self::Packed;

    fn unpack(packed: Self::Packed, previous: Option<&Self>) -> Option<Self>;
}

/// The keys that two ranges share. Empty, and possibly backwards, if they share none.
pub(crate) fn overlap<K: Ord + Clone>(a: &Range<K>, b: &Range<K>) -> Range<K> {
    (&a.start).max(&b.start).clone()..(&a.end).min(&b.end).clone()
}
