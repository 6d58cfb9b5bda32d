//! How a disk is divided into block groups.

use std::ops::Range;

use super::inode::INODE_BYTES;
use crate::pieces::BLOCK_BYTES;
use crate::{Error, Result};

/// What one bitmap block can count, of blocks or of inodes.
pub const GROUP_BLOCKS: u64 = 8 * BLOCK_BYTES;
pub const DESCRIPTOR_BYTES: u64 = 32;
const INODES_PER_BLOCK: u64 = BLOCK_BYTES / INODE_BYTES as u64;
/// As `mke2fs` has it.
const BLOCKS_PER_INODE: u64 = 4;
/// The least that the kernel accepts.
const JOURNAL_BLOCKS_MIN: u64 = 1024;
const JOURNAL_BLOCKS_MAX: u64 = 64 << 10;

pub struct Geometry {
    pub blocks: u64,
    pub groups: u64,
    pub group_inodes: u64,
    /// What to suggest if the files turn out not to fit.
    needed_bytes: u64,
}

/// A size with room for `used_bytes` beside the journal and the tables.
pub fn size_that_holds(used_bytes: u64) -> u64 {
    used_bytes + used_bytes / 6 + 2 * JOURNAL_BLOCKS_MIN * BLOCK_BYTES
}

impl Geometry {
    pub fn new(size_bytes: u64, inodes_used: u64, needed_bytes: u64) -> Result<Self> {
        let mut blocks = size_bytes / BLOCK_BYTES;
        if blocks > u32::MAX.into() {
            return Err(Error::TooLarge);
        }
        let mut geometry = Self { blocks, groups: 0, group_inodes: 0, needed_bytes };
        geometry.groups = blocks.div_ceil(GROUP_BLOCKS);
        // A last group must hold more than its copy of the descriptors.
        if blocks % GROUP_BLOCKS <= 2 * (1 + geometry.descriptor_blocks()) {
            blocks -= blocks % GROUP_BLOCKS;
            (geometry.blocks, geometry.groups) = (blocks, blocks / GROUP_BLOCKS);
        }
        let inodes = (blocks / BLOCKS_PER_INODE).max(2 * inodes_used);
        let group_inodes = inodes.div_ceil(geometry.groups.max(1));
        geometry.group_inodes = group_inodes.next_multiple_of(INODES_PER_BLOCK).min(GROUP_BLOCKS);
        if blocks <= JOURNAL_BLOCKS_MIN || geometry.inodes() < inodes_used {
            return Err(geometry.too_small());
        }
        Ok(geometry)
    }

    pub fn too_small(&self) -> Error {
        let more_than_now = (self.blocks + self.blocks / 8) * BLOCK_BYTES;
        Error::TooSmall { needed_bytes: self.needed_bytes.max(more_than_now) }
    }

    pub fn inodes(&self) -> u64 {
        self.groups * self.group_inodes
    }

    pub fn inode_table_blocks(&self) -> u64 {
        self.group_inodes / INODES_PER_BLOCK
    }

    pub fn journal_blocks(&self) -> u64 {
        (self.blocks / 64).clamp(JOURNAL_BLOCKS_MIN, JOURNAL_BLOCKS_MAX)
    }

    pub fn group_range(&self, group: u64) -> Range<u64> {
        group * GROUP_BLOCKS..((group + 1) * GROUP_BLOCKS).min(self.blocks)
    }

    /// The blocks at a group's start that copy the superblock and descriptors: none, except in
    /// group 0 and the powers of 3, 5 and 7.
    pub fn header_blocks(&self, group: u64) -> u64 {
        let is_power_of = |base: u64| base.pow(group.ilog(base)) == group;
        let has_copy = group == 0 || [3, 5, 7].into_iter().any(is_power_of);
        if has_copy { 1 + self.descriptor_blocks() } else { 0 }
    }

    fn descriptor_blocks(&self) -> u64 {
        (self.groups * DESCRIPTOR_BYTES).div_ceil(BLOCK_BYTES)
    }
}
