//! Reads a tar stream, once and in order, into a [`Root`].

mod acl;
mod member;
mod pax;
mod sparse;

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use member::is_header;

use self::member::{Member, Members};
use crate::error::EntryError;
use crate::root::{Data, Entries, Kind, Node, Root, Run, Source};
use crate::{Error, Progress, Result};

const COPY_BYTES: usize = 128 << 10;

pub fn read(path: &Path, stream: impl Read, progress: Progress<'_>) -> Result<Root> {
    let damaged = |error| Error::Archive(path.to_owned(), error);
    let mut members = Members::new(stream);
    let mut spool = Spool::new(path, progress)?;
    let mut acls = acl::Deferred::default();
    let mut root = Root::new();
    while let Some(member) = members.next().map_err(damaged)? {
        let refused = Error::entry(&member.path);
        let kind = match member.type_flag() {
            b'1' => {
                root.hard_link(&member.path, &member.link).map_err(refused)?;
                continue;
            }
            b'2' => Kind::Symlink(member.link.clone()),
            b'3' => Kind::CharacterDevice(member.device().map_err(damaged)?),
            b'4' => Kind::BlockDevice(member.device().map_err(damaged)?),
            b'5' | b'D' => Kind::Directory(Entries::new()),
            b'6' => Kind::Fifo,
            // The oldest format has no type for directories.
            b'0' | 0 if member.path.ends_with(b"/") => Kind::Directory(Entries::new()),
            b'0' | 0 | b'7' | b'S' => Kind::File(spool.take(&member, members.payload())?),
            other => return Err(refused(EntryError::Type(other.into()))),
        };
        let node = Node { attributes: member.attributes().map_err(damaged)?, kind };
        let id = root.insert(&member.path, node).map_err(refused)?;
        acls.note(&member, id, &root[id].attributes);
    }
    spool.finish()?;
    acls.apply(&mut root)?;
    Ok(root)
}

/// A nameless file that keeps the members' data until the file system is laid out.
struct Spool<'a> {
    archive: &'a Path,
    progress: Progress<'a>,
    directory: PathBuf,
    file: Arc<File>,
    writer: BufWriter<Arc<File>>,
    length: u64,
    buffer: Vec<u8>,
}

impl<'a> Spool<'a> {
    fn new(archive: &'a Path, progress: Progress<'a>) -> Result<Self> {
        // Not /tmp, which is often memory.
        let directory = std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let file = tempfile::tempfile_in(&directory);
        let file = Arc::new(file.map_err(|error| Error::Spool(directory.clone(), error))?);
        let writer = BufWriter::with_capacity(COPY_BYTES, file.clone());
        let buffer = vec![0; COPY_BYTES];
        Ok(Self { archive, progress, directory, file, writer, length: 0, buffer })
    }

    fn take(&mut self, member: &Member, payload: &mut io::Take<impl Read>) -> Result<Data> {
        let archive = self.archive;
        let damaged = |error| Error::Archive(archive.to_owned(), error);
        let (size_bytes, ranges) = sparse::layout(member, payload).map_err(damaged)?;
        let mut runs = Vec::new();
        for Range { start, end } in ranges {
            runs.push(Run { offset: start, length: end - start, source_offset: self.length });
            for offset in (start..end).step_by(COPY_BYTES) {
                let part = &mut self.buffer[..(end - offset).min(COPY_BYTES as u64) as usize];
                payload.read_exact(part).map_err(damaged)?;
                let written = self.writer.write_all(part);
                written.map_err(|error| Error::Spool(self.directory.clone(), error))?;
                self.length += part.len() as u64;
                (self.progress)(part.len() as u64);
            }
        }
        Ok(Data { size_bytes, runs, source: Source::Spool(self.file.clone()) })
    }

    fn finish(mut self) -> Result<()> {
        self.writer.flush().map_err(|error| Error::Spool(self.directory, error))
    }
}

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

fn decimal<T: std::str::FromStr>(text: &[u8]) -> io::Result<T> {
    let number = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| malformed("a bad number"))
}
