//! Writes a fresh ext4 file system in one pass. Field offsets are those of the kernel's
//! `Documentation/filesystems/ext4`.
//!
//! The files come first, packed, and then the journal, bitmaps and inode tables. So a root's files
//! lie in the same blocks on disks of different sizes, which can then share them. All that is unused
//! is left as holes and marked as zeroed, so a guest has nothing to initialise. There are no
//! metadata checksums, because the volume below checks every block.

mod allocator;
mod attributes;
mod directory;
mod extents;
mod geometry;
mod groups;
mod inode;
mod numbering;
mod superblock;
mod writer;

use self::geometry::Geometry;
use self::numbering::Numbering;
use self::writer::Writer;
use crate::pieces::{BLOCK_BYTES, Pieces};
use crate::root::{Kind, Root};
use crate::{Error, Result};

/// With no size given, a root gets as much free space again as it uses, and this much more.
const SPARE_BYTES: u64 = 4 << 30;

pub struct FileSystem {
    pub size_bytes: u64,
    pub data_bytes: u64,
    root: Root,
    numbering: Numbering,
    geometry: Geometry,
}

impl FileSystem {
    pub fn plan(mut root: Root, size_bytes: Option<u64>) -> Result<Self> {
        root.add_lost_and_found();
        let numbering = Numbering::new(&root);
        let blocks = numbering.inodes.iter().map(|inode| match &root[inode.node].kind {
            Kind::File(data) => extents::blocks_of(data).iter().map(|r| r.end - r.start).sum(),
            Kind::Directory(_) => 1,
            _ => 0,
        });
        let data_bytes = blocks.sum::<u64>() * BLOCK_BYTES;
        // A block for each file covers its name and attributes, and leaves enough inodes.
        let used_bytes = data_bytes + numbering.inode_count() * BLOCK_BYTES;
        let roomy_bytes = (2 * used_bytes + SPARE_BYTES).next_multiple_of(1 << 30);
        let size_bytes = size_bytes.unwrap_or(roomy_bytes);
        let needed_bytes = geometry::size_that_holds(used_bytes);
        let geometry = Geometry::new(size_bytes, numbering.inode_count(), needed_bytes)?;
        if size_bytes < data_bytes {
            return Err(Error::TooSmall { needed_bytes });
        }
        Ok(Self { size_bytes, data_bytes, root, numbering, geometry })
    }

    pub fn write(self, pieces: &mut Pieces<'_>) -> Result<()> {
        Writer::new(&self.geometry, pieces).write(&self.root, &self.numbering)
    }
}

/// Little-endian fields at the offsets that the format gives. A field takes a value's low bits.
trait Fields {
    fn set_bytes(&mut self, offset: usize, bytes: &[u8]);

    fn set_u16(&mut self, offset: usize, value: impl Into<u64>) {
        self.set_bytes(offset, &value.into().to_le_bytes()[..2]);
    }

    fn set_u32(&mut self, offset: usize, value: impl Into<u64>) {
        self.set_bytes(offset, &value.into().to_le_bytes()[..4]);
    }
}

impl Fields for [u8] {
    fn set_bytes(&mut self, offset: usize, bytes: &[u8]) {
        self[offset..offset + bytes.len()].copy_from_slice(bytes);
    }
}

type Block = [u8; BLOCK_BYTES as usize];
