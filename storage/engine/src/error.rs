use std::io;
use std::path::PathBuf;

use coppice_bucket::BucketError;
use coppice_catalog::CatalogError;
use coppice_files::FilesError;
use coppice_log::LogError;
use coppice_reclaim::ReclaimError;
use coppice_replica::RegistryError;
use coppice_volume::quota::QuotaError;
use coppice_volume::{HostId, VolumeError, VolumeName};
use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Volume(#[from] VolumeError),
    #[error(transparent)]
    Reclaim(ReclaimError),
    #[error(transparent)]
    Files(FilesError),
    #[error(transparent)]
    Bucket(BucketError),
    #[error("another `coppice serve` or `coppice node` is using {}: stop it, or choose another directory", .0.display())]
    DirectoryInUse(PathBuf),
    #[error("{} belongs to {kind}: start that on it, or choose another directory", path.display())]
    OtherKind { path: PathBuf, kind: &'static str },
    #[error(
        "{} belongs to another cluster, or to a catalog that is lost: give the right --etcd, restore \
         the catalog, or use an empty directory",
        .0.display()
    )]
    OtherCluster(PathBuf),
    #[error("{} is missing, so nobody can tell whose replicas these are: put it back, or use an empty directory", .0.display())]
    MissingIdentity(PathBuf),
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error(
        "`{0}` has versions under Object Lock: wait for their retention to end and lift their legal \
         holds, or work on a branch"
    )]
    Locked(VolumeName),
    #[error("`{0}` has Object Lock, so only an admin may restore it: use an admin token")]
    RestoreNeedsAdmin(VolumeName),
    #[error("`{0}` has keys, versions or other files: delete them first")]
    NotEmpty(VolumeName),
    #[error("this host is not part of a cluster")]
    NotACluster,
    #[error("a host without a cluster has no zones: leave them out, or start it with --etcd")]
    NoZones,
    #[error("a volume on a bucket is stored wherever that is, and takes no zones")]
    BucketInZones,
    #[error(
        "host {0} is alive but cannot be reached from here: check the network between the hosts"
    )]
    HostSilent(HostId),
    #[error(
        "host {0} stopped answering, and may or may not have carried out the command: look, then repeat it"
    )]
    HostLost(HostId),
    #[error("another host runs a version of Coppice that this one cannot talk to")]
    Incompatible,
    #[error("{0}")]
    FrontEnd(String),
    #[error(transparent)]
    Remote(RemoteError),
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
    #[error(transparent)]
    Key(#[from] crate::KeyError),
    #[error("there are segments but no catalog, and without it they cannot be read: put it back")]
    MissingCatalog,
    #[error("the data has format {0}, which a newer Coppice wrote: upgrade to open it")]
    NewerFormat(u32),
    #[error("the memory budget must be at least {} MiB", crate::limits::MEMORY_BYTES_MIN >> 20)]
    TooLittleMemory,
}

/// An error of another host.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct RemoteError {
    kind: ErrorKind,
    message: String,
    is_race: bool,
}

impl From<&Error> for RemoteError {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind(), message: error.to_string(), is_race: error.is_race() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    NotFound,
    Exists,
    InUse,
    Invalid,
    NoSpace,
    Damaged,
    Unavailable,
    LimitExceeded,
    RateLimited,
}

impl From<coppice_types::WrongKind> for Error {
    fn from(error: coppice_types::WrongKind) -> Self {
        VolumeError::from(error).into()
    }
}

impl Error {
    /// Whether the command changed nothing, and may succeed if it is sent to the right host again.
    pub(crate) fn is_race(&self) -> bool {
        match self {
            Self::Volume(error) => {
                matches!(error, VolumeError::OwnedElsewhere(_) | VolumeError::Log(LogError::Fenced))
            }
            Self::Remote(error) => error.is_race,
            other => matches!(other, Self::HostSilent(_)),
        }
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Volume(error) if error.is_transient())
    }

    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Volume(error) => kind_of(error),
            Self::DirectoryInUse(_) | Self::Files(FilesError::CheckedOut(_)) => ErrorKind::InUse,
            Self::Locked(_) | Self::RestoreNeedsAdmin(_) | Self::NotEmpty(_) => ErrorKind::InUse,
            Self::Bucket(
                BucketError::Behind { .. }
                | BucketError::Keeper(_)
                | BucketError::ThroughGateway(_),
            ) => ErrorKind::InUse,
            Self::Bucket(BucketError::Unavailable { .. } | BucketError::Restless(_)) => {
                ErrorKind::Unavailable
            }
            Self::Files(_) | Self::Bucket(_) => ErrorKind::Invalid,
            Self::Reclaim(ReclaimError::SilentNodes(_)) => ErrorKind::Unavailable,
            Self::Reclaim(_) | Self::MissingCatalog => ErrorKind::Damaged,
            Self::Remote(error) => error.kind,
            Self::Registry(RegistryError::NoSuchNode(_)) => ErrorKind::NotFound,
            Self::File { .. }
            | Self::Registry(RegistryError::Catalog(_))
            | Self::HostSilent(_)
            | Self::HostLost(_)
            | Self::Incompatible
            | Self::FrontEnd(_) => ErrorKind::Unavailable,
            Self::Registry(_)
            | Self::OtherKind { .. }
            | Self::OtherCluster(_)
            | Self::MissingIdentity(_)
            | Self::NotACluster
            | Self::NoZones
            | Self::BucketInZones
            | Self::MissingKey(_)
            | Self::MalformedKey(_)
            | Self::WrongKey
            | Self::Key(_)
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
        | VolumeError::Mounted { .. }
        | VolumeError::EndpointTaken(_)
        | VolumeError::Displaced(_)
        | VolumeError::OwnedElsewhere(_)
        | VolumeError::HasCheckpoints(_) => ErrorKind::InUse,
        VolumeError::BadSize(_)
        | VolumeError::NotBlocks(_)
        | VolumeError::NotFiles(_)
        | VolumeError::ReservedLabel(_)
        | VolumeError::Frozen
        | VolumeError::ChangeTooLarge
        | VolumeError::Shrink { .. } => ErrorKind::Invalid,
        VolumeError::Log(LogError::NoSpace) => ErrorKind::NoSpace,
        VolumeError::Quota(error) => match error {
            QuotaError::Space(_) => ErrorKind::NoSpace,
            QuotaError::Branches(_) | QuotaError::Checkpoints(_) => ErrorKind::LimitExceeded,
            QuotaError::Connections(_) | QuotaError::Requests(_) => ErrorKind::RateLimited,
            QuotaError::RateTooLow => ErrorKind::Invalid,
        },
        VolumeError::WritesLost(_)
        | VolumeError::MissingSnapshot(_)
        | VolumeError::MalformedRecord(_)
        | VolumeError::MalformedItem(_)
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

impl From<FilesError> for Error {
    fn from(error: FilesError) -> Self {
        match error {
            FilesError::Volume(error) => Self::Volume(error),
            other => Self::Files(other),
        }
    }
}

impl From<BucketError> for Error {
    fn from(error: BucketError) -> Self {
        match error {
            BucketError::Files(error) => error.into(),
            other => Self::Bucket(other),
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
