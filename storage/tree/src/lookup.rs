use std::ops::Range;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::entry::overlap;
use crate::{Change, Delta, Entry, Node, Nodes, Subtree, TreeError};

/// Finds what covers a range of keys, through deltas from newest to oldest and then a tree.
#[derive(Clone)]
pub struct Lookup<E: Entry> {
    /// Its end comes closer when a layer has too much to say.
    keys: Range<E::Key>,
    count_max: Option<usize>,
    found: SmallVec<[E; 4]>,
    /// The keys that no delta so far has spoken of.
    open: SmallVec<[Range<E::Key>; 2]>,
}

/// All the entries from the start of a lookup up to `end`, cut to fit, in key order.
pub struct Found<E: Entry> {
    pub entries: SmallVec<[E; 4]>,
    pub end: E::Key,
}

impl<E: Entry> Lookup<E> {
    pub fn new(keys: Range<E::Key>) -> Self {
        let open = if keys.is_empty() { smallvec![] } else { smallvec![keys.clone()] };
        Self { keys, count_max: None, found: SmallVec::new(), open }
    }

    /// One that stops short of the end rather than take more than about `count` items from a layer.
    /// It always gets past the start, but may find nothing.
    pub fn limited(keys: Range<E::Key>, count: usize) -> Self {
        Self { count_max: Some(count.max(1)), ..Self::new(keys) }
    }

    /// The first stretch of keys that no delta has spoken of.
    pub fn first_open(&self) -> Option<&Range<E::Key>> {
        self.open.iter().min_by_key(|keys| &keys.start)
    }

    pub fn keys(&self) -> &Range<E::Key> {
        &self.keys
    }

    /// Gives up on the keys from `end` on.
    pub fn end_at(&mut self, end: E::Key) {
        self.keys.end = end.min(self.keys.end.clone());
        let wanted = &self.keys;
        self.open.retain(|keys| {
            *keys = overlap(keys, wanted);
            !Range::is_empty(keys)
        });
        self.found.retain(|entry| entry.keys().start < wanted.end);
        for entry in self.found.iter_mut().filter(|entry| entry.keys().end > wanted.end) {
            *entry = entry.slice(overlap(&entry.keys(), wanted));
        }
    }

    pub fn consult(&mut self, delta: &Delta<E>) {
        if delta.is_empty() || self.open.is_empty() {
            return;
        }
        if let Some(end) = self.count_max.and_then(|count| delta.start_after(&self.keys, count)) {
            self.end_at(end.clone());
        }
        for keys in std::mem::take(&mut self.open) {
            let mut end = keys.end.clone();
            for change in delta.within_descending(&keys) {
                let changed = change.keys();
                self.leave_open(changed.end..std::mem::replace(&mut end, changed.start));
                if let Change::Put(entry) = change {
                    self.found.push(entry);
                }
            }
            self.leave_open(keys.start..end);
        }
    }

    fn leave_open(&mut self, keys: Range<E::Key>) {
        if !keys.is_empty() {
            self.open.push(keys);
        }
    }

    /// What the deltas have said, as if nothing lay under them.
    pub fn into_found(mut self) -> Found<E> {
        self.found.sort_by_key(|entry| entry.keys().start);
        Found { entries: self.found, end: self.keys.end }
    }

    pub async fn finish(
        mut self,
        nodes: &Nodes<E>,
        root: Option<&Subtree<E::Key>>,
    ) -> Result<Found<E>, TreeError> {
        let mut room = self.count_max.unwrap_or(usize::MAX);
        self.open.sort_unstable_by(|a, b| a.start.cmp(&b.start));
        for mut keys in std::mem::take(&mut self.open) {
            while let Some(leaf) = first_leaf(nodes, root, &keys).await? {
                let Node::Leaf(entries) = &*leaf else { break };
                let first = entries.partition_point(|entry| entry.keys().end <= keys.start);
                for entry in &entries[first..] {
                    let shared = overlap(&entry.keys(), &keys);
                    if shared.is_empty() {
                        break;
                    }
                    if room == 0 {
                        self.end_at(shared.start);
                        return Ok(self.into_found());
                    }
                    room -= 1;
                    self.found.push(entry.slice(shared));
                }
                keys.start = entries.last().map_or(keys.end.clone(), |last| last.keys().end);
            }
        }
        Ok(self.into_found())
    }
}

/// The first leaf whose keys overlap `keys`.
async fn first_leaf<E: Entry>(
    nodes: &Nodes<E>,
    root: Option<&Subtree<E::Key>>,
    keys: &Range<E::Key>,
) -> Result<Option<Arc<Node<E>>>, TreeError> {
    let mut next = root.cloned();
    while let Some(subtree) = next.filter(|subtree| !overlap(&subtree.keys, keys).is_empty()) {
        let node = nodes.load(&subtree).await?;
        let Node::Inner(children) = &*node else { return Ok(Some(node)) };
        next = children.get(children.partition_point(|c| c.keys.end <= keys.start)).cloned();
    }
    Ok(None)
}
