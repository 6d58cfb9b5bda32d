use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use coppice_log::{Extent, Log, Priority, Segments};
use coppice_runtime::{Cache, CacheReading, Lookups, Weigh};

use crate::{Entry, Node, Subtree, TreeError};

const TYPICAL_NODE_BYTES: u64 = 4 << 10;

trait AnyNode: Any + Weigh + Send + Sync {}

impl<E: Entry> AnyNode for Node<E> {}

/// Reads and writes the nodes of all trees of one kind.
pub struct Nodes<E: Entry> {
    segments: Segments,
    cache: Arc<Cache<Extent, dyn AnyNode>>,
    lookups: Arc<Lookups>,
    /// The most items that a new node gets.
    pub(crate) fanout: usize,
    kind: PhantomData<E>,
}

fn of_kind<E: Entry>(node: Arc<dyn AnyNode>) -> Option<Arc<Node<E>>> {
    (node as Arc<dyn Any + Send + Sync>).downcast().ok()
}

impl<E: Entry> Nodes<E> {
    pub fn new(segments: Segments, cache_bytes: u64, fanout: usize) -> Self {
        assert!(fanout >= 4, "a node must be able to split into halves that branch");
        let cache = Arc::new(coppice_runtime::cache(cache_bytes, TYPICAL_NODE_BYTES));
        Self { segments, cache, lookups: Arc::default(), fanout, kind: PhantomData }
    }

    /// For trees of another kind, within the same cache.
    pub fn for_kind<F: Entry>(&self) -> Nodes<F> {
        let (segments, cache) = (self.segments.clone(), self.cache.clone());
        Nodes {
            segments,
            cache,
            lookups: self.lookups.clone(),
            fanout: self.fanout,
            kind: PhantomData,
        }
    }

    pub fn cache_reading(&self) -> CacheReading {
        self.lookups.reading(self.cache.weight(), self.cache.capacity())
    }

    pub(crate) async fn load(&self, subtree: &Subtree<E::Key>) -> Result<Arc<Node<E>>, TreeError> {
        if let Some(node) = self.cache.get(&subtree.node).and_then(of_kind) {
            self.lookups.hits.add(1);
            return Ok(node);
        }
        self.lookups.misses.add(1);
        let node = Box::pin(self.read(subtree)).await?;
        self.cache.insert(subtree.node, node.clone());
        Ok(node)
    }

    /// For walks, which must not push out the nodes that reads need.
    pub async fn load_once(&self, subtree: &Subtree<E::Key>) -> Result<Arc<Node<E>>, TreeError> {
        // A walk over cached nodes would otherwise never let its thread go.
        tokio::task::consume_budget().await;
        match self.cache.peek(&subtree.node).and_then(of_kind) {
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
