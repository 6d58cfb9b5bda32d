//! The two kinds of tree, for code that treats them alike.

use coppice_log::{Extent, Log, Segments};
use coppice_tree::{Delta, Entry, Node, Nodes, Subtree, TreeError};
use serde::{Deserialize, Serialize};

use crate::BlockRun;
use crate::backlog::Tail;
use crate::keyed::{Item, Key};

/// `None` if the volume holds nothing.
pub type Root = Option<Tree>;

/// A node of either kind, with all that lies under it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tree {
    Blocks(Subtree<u64>),
    Items(Subtree<Key>),
}

macro_rules! field {
    ($tree:expr, $name:ident) => {
        match $tree {
            Tree::Blocks(subtree) => subtree.$name,
            Tree::Items(subtree) => subtree.$name,
        }
    };
}

impl Tree {
    pub fn node(&self) -> Extent {
        field!(self, node)
    }

    pub fn level(&self) -> u8 {
        field!(self, level)
    }

    pub fn data_bytes(&self) -> u64 {
        field!(self, data_bytes)
    }

    /// Sorts nodes close to key order.
    pub fn rough_start(&self) -> (u64, u64) {
        match self {
            Self::Blocks(subtree) => (0, subtree.keys.start),
            Self::Items(subtree) => (subtree.keys.start.object, subtree.keys.start.number),
        }
    }
}

/// What a node keeps alive.
pub enum Below {
    Trees(Vec<Tree>),
    Extents(Vec<Extent>),
}

/// The nodes of all trees, in one cache.
pub struct Forest {
    pub(crate) blocks: Nodes<BlockRun>,
    pub(crate) items: Nodes<Item>,
}

impl Forest {
    pub(crate) fn new(segments: Segments, cache_bytes: u64, fanout: usize) -> Self {
        let blocks = Nodes::new(segments, cache_bytes, fanout);
        Self { items: blocks.for_kind(), blocks }
    }

    pub fn cache_reading(&self) -> coppice_runtime::CacheReading {
        self.blocks.cache_reading()
    }

    pub async fn below(&self, tree: &Tree) -> Result<Below, TreeError> {
        match tree {
            Tree::Blocks(subtree) => below(&self.blocks, subtree, Tree::Blocks).await,
            Tree::Items(subtree) => below(&self.items, subtree, Tree::Items).await,
        }
    }

    /// The bytes of the nodes and data that any of `roots` reaches.
    pub(crate) async fn footprint(&self, roots: &[Root]) -> Result<u64, TreeError> {
        let blocks = Vec::from_iter(roots.iter().filter_map(BlockRun::root).cloned());
        let items = Vec::from_iter(roots.iter().filter_map(Item::root).cloned());
        Ok(self.blocks.footprint(blocks).await? + self.items.footprint(items).await?)
    }

    /// A volume's tails are all of one kind.
    pub(crate) async fn fold(&self, root: Root, tail: &Tail, log: &Log) -> Result<Root, TreeError> {
        if !tail.items.is_empty() {
            let folded = self.items.fold(Item::root(&root).cloned(), &tail.items, log).await?;
            Ok(folded.map(Tree::Items))
        } else if !tail.blocks.is_empty() {
            let folded =
                self.blocks.fold(BlockRun::root(&root).cloned(), &tail.blocks, log).await?;
            Ok(folded.map(Tree::Blocks))
        } else {
            Ok(root)
        }
    }
}

async fn below<E: Entry>(
    nodes: &Nodes<E>,
    subtree: &Subtree<E::Key>,
    as_tree: fn(Subtree<E::Key>) -> Tree,
) -> Result<Below, TreeError> {
    Ok(match &*nodes.load_once(subtree).await? {
        Node::Inner(children) => Below::Trees(children.iter().cloned().map(as_tree).collect()),
        Node::Leaf(entries) => Below::Extents(entries.iter().filter_map(E::extent).collect()),
    })
}

/// Where entries of one kind are found.
pub(crate) trait Planted: Entry {
    fn delta(tail: &Tail) -> &Delta<Self>;

    fn root(root: &Root) -> Option<&Subtree<Self::Key>>;
}

impl Planted for BlockRun {
    fn delta(tail: &Tail) -> &Delta<Self> {
        &tail.blocks
    }

    fn root(root: &Root) -> Option<&Subtree<u64>> {
        if let Some(Tree::Blocks(subtree)) = root { Some(subtree) } else { None }
    }
}

impl Planted for Item {
    fn delta(tail: &Tail) -> &Delta<Self> {
        &tail.items
    }

    fn root(root: &Root) -> Option<&Subtree<Key>> {
        if let Some(Tree::Items(subtree)) = root { Some(subtree) } else { None }
    }
}
