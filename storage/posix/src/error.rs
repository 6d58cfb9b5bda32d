use serde::{Deserialize, Serialize};

/// Why an operation was not carried out. It has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("there is no such file or directory")]
    NotFound,
    #[error("the name is taken")]
    Exists,
    #[error("it is not a directory")]
    NotDirectory,
    #[error("it is a directory")]
    IsDirectory,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("the name is too long")]
    NameTooLong,
    #[error("the request makes no sense for this file")]
    Invalid,
    #[error("it is not permitted")]
    NotPermitted,
    #[error("the file is gone")]
    Stale,
    #[error("the file would be too large")]
    FileTooLarge,
    #[error("the file has too many links")]
    TooManyLinks,
    #[error("there is no such attribute")]
    NoAttribute,
    #[error("the attribute is too large, or the file has too many")]
    NoRoomForAttribute,
    #[error("it is not supported")]
    Unsupported,
    #[error("another holds a lock on it")]
    Locked,
    #[error("the file has too many locks")]
    TooManyLocks,
    #[error(
        "the disk is full, or the volume is at its limit: delete files or checkpoints, or add space"
    )]
    NoSpace,
    #[error("stored data is damaged: run `coppice fsck`")]
    Damaged,
    #[error("the bucket was linked with --read-only: write to a branch")]
    ReadOnlyBucket,
    #[error("the bucket cannot be read: `coppice info` says why")]
    BucketFailed,
    #[error("the object was changed in the bucket by someone else: open the file again")]
    ObjectChanged,
    #[error("too much is waiting to be written to the bucket: `coppice info` says why")]
    BucketBehind,
}

/// What ends an operation: the rules, or a failure of the view under them.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Stop<E> {
    #[error(transparent)]
    Refused(Refusal),
    #[error(transparent)]
    Source(#[from] E),
}
