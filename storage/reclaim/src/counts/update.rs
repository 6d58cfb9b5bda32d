//! Moving the counts from one set of roots to another, at a cost that follows the change.
//!
//! It works level by level from the top. All changes to a node's count are known and netted before
//! the node is judged, so a node that one root drops and another takes up is never taken for dead.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use coppice_catalog::Transaction;
use coppice_log::Extent;
use coppice_tree::TreeError;
use coppice_volume::{Below, Forest, Tree};
use foldhash::fast::FixedState;

use super::{Counts, RangeCounts};
use crate::ReclaimError;
use crate::survey::Roots;

/// Netted changes beyond this many are stored before the update is complete.
const CHANGES_IN_MEMORY_MAX: usize = 400_000;
const RUNS_PER_TRANSACTION_MAX: usize = 1 << 20;

#[expect(clippy::disallowed_types, reason = "the hasher is fixed, and the keys are sorted for use")]
type NetChanges = std::collections::HashMap<Extent, i64, FixedState>;
/// Net changes to the counts of the nodes that are yet to be judged, by level.
type Frontier = BTreeMap<u8, BTreeMap<Extent, (Tree, i64)>>;

/// What to do about a node that cannot be read.
pub(crate) enum Unreadable<'a> {
    Fail,
    /// Goes on without what lies under it. Such counts must never lead to a deletion.
    Note(&'a mut Vec<(Extent, TreeError)>),
}

impl Counts {
    pub async fn update(
        mut self,
        forest: &Forest,
        roots: &Roots,
        unreadable: &mut Unreadable<'_>,
    ) -> Result<Self, ReclaimError> {
        if self.roots == *roots {
            return Ok(self);
        }
        let mut frontier = Frontier::new();
        let mut finish = self.tables.complete.put(&(), &());
        for (id, root) in self.roots.iter().filter(|(id, root)| roots.get(id) != Some(root)) {
            adjust(&mut frontier, root, -1);
            finish = finish.and(self.tables.roots.delete(id));
        }
        for (id, root) in roots.iter().filter(|(id, root)| self.roots.get(id) != Some(root)) {
            adjust(&mut frontier, root, 1);
            finish = finish.and(self.tables.roots.put(id, root));
        }

        let mut net = NetChanges::default();
        while let Some((_, level)) = frontier.pop_last() {
            for (subtree, by) in self.judge(level, &mut net).await? {
                match (&forest.below(&subtree).await, &mut *unreadable) {
                    (Err(TreeError::Log(error)), _) if error.is_transient() => {
                        return Err(error.clone().into());
                    }
                    (Ok(Below::Trees(children)), _) => {
                        children.iter().for_each(|child| adjust(&mut frontier, child, by));
                    }
                    (Ok(Below::Extents(extents)), _) => {
                        extents.iter().for_each(|extent| add(&mut net, *extent, by))
                    }
                    (Err(error), Unreadable::Note(noted)) => {
                        noted.push((subtree.node(), error.clone()))
                    }
                    (Err(error), _) if by < 0 => {
                        return Err(ReclaimError::DroppedNodeLost(error.clone()));
                    }
                    (Err(error), _) => return Err(error.clone().into()),
                }
                if net.len() >= CHANGES_IN_MEMORY_MAX {
                    self.store_changes(&mut net, self.tables.complete.delete(&())).await?;
                }
            }
        }
        self.store_changes(&mut net, finish).await?;
        self.roots = roots.clone();
        Ok(self)
    }

    /// The nodes of one level that are new (1) or dead (-1).
    async fn judge(
        &self,
        level: BTreeMap<Extent, (Tree, i64)>,
        net: &mut NetChanges,
    ) -> Result<Vec<(Tree, i64)>, ReclaimError> {
        let (mut turned, mut loaded, mut ranges) = (Vec::new(), None, RangeCounts::default());
        for (node, (subtree, by)) in level {
            if loaded.replace(node.segment) != Some(node.segment) {
                ranges = self.ranges(node.segment).await?;
            }
            let before = ranges.at(node.offset);
            let after = before.checked_add_signed(by).ok_or(ReclaimError::CountsDisagree)?;
            add(net, node, by);
            if before == 0 || after == 0 {
                turned.push((subtree, by.signum()));
            }
        }
        // In key order a node meets the one that replaced it, and most of their changes cancel.
        turned.sort_by_key(|(subtree, _)| subtree.rough_start());
        Ok(turned)
    }

    /// Stores `net`, and with the last of it `finish`.
    async fn store_changes(
        &mut self,
        net: &mut NetChanges,
        finish: Transaction,
    ) -> Result<(), ReclaimError> {
        let mut changes: Vec<(Extent, i64)> = net.drain().collect();
        changes.sort_unstable();
        let (mut batch, mut batch_runs) = (Transaction::default(), 0);
        for changes in changes.chunk_by(|(a, _), (b, _)| a.segment == b.segment) {
            if batch_runs >= RUNS_PER_TRANSACTION_MAX {
                let part = std::mem::take(&mut batch).and(self.tables.complete.delete(&()));
                self.store.commit(part).await?;
                batch_runs = 0;
            }
            let segment = changes[0].0.segment;
            let changes = changes.iter().map(|(extent, by)| (extent.stored(), *by));
            let ranges = self.ranges(segment).await?.with(changes);
            let ranges = ranges.ok_or(ReclaimError::CountsDisagree)?;
            batch = batch.and(self.tables.store_ranges(segment, &ranges));
            batch_runs += ranges.run_count();
            match ranges.run_count() {
                0 => self.summaries.remove(&segment),
                _ => self.summaries.insert(segment, ranges.summary()),
            };
            tokio::task::consume_budget().await;
        }
        self.store.commit(batch.and(finish)).await?;
        Ok(())
    }
}

fn adjust(frontier: &mut Frontier, subtree: &Tree, by: i64) {
    let level = frontier.entry(subtree.level()).or_default();
    let (_, net) = level.entry(subtree.node()).or_insert_with(|| (subtree.clone(), 0));
    *net += by;
    if *net == 0 {
        level.remove(&subtree.node());
    }
}

fn add(net: &mut NetChanges, extent: Extent, by: i64) {
    match net.entry(extent) {
        Entry::Occupied(entry) if *entry.get() + by == 0 => _ = entry.remove(),
        entry => *entry.or_insert(0) += by,
    }
}
