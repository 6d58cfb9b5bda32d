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
    #[error("the disk is full: delete files or checkpoints, or add space")]
    NoSpace,
    #[error("stored data is damaged: run `coppice fsck`")]
    Damaged,
}

/// What ends an operation: the rules, or a failure of the view under them.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Stop<E> {
    #[error(transparent)]
    Refused(Refusal),
    #[error(transparent)]
    Source(#[from] E),
}
