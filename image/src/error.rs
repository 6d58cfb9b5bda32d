use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {0:?}: {1}")]
    Read(PathBuf, #[source] io::Error),
    #[error("{0:?} became shorter while it was read: import it when nothing writes to it")]
    Shrank(PathBuf),
    #[error("{0:?} is empty: make an empty volume with `coppice create`")]
    Empty(PathBuf),
    #[error("{path:?} is {format}, which cannot be imported as it is: {way_out}")]
    Unsupported { path: PathBuf, format: String, way_out: String },
    #[error("the tar file {0:?} is damaged or cut short ({1}): fetch or make it again")]
    Archive(PathBuf, #[source] io::Error),
    #[error("cannot import the entry {0:?}: {1}")]
    Entry(PathBuf, #[source] EntryError),
    #[error("cannot hold the tar file's data in {0:?} ({1}): set TMPDIR to a directory with room")]
    Spool(PathBuf, #[source] io::Error),
    #[error("the source does not fit: leave --size out, or give at least {}M", .needed_bytes.div_ceil(1 << 20))]
    TooSmall { needed_bytes: u64 },
    #[error("a root disk must be smaller than 16 TiB: give a smaller --size")]
    TooLarge,
    #[error(
        "there is no file or directory {0:?}: check the path, or write docker://NAME to pull an \
         image from a registry"
    )]
    Absent(PathBuf),
    #[error("{0:?} is no container image, so it has no tags or platforms: give only its path")]
    NoChoice(PathBuf),
    #[error(transparent)]
    Container(#[from] crate::oci::ContainerError),
    #[error(transparent)]
    Registry(#[from] crate::registry::RegistryError),
    #[error("the receiver of the image stopped taking it")]
    Stopped,
}

/// Why one file cannot be part of a root.
#[derive(Debug, thiserror::Error)]
pub enum EntryError {
    #[error("a name has a NUL or over 255 bytes; rename it")]
    Name,
    #[error("its path leads through something that is not a directory; remove one of the two")]
    NotDirectory,
    #[error("its path leads through too many symbolic links; remove the loop")]
    LinkLoop,
    #[error("it would replace the root or a parent directory; remove it")]
    ReplacesParent,
    #[error("it is a hard link to something other than an earlier file; add that file before it")]
    HardLinkTarget,
    #[error("ext4 takes at most 65,000 hard links to a file; make copies")]
    TooManyLinks,
    #[error("a symbolic link's target must be 1 to 4,095 bytes with no NUL; remove the link")]
    SymlinkTarget,
    #[error("ext4 takes only files under 16 TiB; remove it")]
    FileTooLarge,
    #[error("its device number is beyond Linux's range; remove it")]
    DeviceNumber,
    #[error("its extended attributes do not fit ext4's one 4 KiB block; remove the largest")]
    AttributesTooLarge,
    #[error(
        "its ACL is malformed or names an unknown user or group; \
         make the archive with `tar --xattrs --xattrs-include='*'`, which stores numbers"
    )]
    Acl,
    #[error("its tar type {0:?} is not supported; make a plain, single-volume archive")]
    Type(char),
}

impl Error {
    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Read(path.to_owned(), error)
    }

    pub(crate) fn damaged(archive: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Archive(archive.to_owned(), error)
    }

    pub(crate) fn entry(path: &[u8]) -> impl Fn(EntryError) -> Self {
        move |error| Self::Entry(OsStr::from_bytes(path).into(), error)
    }
}
