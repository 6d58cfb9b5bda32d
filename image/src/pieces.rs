//! Gathers small writes into large pieces, and leaves out what is zero.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::{Error, Result};

pub const PIECE_BYTES_MAX: usize = 1 << 20;
pub const SECTOR_BYTES: u64 = 512;
pub const BLOCK_BYTES: u64 = 4096;
static ZERO_BLOCK: [u8; BLOCK_BYTES as usize] = [0; _];

/// A window on the disk. The writes to any one block must follow each other.
pub struct Pieces<'a> {
    sink: &'a mut dyn FnMut(u64, Bytes) -> bool,
    disk_bytes: u64,
    start: u64,
    window: Vec<u8>,
}

impl<'a> Pieces<'a> {
    pub fn new(disk_bytes: u64, sink: &'a mut dyn FnMut(u64, Bytes) -> bool) -> Self {
        Self { sink, disk_bytes, start: 0, window: Vec::new() }
    }

    pub fn write(&mut self, mut offset: u64, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            let space = self.space(offset, data.len() as u64)?;
            let (now, later) = data.split_at(space.len());
            space.copy_from_slice(now);
            (offset, data) = (offset + now.len() as u64, later);
        }
        Ok(())
    }

    /// Writes a range of a file at `offset`.
    pub fn copy(
        &mut self,
        mut offset: u64,
        (path, file): (&Path, &File),
        mut range: Range<u64>,
    ) -> Result<()> {
        while !range.is_empty() {
            let space = self.space(offset, range.end - range.start)?;
            file.read_exact_at(space, range.start).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => Error::Shrank(path.to_owned()),
                _ => Error::Read(path.to_owned(), error),
            })?;
            offset += space.len() as u64;
            range.start += space.len() as u64;
        }
        Ok(())
    }

    /// The window's bytes for as much of the given stretch as it can take.
    fn space(&mut self, offset: u64, length: u64) -> Result<&mut [u8]> {
        if !(self.start..self.start + PIECE_BYTES_MAX as u64).contains(&offset) {
            self.flush()?;
            self.start = offset - offset % BLOCK_BYTES;
        }
        let from = (offset - self.start) as usize;
        let to = from + length.min((PIECE_BYTES_MAX - from) as u64) as usize;
        if self.window.len() < to {
            // Whole blocks, which a volume stores without reading first.
            let padded =
                (to as u64).next_multiple_of(BLOCK_BYTES).min(self.disk_bytes - self.start);
            self.window.resize(to.max(padded as usize), 0);
        }
        Ok(&mut self.window[from..to])
    }

    pub fn flush(&mut self) -> Result<()> {
        let mut rest = Bytes::from(std::mem::take(&mut self.window));
        let blocks = rest.chunks(BLOCK_BYTES as usize);
        let are_zero: Vec<bool> = blocks.map(|block| ZERO_BLOCK.starts_with(block)).collect();
        let mut offset = self.start;
        for run in are_zero.chunk_by(PartialEq::eq) {
            let piece = rest.split_to(rest.len().min(run.len() * BLOCK_BYTES as usize));
            let length = piece.len() as u64;
            if !run[0] && !(self.sink)(offset, piece) {
                return Err(Error::Stopped);
            }
            offset += length;
        }
        Ok(())
    }
}

/// The parts of a file's first `length` bytes that are not holes.
pub fn data_ranges(file: &File, length: u64) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut offset = 0;
    while offset < length {
        let range = match seek(file, SeekFrom::Data(offset)) {
            Ok(start) if start < length => start..seek(file, SeekFrom::Hole(start))?.min(length),
            Ok(_) | Err(Errno::NXIO) => break,
            // A block device knows nothing of holes.
            Err(Errno::INVAL) => offset..length,
            Err(errno) => return Err(errno.into()),
        };
        offset = range.end;
        ranges.push(range);
    }
    Ok(ranges)
}
