use coppice_log::Log;

use crate::{Entry, Node, Nodes, Subtree, TreeError};

/// A leaf of large entries ends once it holds this much.
const LEAF_HEAP_BYTES_MAX: usize = 128 << 10;

/// Writes a tree from entries and whole subtrees that arrive in key order.
pub(crate) struct Builder<'a, E: Entry> {
    nodes: &'a Nodes<E>,
    log: &'a Log,
    /// Waiting for a leaf.
    entries: Vec<E>,
    /// Waiting for a parent, by their own level. Higher levels hold lower keys.
    subtrees: Vec<Vec<Subtree<E::Key>>>,
}

impl<'a, E: Entry> Builder<'a, E> {
    pub fn new(nodes: &'a Nodes<E>, log: &'a Log) -> Self {
        Self { nodes, log, entries: Vec::new(), subtrees: Vec::new() }
    }

    pub fn push_entry(&mut self, entry: E) {
        self.entries.push(entry);
    }

    /// Whether a subtree of `level` can follow without leaving a nearly empty node before it.
    pub fn can_take_subtree(&self, level: u8) -> bool {
        let fanout = self.nodes.fanout;
        let mut carried = 0;
        (0..=level).all(|level| {
            let count = self.waiting(level) + carried;
            carried = count.div_ceil(fanout);
            count == 0 || count >= (fanout / 4).max(2)
        })
    }

    pub async fn push_subtree(&mut self, subtree: Subtree<E::Key>) -> Result<(), TreeError> {
        for level in 0..=subtree.level {
            self.write_all(level).await?;
        }
        self.await_parent(subtree);
        Ok(())
    }

    /// Whether [`Self::spill`] has work to do.
    pub fn is_overfull(&self) -> bool {
        self.entries.len() >= 2 * self.nodes.fanout
    }

    /// Writes nodes wherever so much is waiting that what stays behind fills another.
    pub async fn spill(&mut self) -> Result<(), TreeError> {
        let mut level = 0;
        while usize::from(level) <= self.subtrees.len() {
            while self.waiting(level) >= 2 * self.nodes.fanout {
                // Not full, so that the next few insertions split nothing.
                self.write_node(level, self.nodes.fanout * 3 / 4).await?;
            }
            level += 1;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Option<Subtree<E::Key>>, TreeError> {
        let mut level = 0;
        while !self.entries.is_empty() || self.subtrees.iter().map(Vec::len).sum::<usize>() > 1 {
            self.write_all(level).await?;
            level += 1;
        }
        Ok(self.subtrees.into_iter().flatten().next())
    }

    /// How many items wait for a node of `level`.
    fn waiting(&self, level: u8) -> usize {
        match usize::from(level).checked_sub(1) {
            None => self.entries.len(),
            Some(below) => self.subtrees.get(below).map_or(0, Vec::len),
        }
    }

    /// Divides what waits for `level` evenly among as few nodes as hold it.
    async fn write_all(&mut self, level: u8) -> Result<(), TreeError> {
        for nodes_left in (1..=self.waiting(level).div_ceil(self.nodes.fanout)).rev() {
            self.write_node(level, self.waiting(level) / nodes_left).await?;
        }
        Ok(())
    }

    async fn write_node(&mut self, level: u8, mut count: usize) -> Result<(), TreeError> {
        while count > 0 {
            let taken = if level == 0 { self.fitting_a_leaf(count) } else { count };
            let node = match usize::from(level).checked_sub(1) {
                None => Node::Leaf(self.entries.drain(..taken).collect()),
                Some(below) => Node::Inner(self.subtrees[below].drain(..taken).collect()),
            };
            let subtree = self.nodes.write(self.log, node).await?;
            self.await_parent(subtree);
            count -= taken;
        }
        Ok(())
    }

    fn fitting_a_leaf(&self, count_max: usize) -> usize {
        let mut heap_bytes = 0;
        let has_room = |entry: &&E| {
            heap_bytes += entry.heap_bytes();
            heap_bytes - entry.heap_bytes() < LEAF_HEAP_BYTES_MAX
        };
        self.entries[..count_max].iter().take_while(has_room).count()
    }

    fn await_parent(&mut self, subtree: Subtree<E::Key>) {
        let level = usize::from(subtree.level);
        self.subtrees.resize_with(self.subtrees.len().max(level + 1), Vec::new);
        self.subtrees[level].push(subtree);
    }
}
