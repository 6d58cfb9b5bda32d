//! Turns what `coppice import` is given into the contents of a block volume.
//!
//! A raw image passes through. A directory or tar file is first read into a tree in memory, and
//! that tree is laid out as a fresh ext4. Nothing is unpacked or mounted, so no privilege is needed
//! and no entry can reach the host's file system.

mod archive;
mod error;
mod ext4;
mod format;
mod pieces;
mod root;

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
pub use error::Error;
pub use pieces::PIECE_BYTES_MAX;

use crate::format::Format;
use crate::pieces::{Pieces, SECTOR_BYTES, data_ranges};
use crate::root::Root;

type Result<T> = std::result::Result<T, Error>;

/// Is told of each further stretch of bytes that was read.
type Progress<'a> = &'a dyn Fn(u64);

pub struct Image {
    size_bytes: u64,
    contents: Contents,
}

enum Contents {
    Raw { path: PathBuf, file: File, data: Vec<Range<u64>> },
    Root(ext4::FileSystem),
}

impl Image {
    /// Reads as much of `source` as it takes to know the volume's size, unless that is given.
    pub fn open(source: &Path, size_bytes: Option<u64>, progress: Progress<'_>) -> Result<Self> {
        let file = File::open(source).map_err(Error::reading(source))?;
        let root = match Format::detect(source, &file)? {
            Format::Raw => return Self::raw(source, &file, size_bytes),
            Format::Directory => {
                format::refuse_container_image(source, |name| source.join(name).exists())?;
                Root::from_directory(source, progress)?
            }
            Format::Tar(stream) => {
                let root = archive::read(source, stream, progress)?;
                format::refuse_container_image(source, |name| root.has(name))?;
                format::refuse_archived_disk(source, &root)?;
                root
            }
        };
        let file_system = ext4::FileSystem::plan(root, size_bytes)?;
        Ok(Self { size_bytes: file_system.size_bytes, contents: Contents::Root(file_system) })
    }

    fn raw(path: &Path, file: &File, size_bytes: Option<u64>) -> Result<Self> {
        let mut file = file.try_clone().map_err(Error::reading(path))?;
        // Unlike its metadata, this gives the size of a block device too.
        let length = file.seek(SeekFrom::End(0)).map_err(Error::reading(path))?;
        let needed_bytes = length.next_multiple_of(SECTOR_BYTES);
        let size_bytes = size_bytes.unwrap_or(needed_bytes);
        if size_bytes < needed_bytes {
            return Err(Error::TooSmall { needed_bytes });
        }
        let data = data_ranges(&file, length).map_err(Error::reading(path))?;
        Ok(Self { size_bytes, contents: Contents::Raw { path: path.to_owned(), file, data } })
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// About how much [`Self::emit`] will give.
    pub fn data_bytes(&self) -> u64 {
        match &self.contents {
            Contents::Raw { data, .. } => data.iter().map(|range| range.end - range.start).sum(),
            Contents::Root(file_system) => file_system.data_bytes,
        }
    }

    /// Gives `sink` each offset and the whole sectors there, leaving out blocks of zeroes.
    /// The sink returns whether it wants more.
    pub fn emit(self, sink: &mut dyn FnMut(u64, Bytes) -> bool) -> Result<()> {
        let mut pieces = Pieces::new(self.size_bytes, sink);
        match self.contents {
            Contents::Raw { path, file, data } => {
                for Range { start, end } in data {
                    pieces.copy(start, (&path, &file), start..end)?;
                }
            }
            Contents::Root(file_system) => file_system.write(&mut pieces)?,
        }
        pieces.flush()
    }
}
