//! Turns what `coppice import` is given into the contents of a block volume.
//!
//! A raw image passes through. A directory, tar file or container image is first read into a tree
//! in memory, and that tree is laid out as a fresh ext4. Nothing is unpacked or mounted, so no
//! privilege is needed and no entry can reach the host's file system.

mod archive;
mod error;
mod ext4;
mod format;
mod oci;
mod pieces;
mod registry;
mod root;
mod source;

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
pub use error::Error;
pub use oci::Platform;
pub use pieces::PIECE_BYTES_MAX;

use crate::format::Format;
use crate::oci::Local;
use crate::pieces::{Pieces, SECTOR_BYTES, data_ranges};
use crate::registry::Registry;
use crate::root::Root;
use crate::source::Source;

type Result<T, E = Error> = std::result::Result<T, E>;

/// Is told of each further stretch of bytes that was read.
type Progress<'a> = &'a dyn Fn(u64);

#[derive(Clone, Default)]
pub struct Options {
    pub size_bytes: Option<u64>,
    /// For a container image. This machine's if absent.
    pub platform: Option<Platform>,
    /// Speak to a registry without TLS, wherever it is.
    pub plain_http: bool,
}

/// How the reading of a source goes on.
pub enum Step {
    /// Further bytes were read.
    Read(u64),
    /// What follows are the bytes of a container image's layer. They are numbered from 1.
    Layer { number: usize, count: usize, size_bytes: u64 },
}

pub struct Image {
    size_bytes: u64,
    identity: Option<String>,
    contents: Contents,
}

enum Contents {
    Raw { path: PathBuf, file: File, data: Vec<Range<u64>> },
    Root(ext4::FileSystem),
}

impl Image {
    /// Reads as much of `source` as it takes to know the volume's size, unless that is given.
    /// It blocks, so it must not be called from asynchronous code.
    pub fn open(source: &Path, options: &Options, on_step: &dyn Fn(Step)) -> Result<Self> {
        let platform = options.platform.clone().unwrap_or_default();
        let container = |plan: oci::Plan<'_>| {
            let (root, identity) = plan.unpack(&platform, on_step)?;
            Self::of_root(root, Some(identity), options.size_bytes)
        };
        let (path, tag) = match Source::parse(source)? {
            Source::Local { path, tag } => (path, tag),
            Source::Registry(reference) => {
                let registry = Registry::new(reference, options.plain_http)?;
                return container(oci::Plan::of_manifest(&registry, registry.top()?, &platform)?);
            }
        };
        let progress = &|bytes| on_step(Step::Read(bytes));
        let file = File::open(&path).map_err(Error::reading(&path))?;
        let mut unpacked = None;
        let local = match Format::detect(&path, &file)? {
            Format::Raw => None,
            Format::Directory => Some(Local::Directory(&path)),
            Format::Tar(stream) => Some(Local::Archive(
                &path,
                unpacked.insert(archive::read(&path, stream, progress)?),
            )),
        };
        if let Some(local) = local.as_ref().filter(|local| local.holds_images()) {
            return container(local.plan(tag.as_deref(), &platform)?);
        }
        if tag.is_some() || options.platform.is_some() {
            return Err(Error::NoChoice(path));
        }
        let root = match (local.is_some(), unpacked) {
            (false, _) => return Self::raw(&path, &file, options.size_bytes),
            (true, None) => Root::from_directory(&path, progress)?,
            (true, Some(root)) => format::refuse_archived_disk(&path, &root).map(|()| root)?,
        };
        Self::of_root(root, None, options.size_bytes)
    }

    fn of_root(root: Root, identity: Option<String>, size_bytes: Option<u64>) -> Result<Self> {
        let file_system = ext4::FileSystem::plan(root, size_bytes)?;
        let size_bytes = file_system.size_bytes;
        Ok(Self { size_bytes, identity, contents: Contents::Root(file_system) })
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
        let contents = Contents::Raw { path: path.to_owned(), file, data };
        Ok(Self { size_bytes, identity: None, contents })
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// A container image's id, in hexadecimal. Every layer was checked against it, so images with
    /// one id hold the same files.
    pub fn identity(&self) -> Option<&str> {
        self.identity.as_deref()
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
