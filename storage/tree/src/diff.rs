use std::ops::Range;

use crate::{Entry, Node, Nodes, Subtree, TreeError};

/// The keys at which two trees differ, in order. Shared subtrees are passed over unread.
pub struct Diff<E: Entry> {
    /// What is left of each tree, the first item last.
    sides: [Vec<Item<E>>; 2],
}

enum Item<E: Entry> {
    Subtree(Subtree<E::Key>),
    Entry(E),
}

impl<E: Entry> Item<E> {
    fn keys(&self) -> Range<E::Key> {
        match self {
            Self::Subtree(subtree) => subtree.keys.clone(),
            Self::Entry(entry) => entry.keys(),
        }
    }

    fn level(&self) -> Option<u8> {
        match self {
            Self::Subtree(subtree) => Some(subtree.level),
            Self::Entry(_) => None,
        }
    }
}

impl<E: Entry> Diff<E> {
    pub fn new(roots: [Option<Subtree<E::Key>>; 2]) -> Self {
        Self { sides: roots.map(|root| Vec::from_iter(root.map(Item::Subtree))) }
    }

    /// The next range of keys that differs. It may touch the one before.
    pub async fn next(&mut self, nodes: &Nodes<E>) -> Result<Option<Range<E::Key>>, TreeError> {
        loop {
            // The side whose first item is to be opened, or else reported up to `limit`.
            let (side, limit) = match (self.sides[0].last(), self.sides[1].last()) {
                (None, None) => return Ok(None),
                (Some(_), None) => (0, None),
                (None, Some(_)) => (1, None),
                (Some(Item::Subtree(a)), Some(Item::Subtree(b))) if a.node == b.node => {
                    self.sides.iter_mut().for_each(|side| drop(side.pop()));
                    continue;
                }
                (Some(Item::Entry(a)), Some(Item::Entry(b)))
                    if a.keys().start == b.keys().start =>
                {
                    let keys = a.keys().start..a.keys().end.min(b.keys().end);
                    let differ = a.slice(keys.clone()) != b.slice(keys.clone());
                    (0..2).for_each(|side| self.advance(side, &keys.end));
                    if differ {
                        return Ok(Some(keys));
                    }
                    continue;
                }
                (Some(a), Some(b)) => {
                    let (first, second) = (a.keys(), b.keys());
                    let apart = first.end <= second.start || second.end <= first.start;
                    if !apart && a.level() != b.level() {
                        (usize::from(a.level() < b.level()), None)
                    } else {
                        (
                            usize::from(second.start < first.start),
                            Some(first.start.max(second.start)),
                        )
                    }
                }
            };
            match self.sides[side].last() {
                Some(Item::Subtree(subtree)) => {
                    let node = nodes.load_once(subtree).await?;
                    self.open(side, &node);
                }
                Some(Item::Entry(entry)) => {
                    let Range { start, end } = entry.keys();
                    let end = limit.filter(|limit| *limit < end).unwrap_or(end);
                    self.advance(side, &end);
                    return Ok(Some(start..end));
                }
                None => unreachable!("a side is chosen by its first item"),
            }
        }
    }

    fn open(&mut self, side: usize, node: &Node<E>) {
        let items = &mut self.sides[side];
        items.pop();
        match node {
            Node::Leaf(entries) => items.extend(entries.iter().rev().cloned().map(Item::Entry)),
            Node::Inner(children) => {
                items.extend(children.iter().rev().cloned().map(Item::Subtree))
            }
        }
    }

    /// Drops the part of a side's first entry that lies before `key`.
    fn advance(&mut self, side: usize, key: &E::Key) {
        if let Some(Item::Entry(entry)) = self.sides[side].pop() {
            let rest = key.clone()..entry.keys().end;
            self.sides[side].extend((!rest.is_empty()).then(|| Item::Entry(entry.slice(rest))));
        }
    }
}
