//! What several trees hold together.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use coppice_log::{Extent, SegmentId};

use crate::{Entry, Node, Nodes, Subtree, TreeError};

/// A walk over all the trees at once, in key order. Whatever they share lies at the same keys in each.
struct Sweep<K> {
    /// A parent comes before all that it could hold, so a node's copies meet here as one.
    subtrees: BTreeMap<(K, Reverse<u8>, Extent), Subtree<K>>,
    /// By where they start: the end of each entry of an opened leaf.
    entries: BTreeMap<(K, Extent), K>,
    /// By its first stored byte: the stored end and the last key of what has been counted.
    counted: BTreeMap<(SegmentId, u32), (u32, K)>,
    prune_at: usize,
    /// No entry that has been counted ends later.
    reach: Option<K>,
    bytes: u64,
}

impl<E: Entry> Nodes<E> {
    /// The bytes of the nodes and data that any of `roots` reaches. What they share at the same key
    /// counts once. It reads the inner nodes, and only those leaves at whose keys the trees differ.
    pub async fn footprint(
        &self,
        roots: impl IntoIterator<Item = Subtree<E::Key>>,
    ) -> Result<u64, TreeError> {
        let mut sweep = Sweep::new();
        roots.into_iter().for_each(|root| sweep.add(root));
        while let Some((_, subtree)) = sweep.subtrees.pop_first() {
            sweep.count_entries(Some(&subtree.keys.start));
            sweep.bytes += u64::from(subtree.node.length);
            if subtree.level == 0 && sweep.is_alone(&subtree) {
                sweep.bytes += subtree.data_bytes;
                continue;
            }
            match &*self.load_once(&subtree).await? {
                Node::Inner(children) => children.iter().cloned().for_each(|it| sweep.add(it)),
                Node::Leaf(entries) => sweep.entries.extend(entries.iter().filter_map(|entry| {
                    let keys = entry.keys();
                    Some(((keys.start, entry.extent()?), keys.end))
                })),
            }
        }
        sweep.count_entries(None);
        Ok(sweep.bytes)
    }
}

impl<K: Ord + Clone> Sweep<K> {
    fn new() -> Self {
        let (subtrees, entries, counted) = Default::default();
        Self { subtrees, entries, counted, prune_at: 0, reach: None, bytes: 0 }
    }

    fn add(&mut self, subtree: Subtree<K>) {
        let place = (subtree.keys.start.clone(), Reverse(subtree.level), subtree.node);
        self.subtrees.insert(place, subtree);
    }

    fn is_alone(&self, Subtree { keys, .. }: &Subtree<K>) -> bool {
        self.reach.as_ref().is_none_or(|reach| *reach <= keys.start)
            && self.subtrees.keys().next().is_none_or(|(next, ..)| *next >= keys.end)
            && self.entries.keys().next().is_none_or(|(next, _)| *next >= keys.end)
    }

    fn count_entries(&mut self, before: Option<&K>) {
        while let Some(first) = self.entries.first_entry()
            && before.is_none_or(|before| first.key().0 < *before)
        {
            let ((start, extent), end) = first.remove_entry();
            if self.counted.len() >= self.prune_at {
                self.counted.retain(|_, (_, end)| *end > start);
                self.prune_at = 2 * self.counted.len() + 64;
            }
            // Slices of one extent are in the same order by key and by offset.
            let (stored, segment) = (extent.stored(), extent.segment);
            let earlier = self.counted.range((segment, 0)..=(segment, stored.start)).next_back();
            let counted_end = earlier.map_or(0, |(_, (end, _))| *end).max(stored.start);
            if counted_end < stored.end {
                let new = u64::from(stored.end - counted_end);
                self.bytes += new * u64::from(extent.length) / stored.len() as u64;
                self.counted.insert((segment, stored.start), (stored.end, end.clone()));
            }
            self.reach = self.reach.take().max(Some(end));
        }
    }
}
