//! Reads a root from a directory, following no symbolic link inside it.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FileType, FsWord, Mode, OFlags};
use rustix::io::Errno;

use super::{Attributes, Data, DeviceNumber, Entries, Kind, Name, Node, Root, Run, Source, Time};
use crate::error::EntryError;
use crate::pieces::data_ranges;
use crate::{Error, Progress, Result};

/// Linux's limit on both a value and the list of names.
const ATTRIBUTE_BYTES_MAX: usize = 64 << 10;
/// proc, sysfs and devpts, which a chroot often has mounted. They hold the host's state.
const KERNEL_FILE_SYSTEMS: [FsWord; 3] = [0x9fa0, 0x6265_6572, 0x1cd1];

impl Root {
    pub fn from_directory(top: &Path, progress: Progress<'_>) -> Result<Self> {
        let mut buffer = vec![0; 2 * ATTRIBUTE_BYTES_MAX];
        let mut describe = |path: &Path| {
            let metadata = fs::symlink_metadata(path)?;
            let attributes = attributes(path, &metadata, &mut buffer)?;
            Ok((Node { attributes, kind: kind(path, &metadata)? }, metadata))
        };
        // The dot makes a link to a directory count as that directory.
        let mut root = Self(vec![describe(&top.join(".")).map_err(Error::reading(top))?.0]);
        let mut hard_linked = HashMap::new();
        let mut pending = vec![(top.to_owned(), Self::TOP)];
        while let Some((directory, parent)) = pending.pop() {
            for entry in list(&directory).map_err(Error::reading(&directory))? {
                let (path, name) = (entry.path(), entry.file_name().into_vec());
                if name.len() > super::NAME_BYTES_MAX {
                    return Err(Error::Entry(path, EntryError::Name));
                }
                let (node, metadata) = describe(&path).map_err(Error::reading(&path))?;
                let identity = (metadata.dev(), metadata.ino());
                if let Some(&first) = hard_linked.get(&identity) {
                    root.link(parent, &name, first);
                    continue;
                }
                let id = root.add(parent, &name, node);
                progress(metadata.len());
                if metadata.is_dir() {
                    pending.push((path, id));
                } else if metadata.nlink() > 1 {
                    hard_linked.insert(identity, id);
                }
            }
        }
        Ok(root)
    }
}

impl Source {
    /// Opens a file of a directory, which may have been swapped for a link or a FIFO by now.
    pub fn open(path: &Path) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
    }
}

fn list(directory: &Path) -> io::Result<Vec<fs::DirEntry>> {
    if KERNEL_FILE_SYSTEMS.contains(&rustix::fs::statfs(directory)?.f_type) {
        return Ok(Vec::new());
    }
    fs::read_dir(directory)?.collect()
}

fn kind(path: &Path, metadata: &Metadata) -> io::Result<Kind> {
    let device = metadata.rdev();
    let device =
        DeviceNumber { major: rustix::fs::major(device), minor: rustix::fs::minor(device) };
    Ok(match FileType::from_raw_mode(metadata.mode()) {
        FileType::Directory => Kind::Directory(Entries::new()),
        FileType::Symlink => Kind::Symlink(fs::read_link(path)?.as_os_str().as_bytes().to_owned()),
        FileType::CharacterDevice => Kind::CharacterDevice(device),
        FileType::BlockDevice => Kind::BlockDevice(device),
        FileType::Fifo => Kind::Fifo,
        FileType::Socket => Kind::Socket,
        FileType::Unknown => return Err(io::ErrorKind::Unsupported.into()),
        FileType::RegularFile => {
            let size_bytes = metadata.len();
            let ranges = match size_bytes {
                0 => Vec::new(),
                _ => data_ranges(&Source::open(path)?, size_bytes)?,
            };
            let runs = ranges.into_iter().map(|range| Run {
                offset: range.start,
                length: range.end - range.start,
                source_offset: range.start,
            });
            let source = Source::Path(path.to_owned());
            Kind::File(Data { size_bytes, runs: runs.collect(), source })
        }
    })
}

fn attributes(path: &Path, metadata: &Metadata, buffer: &mut [u8]) -> io::Result<Attributes> {
    Ok(Attributes {
        mode: metadata.mode() as u16 & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified: Time { seconds: metadata.mtime(), nanoseconds: metadata.mtime_nsec() as u32 },
        accessed: Time { seconds: metadata.atime(), nanoseconds: metadata.atime_nsec() as u32 },
        extended: extended_attributes(path, buffer)?,
    })
}

fn extended_attributes(path: &Path, buffer: &mut [u8]) -> io::Result<BTreeMap<Name, Vec<u8>>> {
    let (names, value) = buffer.split_at_mut(ATTRIBUTE_BYTES_MAX);
    let names_bytes = match rustix::fs::llistxattr(path, &mut *names) {
        Err(Errno::NOTSUP) => 0,
        listed => listed?,
    };
    let names = names[..names_bytes].split(|&byte| byte == 0).filter(|name| !name.is_empty());
    let read = |name: &[u8]| {
        let length = rustix::fs::lgetxattr(path, name, &mut *value)?;
        Ok((name.to_owned(), value[..length].to_owned()))
    };
    names.map(read).collect()
}
