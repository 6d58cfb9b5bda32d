use coppice_files::FilesError;
use coppice_log::LogError;
use coppice_posix::{Refusal, Stop};
use coppice_volume::VolumeError;
use serde::{Deserialize, Serialize};

use crate::{Time, VersionId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum ObjectError {
    #[error("there is no such bucket: `coppice create NAME --files` makes one")]
    NoSuchBucket,
    /// With the delete marker that hides it.
    #[error("there is no such key")]
    NoSuchKey(Option<VersionId>),
    #[error("there is no such version")]
    NoSuchVersion,
    #[error("that version is a delete marker")]
    IsDeleteMarker(VersionId, Time),
    #[error("there is no such upload: it may have been completed or aborted")]
    NoSuchUpload,
    #[error("a key is a path, so it cannot have {0}: choose another key")]
    NotAPath(String),
    #[error("a key may have 1024 bytes, and 255 between two slashes: choose a shorter key")]
    KeyTooLong,
    #[error(
        "a key is a path, and `{0}` is in the way of this one: delete it, or choose another key"
    )]
    KeyConflict(String),
    #[error("a key that ends in a slash is a directory, and may hold 1 MiB: choose another key")]
    DirectoryTooLarge,
    #[error("a condition of the request does not hold")]
    PreconditionFailed,
    /// With the object's size.
    #[error("the range starts past the object's {0} bytes")]
    BadRange(u64),
    #[error("the object has no part with that number")]
    BadPartNumber,
    #[error("a part is missing, or has been uploaded again: list the parts")]
    BadPart,
    #[error("the object changed while it was being read: try again")]
    Changed,
    #[error("Object Lock protects this version")]
    Locked,
    #[error("the bucket has no Object Lock configuration: enable it first")]
    LockNotEnabled,
    #[error("Object Lock needs versioning to be enabled, and to stay so")]
    LockNeedsVersioning,
    #[error("the bucket has keys, versions or other files: delete them first")]
    NotEmpty,
    #[error("the configuration or metadata takes more than 60 KiB: make it smaller")]
    TooLarge,
    #[error("a checkpoint cannot be changed: branch it first")]
    ReadOnly,
    #[error("{0}")]
    InUse(String),
    #[error(
        "the disk is full, or the bucket is at its limit: delete objects, versions or checkpoints, or add space"
    )]
    NoSpace,
    #[error("{0}")]
    Damaged(String),
    /// A change may or may not have been made.
    #[error("{0}")]
    Unavailable(String),
    /// The request has had no effect, and may be repeated at once.
    #[error("the bucket's limit on rate holds this back")]
    Throttled,
}

impl From<VolumeError> for ObjectError {
    fn from(error: VolumeError) -> Self {
        match error {
            VolumeError::NotFound(_) | VolumeError::NotFiles(_) => Self::NoSuchBucket,
            VolumeError::Frozen => Self::ReadOnly,
            VolumeError::ChangeTooLarge => Self::TooLarge,
            VolumeError::Log(LogError::NoSpace) | VolumeError::Quota(_) => Self::NoSpace,
            error if error.is_damage() => Self::Damaged(error.to_string()),
            error => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<FilesError> for ObjectError {
    fn from(error: FilesError) -> Self {
        match error {
            FilesError::Volume(error) => error.into(),
            FilesError::ReadOnly => Self::ReadOnly,
            FilesError::Refused(Refusal::ObjectChanged) => Self::Changed,
            FilesError::Refused(Refusal::NameTooLong) => Self::KeyTooLong,
            FilesError::Refused(cause @ (Refusal::BucketFailed | Refusal::BucketBehind)) => {
                Self::Unavailable(cause.to_string())
            }
            error @ (FilesError::CheckedOut(_) | FilesError::Refused(_)) => {
                Self::InUse(error.to_string())
            }
            error => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<Stop<VolumeError>> for ObjectError {
    fn from(stop: Stop<VolumeError>) -> Self {
        FilesError::from(stop).into()
    }
}

impl ObjectError {
    /// Whether the volume has failed, and not just refused.
    pub(crate) fn is_of_storage(&self) -> bool {
        matches!(self, Self::NoSpace | Self::Damaged(_) | Self::Unavailable(_))
    }
}
