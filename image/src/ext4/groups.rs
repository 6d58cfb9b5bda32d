//! Each block group's bitmaps, inode table and descriptor.

use std::ops::Range;

use crc::{CRC_16_MODBUS, Crc};

use super::allocator::{Allocator, count};
use super::geometry::{DESCRIPTOR_BYTES, Geometry};
use super::inode::INODE_BYTES;
use super::{Block, Fields};
use crate::Result;
use crate::pieces::{BLOCK_BYTES, Pieces};

const INODES_UNUSED: u16 = 1;
const BLOCKS_UNUSED: u16 = 2;
const TABLE_ZEROED: u16 = 4;
const CHECKSUM_OFFSET: usize = 0x1e;
static CHECKSUM: Crc<u16> = Crc::<u16>::new(&CRC_16_MODBUS);

#[derive(Default)]
pub struct Group {
    number: u64,
    block_bitmap: u64,
    inode_bitmap: u64,
    inode_table: u64,
    /// Its first inodes, which are the ones in use.
    inodes: Vec<[u8; INODE_BYTES]>,
    directories: u64,
}

impl Group {
    pub fn all(geometry: &Geometry) -> Vec<Self> {
        (0..geometry.groups).map(|number| Self { number, ..Self::default() }).collect()
    }

    /// Places all groups' tables together, which `flex_bg` allows.
    pub fn place_all(
        groups: &mut [Self],
        geometry: &Geometry,
        allocator: &mut Allocator<'_>,
    ) -> Result<()> {
        for group in &mut *groups {
            group.block_bitmap = allocator.exactly(1)?;
        }
        for group in &mut *groups {
            group.inode_bitmap = allocator.exactly(1)?;
        }
        for group in groups {
            group.inode_table = allocator.exactly(geometry.inode_table_blocks())?;
        }
        Ok(())
    }

    pub fn set_inode(&mut self, index: usize, inode: [u8; INODE_BYTES], is_directory: bool) {
        self.inodes.resize(self.inodes.len().max(index + 1), [0; _]);
        self.inodes[index] = inode;
        self.directories += u64::from(is_directory);
    }

    /// Writes the table and whichever bitmaps the kernel cannot work out for itself.
    /// Returns the descriptor.
    pub fn write(
        &self,
        geometry: &Geometry,
        free_blocks: &[Range<u64>],
        uuid: &[u8; 16],
        pieces: &mut Pieces<'_>,
    ) -> Result<[u8; DESCRIPTOR_BYTES as usize]> {
        let Range { start, end } = geometry.group_range(self.number);
        let used_inodes = self.inodes.len() as u64;
        let used_blocks = end - start - count(free_blocks);
        let mut flags = TABLE_ZEROED;
        // `e2fsck` wants a real bitmap for the last group.
        if used_blocks == geometry.header_blocks(self.number) && end < geometry.blocks {
            flags |= BLOCKS_UNUSED;
        } else {
            pieces.write(self.block_bitmap * BLOCK_BYTES, &bitmap(free_blocks))?;
        }
        if used_inodes == 0 {
            flags |= INODES_UNUSED;
        } else {
            let free = used_inodes..geometry.group_inodes;
            pieces.write(self.inode_bitmap * BLOCK_BYTES, &bitmap(&[free]))?;
            pieces.write(self.inode_table * BLOCK_BYTES, self.inodes.as_flattened())?;
        }

        let mut descriptor = [0; DESCRIPTOR_BYTES as usize];
        descriptor.set_u32(0x00, self.block_bitmap);
        descriptor.set_u32(0x04, self.inode_bitmap);
        descriptor.set_u32(0x08, self.inode_table);
        descriptor.set_u16(0x0c, end - start - used_blocks);
        descriptor.set_u16(0x0e, geometry.group_inodes - used_inodes);
        descriptor.set_u16(0x10, self.directories);
        descriptor.set_u16(0x12, flags);
        descriptor.set_u16(0x1c, geometry.group_inodes - used_inodes); // never used
        let number = (self.number as u32).to_le_bytes();
        let covered = [uuid.as_slice(), &number, &descriptor[..CHECKSUM_OFFSET]].concat();
        descriptor.set_u16(CHECKSUM_OFFSET, CHECKSUM.checksum(&covered));
        Ok(descriptor)
    }
}

/// Every bit is set but those of `free`, also past the group's end.
fn bitmap(free: &[Range<u64>]) -> Block {
    let mut bitmap = [u8::MAX; _];
    for bit in free.iter().cloned().flatten() {
        bitmap[bit as usize / 8] &= !(1 << (bit % 8));
    }
    bitmap
}
