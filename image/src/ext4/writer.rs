//! Gives each file its blocks and writes them, and then the tables that describe it all.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use super::allocator::{Allocator, count};
use super::extents::{self, Extent};
use super::geometry::Geometry;
use super::groups::Group;
use super::inode::{self, Body, FileType, Inode, MAP_BYTES};
use super::numbering::{JOURNAL_INODE, Numbered, Numbering};
use super::superblock::{self, Superblock};
use super::{Block, attributes, directory};
use crate::error::EntryError;
use crate::pieces::{BLOCK_BYTES, Pieces};
use crate::root::{Attributes, Data, Kind, Root, Source};
use crate::{Error, Result};

const LINKS_MAX: u64 = 65_000;
const FILE_BYTES_MAX: u64 = u32::MAX as u64 * BLOCK_BYTES;

pub struct Writer<'a, 'sink> {
    geometry: &'a Geometry,
    allocator: Allocator<'a>,
    groups: Vec<Group>,
    pieces: &'a mut Pieces<'sink>,
}

impl<'a, 'sink> Writer<'a, 'sink> {
    pub fn new(geometry: &'a Geometry, pieces: &'a mut Pieces<'sink>) -> Self {
        Self { geometry, allocator: Allocator::new(geometry), groups: Group::all(geometry), pieces }
    }

    pub fn write(mut self, root: &Root, numbering: &Numbering) -> Result<()> {
        let uuid = rand::random();
        for inode in &numbering.inodes {
            self.write_node(root, numbering, inode)?;
        }
        let journal = self.write_journal(&uuid)?;
        let Self { geometry, mut allocator, mut groups, pieces } = self;
        Group::place_all(&mut groups, geometry, &mut allocator)?;
        let mut descriptors = Vec::new();
        let mut used_blocks = geometry.blocks;
        for (number, group) in (0..).zip(&groups) {
            let free = allocator.free_blocks(number);
            descriptors.extend(group.write(geometry, &free, &uuid, pieces)?);
            used_blocks -= count(&free);
        }
        let used_inodes = numbering.inode_count();
        Superblock { geometry, uuid, used_blocks, used_inodes, journal: &journal }
            .write(&descriptors, pieces)
    }

    fn write_journal(&mut self, uuid: &[u8; 16]) -> Result<Body> {
        let blocks = self.geometry.journal_blocks();
        let body =
            self.write_bytes(&superblock::journal_header(blocks, uuid), blocks * BLOCK_BYTES)?;
        let inode = Inode {
            file_type: inode::REGULAR,
            attributes: &Attributes { mode: 0o600, ..Attributes::default() },
            links: 1,
            body: &body,
            attribute_block: None,
            spare: [0; _],
        };
        self.set_inode(JOURNAL_INODE, &inode);
        Ok(body)
    }

    fn write_node(&mut self, root: &Root, numbering: &Numbering, inode: &Numbered) -> Result<()> {
        let refused = |error| Error::entry(&numbering.path_of(inode))(error);
        let node = &root[inode.node];
        let body = match &node.kind {
            Kind::File(data) if data.size_bytes > FILE_BYTES_MAX => {
                return Err(refused(EntryError::FileTooLarge));
            }
            Kind::File(data) => self.write_file(data)?,
            Kind::Directory(entries) => {
                let parent = numbering.parent_of(inode).node;
                let own = [(b".".as_slice(), inode.node), (b"..", parent)];
                let named = entries.iter().map(|(name, &id)| (name.as_slice(), id));
                let entry = |(name, id)| directory::Entry {
                    name,
                    inode: numbering.number_of(id),
                    file_type: FileType::of(&root[id].kind).in_directory,
                };
                let bytes = directory::encode(own.into_iter().chain(named).map(entry));
                self.write_bytes(&bytes, bytes.len() as u64)?
            }
            Kind::Symlink(target) => match target.len() as u64 {
                length if length == 0 || length >= BLOCK_BYTES || target.contains(&0) => {
                    return Err(refused(EntryError::SymlinkTarget));
                }
                length if length < MAP_BYTES as u64 => Body::inline(target),
                length => self.write_bytes(target, length)?,
            },
            Kind::CharacterDevice(number) | Kind::BlockDevice(number) => {
                Body::device(*number).map_err(refused)?
            }
            Kind::Fifo | Kind::Socket => Body::inline(&[]),
        };
        let links = match inode.links {
            links @ ..=LINKS_MAX => links as u16,
            // A directory says so when it has more than can be counted.
            _ if node.entries().is_some() => 1,
            _ => return Err(refused(EntryError::TooManyLinks)),
        };
        let extended = attributes::encode(&node.attributes.extended).map_err(refused)?;
        let encoded = Inode {
            file_type: FileType::of(&node.kind),
            attributes: &node.attributes,
            links,
            body: &body,
            attribute_block: extended.block.map(|block| self.write_block(&block)).transpose()?,
            spare: extended.in_inode,
        };
        self.set_inode(inode.number, &encoded);
        Ok(())
    }

