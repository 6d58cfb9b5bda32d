use std::sync::Arc;

use coppice_log::{Extent, Log, Priority, Segments};
use coppice_runtime::Cache;

use crate::{Entry, Node, Subtree, TreeError};

const TYPICAL_NODE_BYTES: u64 = 4 << 10;

/// Reads and writes the nodes of all trees of one kind, through one cache.
pub struct Nodes<E: Entry> {
    segments: Segments,
    cache: Cache<Extent, Node<E>>,
    /// The most items that a new node gets.
    pub(crate) fanout: usize,
}

impl<E: Entry> Nodes<E> {
    pub fn new(segments: Segments, cache_bytes: u64, fanout: usize) -> Self {
        assert!(fanout >= 4, "a node must be able to split into halves that branch");
        Self { segments, cache: coppice_runtime::cache(cache_bytes, TYPICAL_NODE_BYTES), fanout }
    }

    pub(crate) async fn load(&self, subtree: &Subtree<E::Key>) -> Result<Arc<Node<E>>, TreeError> {
        if let Some(node) = self.cache.get(&subtree.node) {
            return Ok(node);
        }
        let node = Box::pin(self.read(subtree)).await?;
        self.cache.insert(subtree.node, node.clone());
        Ok(node)
    }

    /// For walks, which must not push out the nodes that reads need.
    pub async fn load_once(&self, subtree: &Subtree<E::Key>) -> Result<Arc<Node<E>>, TreeError> {
        // A walk over cached nodes would otherwise never let its thread go.
        tokio::task::consume_budget().await;
        match self.cache.peek(&subtree.node) {
            Some(node) => Ok(node),
            None => self.read(subtree).await,
        }
    }

    async fn read(&self, subtree: &Subtree<E::Key>) -> Result<Arc<Node<E>>, TreeError> {
        let mut bytes = vec![0; subtree.node.length as usize];
        if !self.segments.read_now(subtree.node, &mut bytes) {
            self.segments.read(subtree.node, &mut bytes).await?;
        }
        let node = Node::decode(&bytes, subtree.node)?;
        if node.subtree(subtree.node).as_ref() != Some(subtree) {
            return Err(TreeError::Malformed(subtree.node));
        }
        Ok(Arc::new(node))
    }

    pub(crate) async fn write(
        &self,
        log: &Log,
        node: Node<E>,
    ) -> Result<Subtree<E::Key>, TreeError> {
        let bytes = node.encode();
        let written = log.turn().await.append(&[], &[&bytes], Priority::Upkeep, drop).await?;
        let extent = written.wait().await?.payload;
        let subtree = node.subtree(extent).ok_or(TreeError::Malformed(extent))?;
        self.cache.insert(extent, Arc::new(node));
        Ok(subtree)
    }
}
