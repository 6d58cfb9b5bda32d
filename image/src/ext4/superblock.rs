//! The superblocks of the file system and of its journal.

use std::time::SystemTime;

use super::Fields;
use super::geometry::{GROUP_BLOCKS, Geometry};
use super::inode::{Body, EXTRA_BYTES, INODE_BYTES};
use super::numbering::{FIRST_FREE_INODE, JOURNAL_INODE};
use crate::Result;
use crate::pieces::{BLOCK_BYTES, Pieces};

const SUPERBLOCK_BYTES: usize = 1024;
/// has_journal, ext_attr, dir_index.
const COMPATIBLE_FEATURES: u32 = 0x4 | 0x8 | 0x20;
/// filetype, extent, flex_bg.
const INCOMPATIBLE_FEATURES: u32 = 0x2 | 0x40 | 0x200;
/// sparse_super, large_file, huge_file, uninit_bg, dir_nlink, extra_isize.
const READ_ONLY_FEATURES: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;

pub struct Superblock<'a> {
    pub geometry: &'a Geometry,
    pub uuid: [u8; 16],
    pub used_blocks: u64,
    pub used_inodes: u64,
    pub journal: &'a Body,
}

impl Superblock<'_> {
    /// Writes it, and the groups' descriptors after it, in every group that has a copy.
    pub fn write(&self, descriptors: &[u8], pieces: &mut Pieces<'_>) -> Result<()> {
        let mut bytes = self.encode();
        for group in (0..self.geometry.groups).filter(|&g| self.geometry.header_blocks(g) > 0) {
            let start = group * GROUP_BLOCKS * BLOCK_BYTES;
            bytes.set_u16(0x5a, group.min(u16::MAX.into()));
            // The first comes after the boot sectors.
            pieces.write(start.max(SUPERBLOCK_BYTES as u64), &bytes)?;
            pieces.write(start + BLOCK_BYTES, descriptors)?;
        }
        Ok(())
    }

    fn encode(&self) -> [u8; SUPERBLOCK_BYTES] {
        let Self { geometry, journal, .. } = self;
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs());
        let block_shift = BLOCK_BYTES.ilog2() - 10;
        let mut bytes = [0; SUPERBLOCK_BYTES];
        bytes.set_u32(0x00, geometry.inodes());
        bytes.set_u32(0x04, geometry.blocks);
        bytes.set_u32(0x0c, geometry.blocks - self.used_blocks);
        bytes.set_u32(0x10, geometry.inodes() - self.used_inodes);
        bytes.set_u32(0x18, block_shift);
        bytes.set_u32(0x1c, block_shift); // of clusters
        bytes.set_u32(0x20, GROUP_BLOCKS);
        bytes.set_u32(0x24, GROUP_BLOCKS); // clusters
        bytes.set_u32(0x28, geometry.group_inodes);
        bytes.set_u32(0x30, now); // written
        bytes.set_u16(0x36, u16::MAX); // no check after some number of mounts
        bytes.set_u16(0x38, 0xef53_u16); // magic
        bytes.set_u16(0x3a, 1_u16); // clean
        bytes.set_u16(0x3c, 2_u16); // an error makes it read-only
        bytes.set_u32(0x40, now); // checked
        bytes.set_u32(0x4c, 1_u32); // revision
        bytes.set_u32(0x54, FIRST_FREE_INODE);
        bytes.set_u16(0x58, INODE_BYTES as u64);
        bytes.set_u32(0x5c, COMPATIBLE_FEATURES);
        bytes.set_u32(0x60, INCOMPATIBLE_FEATURES);
        bytes.set_u32(0x64, READ_ONLY_FEATURES);
        bytes.set_bytes(0x68, &self.uuid);
        bytes.set_u32(0xe0, JOURNAL_INODE);
        bytes.set_bytes(0xec, &rand::random::<[u8; 16]>()); // seed of the directory hash
        bytes.set_bytes(0xfc, &[1, 1]); // that hash is half MD4; the journal's map is copied below
        bytes.set_u32(0x100, 0x4 | 0x8_u32); // mount with user_xattr and acl
        bytes.set_u32(0x108, now); // made
        bytes.set_bytes(0x10c, &journal.map);
        bytes.set_u32(0x14c, journal.size_bytes);
        bytes.set_u16(0x15c, EXTRA_BYTES); // least
        bytes.set_u16(0x15e, EXTRA_BYTES); // wanted
        bytes.set_u32(0x160, 2_u32); // the directory hash takes bytes as unsigned
        bytes.set_bytes(0x174, &[4]); // 2^4 groups are allocated from as one
        bytes
    }
}

/// The start of an empty journal. Its fields are big-endian.
pub fn journal_header(blocks: u64, uuid: &[u8; 16]) -> Vec<u8> {
    let mut bytes = vec![0; SUPERBLOCK_BYTES];
    let mut set = |offset, value: u32| bytes.set_bytes(offset, &value.to_be_bytes());
    set(0x00, 0xc03b_3998); // magic
    set(0x04, 4); // a superblock of version 2
    set(0x0c, BLOCK_BYTES as u32);
    set(0x10, blocks as u32);
    set(0x14, 1); // the log's first block
    set(0x18, 1); // the first transaction
    set(0x40, 1); // file systems that use it
    bytes.set_bytes(0x30, uuid);
    bytes
}