    fn write_file(&mut self, data: &Data) -> Result<Body> {
        let extents = self.allocate(extents::blocks_of(data))?;
        match &data.source {
            _ if extents.is_empty() => {}
            Source::Spool(file) => self.copy(data, &extents, ("the spool file".as_ref(), file))?,
            Source::Path(path) => {
                let file = Source::open(path).map_err(Error::reading(path))?;
                self.copy(data, &extents, (path, &file))?;
            }
        }
        self.finish_body(&extents, data.size_bytes)
    }

    fn copy(&mut self, data: &Data, extents: &[Extent], source: (&Path, &File)) -> Result<()> {
        for run in &data.runs {
            let run_end = run.offset + run.length;
            let first = extents.partition_point(|extent| extent.file_bytes().end <= run.offset);
            for extent in extents[first..].iter().take_while(|e| e.file_bytes().start < run_end) {
                let held = extent.file_bytes();
                let (start, end) = (held.start.max(run.offset), held.end.min(run_end));
                let on_disk = extent.disk_blocks.start * BLOCK_BYTES + (start - held.start);
                let in_source = run.source_offset + (start - run.offset);
                self.pieces.copy(on_disk, source, in_source..in_source + (end - start))?;
            }
        }
        Ok(())
    }

    /// Contents of `size_bytes` with all their blocks, which start with `bytes` and go on as zeroes.
    fn write_bytes(&mut self, mut bytes: &[u8], size_bytes: u64) -> Result<Body> {
        let extents = self.allocate(std::iter::once(0..size_bytes.div_ceil(BLOCK_BYTES)))?;
        for extent in &extents {
            let Range { start, end } = extent.file_bytes();
            let (now, later) = bytes.split_at(bytes.len().min((end - start) as usize));
            self.pieces.write(extent.disk_blocks.start * BLOCK_BYTES, now)?;
            bytes = later;
        }
        self.finish_body(&extents, size_bytes)
    }

    fn allocate(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<Vec<Extent>> {
        let mut extents = Vec::new();
        for Range { start: mut file_block, end } in ranges {
            while file_block < end {
                let disk_blocks = self.allocator.up_to(end - file_block)?;
                let count = disk_blocks.end - disk_blocks.start;
                extents.push(Extent { file_block, disk_blocks });
                file_block += count;
            }
        }
        Ok(extents)
    }

    fn finish_body(&mut self, extents: &[Extent], size_bytes: u64) -> Result<Body> {
        let mut blocks = extents.iter().map(|e| e.disk_blocks.end - e.disk_blocks.start).sum();
        let map = extents::build_tree(extents, |node| {
            blocks += 1;
            self.write_block(node)
        })?;
        Ok(Body { size_bytes, blocks, map, has_extents: true })
    }

    fn write_block(&mut self, block: &Block) -> Result<u64> {
        let number = self.allocator.exactly(1)?;
        self.pieces.write(number * BLOCK_BYTES, block)?;
        Ok(number)
    }

    fn set_inode(&mut self, number: u64, inode: &Inode<'_>) {
        let per_group = self.geometry.group_inodes;
        let (group, index) = ((number - 1) / per_group, (number - 1) % per_group);
        let is_directory = inode.file_type.mode == inode::DIRECTORY.mode;
        self.groups[group as usize].set_inode(index as usize, inode.encode(), is_directory);
    }
}
