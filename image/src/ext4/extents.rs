//! The tree that maps a file's blocks to the disk's.

use std::ops::Range;

use super::inode::MAP_BYTES;
use super::{Block, Fields};
use crate::Result;
use crate::pieces::BLOCK_BYTES;
use crate::root::Data;

const MAGIC: u16 = 0xf30a;
/// Of a node's header, and of each of its entries.
const ENTRY_BYTES: usize = 12;

/// At most 32,768 blocks, which holds for any stretch of one group.
pub struct Extent {
    pub file_block: u64,
    pub disk_blocks: Range<u64>,
}

impl Extent {
    pub fn file_bytes(&self) -> Range<u64> {
        let count = self.disk_blocks.end - self.disk_blocks.start;
        self.file_block * BLOCK_BYTES..(self.file_block + count) * BLOCK_BYTES
    }
}

/// The blocks of a file that hold any data.
pub fn blocks_of(data: &Data) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for run in &data.runs {
        let blocks = run.offset / BLOCK_BYTES..(run.offset + run.length).div_ceil(BLOCK_BYTES);
        match ranges.last_mut() {
            Some(last) if last.end >= blocks.start => last.end = blocks.end,
            _ => ranges.push(blocks),
        }
    }
    ranges
}

/// The tree's top, for the inode. Lower nodes go to `store`, which says where it put each.
pub fn build_tree(
    extents: &[Extent],
    mut store: impl FnMut(&Block) -> Result<u64>,
) -> Result<[u8; MAP_BYTES]> {
    let leaf_entry = |extent: &Extent| {
        let mut entry = [0; ENTRY_BYTES];
        entry.set_u32(0, extent.file_block);
        entry.set_u16(4, extent.disk_blocks.end - extent.disk_blocks.start);
        entry.set_u32(8, extent.disk_blocks.start);
        entry
    };
    let mut entries: Vec<_> = extents.iter().map(leaf_entry).collect();
    let mut depth = 0;
    while entries.len() > capacity(MAP_BYTES) {
        let index_entry = |children: &[[u8; ENTRY_BYTES]]| {
            let mut entry = [0; ENTRY_BYTES];
            // It starts at the same block of the file as its first child.
            entry.set_bytes(0, &children[0][..4]);
            entry.set_u32(4, store(&node(children, depth))?);
            Ok(entry)
        };
        let nodes = entries.chunks(capacity(BLOCK_BYTES as usize));
        entries = nodes.map(index_entry).collect::<Result<_>>()?;
        depth += 1;
    }
    Ok(node(&entries, depth))
}

fn capacity(node_bytes: usize) -> usize {
    node_bytes / ENTRY_BYTES - 1
}

fn node<const BYTES: usize>(entries: &[[u8; ENTRY_BYTES]], depth: u16) -> [u8; BYTES] {
    let mut node = [0; BYTES];
    node.set_u16(0, MAGIC);
    node.set_u16(2, entries.len() as u64);
    node.set_u16(4, capacity(BYTES) as u64);
    node.set_u16(6, depth);
    node.set_bytes(ENTRY_BYTES, entries.as_flattened());
    node
}
