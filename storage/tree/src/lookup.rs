use std::ops::Range;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::entry::overlap;
use crate::{Change, Delta, Entry, Node, Nodes, Subtree, TreeError};

/// Finds what covers a range of keys, through deltas from newest to oldest and then a tree.
pub struct Lookup<E: Entry> {
    found: SmallVec<[E; 4]>,
    /// The keys that no delta so far has spoken of.
    open: SmallVec<[Range<E::Key>; 2]>,
}

impl<E: Entry> Lookup<E> {
    pub fn new(keys: Range<E::Key>) -> Self {
        let open = if keys.is_empty() { smallvec![] } else { smallvec![keys] };
        Self { found: SmallVec::new(), open }
    }

    pub fn consult(&mut self, delta: &Delta<E>) {
        if delta.is_empty() {
            return;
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

    /// The entries within the range, cut to fit it, in key order.
    pub async fn finish(
        mut self,
        nodes: &Nodes<E>,
        root: Option<&Subtree<E::Key>>,
    ) -> Result<SmallVec<[E; 4]>, TreeError> {
        for mut keys in self.open {
            while let Some(leaf) = first_leaf(nodes, root, &keys).await? {
                let Node::Leaf(entries) = &*leaf else { break };
                let first = entries.partition_point(|entry| entry.keys().end <= keys.start);
                self.found.extend(entries[first..].iter().map_while(|entry| {
                    let shared = overlap(&entry.keys(), &keys);
                    (!shared.is_empty()).then(|| entry.slice(shared))
                }));
                keys.start = entries.last().map_or(keys.end.clone(), |last| last.keys().end);
            }
        }
        self.found.sort_by_key(|entry| entry.keys().start);
        Ok(self.found)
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
