use std::io;
use std::path::PathBuf;

use coppice_catalog::CatalogError;
use coppice_log::LogError;
use coppice_reclaim::ReclaimError;
use coppice_volume::VolumeError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Volume(#[from] VolumeError),
    #[error(transparent)]
    Reclaim(ReclaimError),
    #[error("another `coppice serve` is using {}: stop it, or choose another directory", .0.display())]
    DirectoryInUse(PathBuf),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error(
        "the master key {} is missing, and the stored data cannot be read without it: put it back, \
         or name it with --master-key",
        .0.display()
    )]
    MissingKey(PathBuf),
    #[error("{} is not a master key, which is 64 hexadecimal digits", .0.display())]
    MalformedKey(PathBuf),
    #[error("wrong master key: the data was stored under another, which --master-key must name")]
    WrongKey,
    #[error("there are segments but no catalog, and without it they cannot be read: put it back")]
    MissingCatalog,
    #[error("the data has format {0}, which a newer Coppice wrote: upgrade to open it")]
    NewerFormat(u32),
    #[error("the memory budget must be at least {} MiB", crate::limits::MEMORY_BYTES_MIN >> 20)]
    TooLittleMemory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    NotFound,
    Exists,
    InUse,
    Invalid,
    NoSpace,
    Damaged,
    Unavailable,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Volume(error) => kind_of(error),
            Self::DirectoryInUse(_) => ErrorKind::InUse,
            Self::Reclaim(_) | Self::MissingCatalog => ErrorKind::Damaged,
            Self::File { .. } => ErrorKind::Unavailable,
            Self::MissingKey(_)
            | Self::MalformedKey(_)
            | Self::WrongKey
            | Self::NewerFormat(_)
            | Self::TooLittleMemory => ErrorKind::Invalid,
        }
    }
}

fn kind_of(error: &VolumeError) -> ErrorKind {
    match error {
        VolumeError::NotFound(_) => ErrorKind::NotFound,
        VolumeError::Exists(_) => ErrorKind::Exists,
        VolumeError::Attached { .. }
        | VolumeError::EndpointTaken(_)
        | VolumeError::HasCheckpoints(_) => ErrorKind::InUse,
        VolumeError::BadSize(_) | VolumeError::Shrink { .. } => ErrorKind::Invalid,
        VolumeError::Log(LogError::NoSpace) => ErrorKind::NoSpace,
        VolumeError::WritesLost(_)
        | VolumeError::MissingSnapshot(_)
        | VolumeError::MalformedRecord(_)
        | VolumeError::Tree(_)
        | VolumeError::Log(
            LogError::Damaged { .. }
            | LogError::Gone(_)
            | LogError::Catalog(CatalogError::Damaged { .. }),
        ) => ErrorKind::Damaged,
        VolumeError::Log(_) => ErrorKind::Unavailable,
    }
}

impl From<ReclaimError> for Error {
    fn from(error: ReclaimError) -> Self {
        match error {
            ReclaimError::Volume(error) => Self::Volume(error),
            other => Self::Reclaim(other),
        }
    }
}

impl From<CatalogError> for Error {
    fn from(error: CatalogError) -> Self {
        Self::Volume(error.into())
    }
}

impl From<LogError> for Error {
    fn from(error: LogError) -> Self {
        Self::Volume(error.into())
    }
}
