//! An inode's 256 bytes.

use super::Fields;
use crate::error::EntryError;
use crate::pieces::{BLOCK_BYTES, SECTOR_BYTES};
use crate::root::{Attributes, DeviceNumber, Kind, Time};

pub const INODE_BYTES: usize = 256;
/// Holds the top of the extent tree, a short link's target, or a device's number.
pub const MAP_BYTES: usize = 60;
/// The fields beyond the original 128 bytes.
pub const EXTRA_BYTES: u16 = 32;
/// What is left for extended attributes.
pub const SPARE_BYTES: usize = INODE_BYTES - 128 - EXTRA_BYTES as usize;
pub const REGULAR: FileType = FileType { mode: 0o100000, in_directory: 1 };
pub const DIRECTORY: FileType = FileType { mode: 0o040000, in_directory: 2 };
const HAS_EXTENTS: u32 = 0x8_0000;

#[derive(Clone, Copy)]
pub struct FileType {
    pub mode: u16,
    pub in_directory: u8,
}

impl FileType {
    pub fn of(kind: &Kind) -> Self {
        let (mode, in_directory) = match kind {
            Kind::File(_) => return REGULAR,
            Kind::Directory(_) => return DIRECTORY,
            Kind::CharacterDevice(_) => (0o020000, 3),
            Kind::BlockDevice(_) => (0o060000, 4),
            Kind::Fifo => (0o010000, 5),
            Kind::Socket => (0o140000, 6),
            Kind::Symlink(_) => (0o120000, 7),
        };
        Self { mode, in_directory }
    }
}

/// What an inode says of its contents.
pub struct Body {
    pub size_bytes: u64,
    /// With those of the extent tree.
    pub blocks: u64,
    pub map: [u8; MAP_BYTES],
    pub has_extents: bool,
}

impl Body {
    /// For contents shorter than the map.
    pub fn inline(contents: &[u8]) -> Self {
        let mut map = [0; MAP_BYTES];
        map.set_bytes(0, contents);
        Self { size_bytes: contents.len() as u64, blocks: 0, map, has_extents: false }
    }

    pub fn device(DeviceNumber { major, minor }: DeviceNumber) -> Result<Self, EntryError> {
        let mut body = Self::inline(&[]);
        match (major, minor) {
            (..0x100, ..0x100) => body.map.set_u32(0, major << 8 | minor),
            (..0x1000, ..0x10_0000) => {
                body.map.set_u32(4, (minor >> 8) << 20 | major << 8 | minor & 0xff);
            }
            _ => return Err(EntryError::DeviceNumber),
        }
        Ok(body)
    }
}

pub struct Inode<'a> {
    pub file_type: FileType,
    pub attributes: &'a Attributes,
    pub links: u16,
    pub body: &'a Body,
    pub attribute_block: Option<u64>,
    pub spare: [u8; SPARE_BYTES],
}

impl Inode<'_> {
    pub fn encode(&self) -> [u8; INODE_BYTES] {
        let Self { attributes, body, .. } = self;
        let blocks = body.blocks + u64::from(self.attribute_block.is_some());
        let sectors = blocks * (BLOCK_BYTES / SECTOR_BYTES);
        let mut bytes = [0; INODE_BYTES];
        bytes.set_u16(0x00, self.file_type.mode | attributes.mode);
        bytes.set_u16(0x02, attributes.uid);
        bytes.set_u16(0x78, attributes.uid >> 16);
        bytes.set_u16(0x18, attributes.gid);
        bytes.set_u16(0x7a, attributes.gid >> 16);
        bytes.set_u32(0x04, body.size_bytes);
        bytes.set_u32(0x6c, body.size_bytes >> 32);
        bytes.set_u32(0x1c, sectors);
        bytes.set_u16(0x74, sectors >> 32);
        bytes.set_u16(0x1a, self.links);
        bytes.set_u32(0x20, if body.has_extents { HAS_EXTENTS } else { 0 });
        bytes.set_bytes(0x28, &body.map);
        bytes.set_u32(0x68, self.attribute_block.unwrap_or(0));
        bytes.set_u16(0x80, EXTRA_BYTES);
        set_time(&mut bytes, (0x08, 0x8c), attributes.accessed);
        // Modified, changed and created.
        for offsets in [(0x10, 0x88), (0x0c, 0x84), (0x90, 0x94)] {
            set_time(&mut bytes, offsets, attributes.modified);
        }
        bytes.set_bytes(INODE_BYTES - SPARE_BYTES, &self.spare);
        bytes
    }
}

/// Signed 32-bit seconds, and in a second field two more bits of them below the nanoseconds.
fn set_time(inode: &mut [u8], (offset, extra_offset): (usize, usize), time: Time) {
    let seconds = time.seconds.clamp(i32::MIN.into(), (3 << 32) + i64::from(i32::MAX));
    let epoch = (seconds - i64::from(seconds as i32)) >> 32;
    inode.set_u32(offset, seconds as u32);
    inode.set_u32(extra_offset, time.nanoseconds << 2 | epoch as u32);
}
