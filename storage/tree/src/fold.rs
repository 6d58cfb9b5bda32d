use std::ops::Range;

use coppice_log::Log;

use crate::builder::Builder;
use crate::{Change, Delta, Entry, Node, Nodes, Subtree, TreeError};

impl<E: Entry> Nodes<E> {
    /// Writes to `log` the nodes of a new tree: `root` with `delta` laid over it.
    ///
    /// It reads only the nodes that a change falls into and a few neighbours. A subtree that a
    /// change covers is dropped unread. The nodes are durable after the log's next barrier.
    pub async fn fold(
        &self,
        root: Option<Subtree<E::Key>>,
        delta: &Delta<E>,
        log: &Log,
    ) -> Result<Option<Subtree<E::Key>>, TreeError> {
        let mut rest = delta.changes();
        let next = rest.next();
        let mut merge = Merge { builder: Builder::new(self, log), next, rest, covered_to: None };
        let mut ahead = Vec::from_iter(root);
        while let Some(subtree) = ahead.pop() {
            merge.emit_changes_through(Some(&subtree.keys.start)).await?;
            if merge.covered_to.as_ref().is_some_and(|end| *end >= subtree.keys.end) {
                continue;
            }
            // Changes past the end join the last leaf, or each append would leave a small one.
            let untouched =
                merge.is_clear_of(&subtree.keys) && (merge.next.is_none() || !ahead.is_empty());
            if untouched && merge.builder.can_take_subtree(subtree.level) {
                merge.builder.push_subtree(subtree).await?;
            } else {
                match &*self.load_once(&subtree).await? {
                    Node::Inner(children) => ahead.extend(children.iter().rev().cloned()),
                    Node::Leaf(entries) => entries.iter().for_each(|old| merge.emit_survivors(old)),
                }
            }
            merge.builder.spill().await?;
        }
        merge.emit_changes_through(None).await?;
        merge.builder.finish().await
    }
}

/// Interleaves changes with what they leave of old entries.
struct Merge<'a, E: Entry, I> {
    builder: Builder<'a, E>,
    /// The first change that has not been emitted.
    next: Option<&'a Change<E>>,
    rest: I,
    /// The end of the last change that has. Nothing old before it is left to emit.
    covered_to: Option<E::Key>,
}

impl<'a, E: Entry, I: Iterator<Item = &'a Change<E>>> Merge<'a, E, I> {
    fn is_clear_of(&self, keys: &Range<E::Key>) -> bool {
        self.covered_to.as_ref().is_none_or(|end| *end <= keys.start)
            && self.next.is_none_or(|change| change.keys().start >= keys.end)
    }

    fn emit_change(&mut self, change: &Change<E>) {
        if let Change::Put(entry) = change {
            self.builder.push_entry(entry.clone());
        }
        self.covered_to = Some(change.keys().end);
        self.next = self.rest.next();
    }

    /// Emits the changes that start at or before `key`, or all that are left.
    async fn emit_changes_through(&mut self, key: Option<&E::Key>) -> Result<(), TreeError> {
        while let Some(change) = self.next.filter(|c| key.is_none_or(|key| c.keys().start <= *key))
        {
            self.emit_change(change);
            if self.builder.is_overfull() {
                self.builder.spill().await?;
            }
        }
        Ok(())
    }

    /// Emits the changes that start before `old` ends, and the parts of `old` between them.
    fn emit_survivors(&mut self, old: &E) {
        let keys = old.keys();
        loop {
            let change = self.next.filter(|change| change.keys().start < keys.end);
            let start = self.covered_to.as_ref().map_or(&keys.start, |end| end.max(&keys.start));
            let end = change.map_or(keys.end.clone(), |change| change.keys().start);
            if *start < end {
                self.builder.push_entry(old.slice(start.clone()..end));
            }
            let Some(change) = change else { return };
            self.emit_change(change);
        }
    }
}
