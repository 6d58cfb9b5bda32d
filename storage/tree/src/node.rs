use std::ops::Range;

use coppice_log::Extent;
use coppice_runtime::Weigh;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Entry, TreeError};

const FORMAT_VERSION: u8 = 1;
/// What the cache and the allocator spend on a node beyond its items.
const OVERHEAD_BYTES: usize = 192;

/// A reference to a node, with what can be said of it without reading it. A root is one too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subtree<K> {
    /// From the start of its first entry to the end of its last.
    pub keys: Range<K>,
    pub node: Extent,
    /// Leaves are level 0.
    pub level: u8,
    /// The length of all the extents under it.
    pub data_bytes: u64,
}

/// Its items are in key order, and there is at least one.
#[derive(Debug, PartialEq)]
pub enum Node<E: Entry> {
    Leaf(Vec<E>),
    Inner(Vec<Subtree<E::Key>>),
}

impl<E: Entry> Weigh for Node<E> {
    fn weight_bytes(&self) -> u64 {
        let items = match self {
            Self::Leaf(entries) => {
                size_of_val(&entries[..]) + entries.iter().map(E::heap_bytes).sum::<usize>()
            }
            Self::Inner(children) => {
                let ends = children.iter().flat_map(|child| [&child.keys.start, &child.keys.end]);
                size_of_val(&children[..]) + ends.map(E::key_heap_bytes).sum::<usize>()
            }
        };
        (OVERHEAD_BYTES + items) as u64
    }
}

impl<E: Entry> Node<E> {
    /// The reference to this node if it were stored at `node`. `None` if it has no items.
    pub(crate) fn subtree(&self, node: Extent) -> Option<Subtree<E::Key>> {
        Some(match self {
            Self::Leaf(entries) => Subtree {
                keys: entries.first()?.keys().start..entries.last()?.keys().end,
                node,
                level: 0,
                data_bytes: entries.iter().filter_map(E::extent).map(|e| u64::from(e.length)).sum(),
            },
            Self::Inner(children) => Subtree {
                keys: children.first()?.keys.start.clone()..children.last()?.keys.end.clone(),
                node,
                level: children.first()?.level.checked_add(1)?,
                data_bytes: children.iter().try_fold(0, |sum, c| c.data_bytes.checked_add(sum))?,
            },
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let start = |inner: bool, count: usize| {
            let mut bytes = Vec::with_capacity(16 * count + 16);
            bytes.extend([FORMAT_VERSION, E::KIND, inner.into()]);
            append(bytes, &count)
        };
        match self {
            Self::Leaf(entries) => {
                let previous = std::iter::once(None).chain(entries.iter().map(Some));
                let packed = entries.iter().zip(previous).map(|(entry, before)| entry.pack(before));
                packed.fold(start(false, entries.len()), |bytes, item| append(bytes, &item))
            }
            Self::Inner(children) => children.iter().fold(start(true, children.len()), append),
        }
    }

    /// Parses the bytes of `node`.
    pub fn decode(bytes: &[u8], node: Extent) -> Result<Self, TreeError> {
        match bytes {
            [FORMAT_VERSION, kind, inner @ (0 | 1), items @ ..] if *kind == E::KIND => {
                Self::decode_items(*inner == 1, items).ok_or(TreeError::Malformed(node))
            }
            [version, ..] if *version > FORMAT_VERSION => Err(TreeError::NewerFormat(*version)),
            _ => Err(TreeError::Malformed(node)),
        }
    }

    fn decode_items(inner: bool, mut bytes: &[u8]) -> Option<Self> {
        let count = take(&mut bytes).filter(|count| (1..=bytes.len()).contains(count))?;
        let node = if inner {
            let mut children: Vec<Subtree<E::Key>> = Vec::with_capacity(count);
            for _ in 0..count {
                let child: Subtree<E::Key> = take(&mut bytes)?;
                let follows = |last: &Subtree<E::Key>| {
                    last.keys.end <= child.keys.start && last.level == child.level
                };
                (!child.keys.is_empty() && children.last().is_none_or(follows)).then_some(())?;
                children.push(child);
            }
            Self::Inner(children)
        } else {
            let mut entries: Vec<E> = Vec::with_capacity(count);
            for _ in 0..count {
                entries.push(E::unpack(take(&mut bytes)?, entries.last())?);
            }
            Self::Leaf(entries)
        };
        bytes.is_empty().then_some(node)
    }
}

#[expect(clippy::expect_used, reason = "items are plain data, and a Vec never runs out")]
fn append(bytes: Vec<u8>, item: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(item, bytes).expect("an item can be encoded")
}

fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let (item, rest) = postcard::take_from_bytes(bytes).ok()?;
    *bytes = rest;
    Some(item)
}
