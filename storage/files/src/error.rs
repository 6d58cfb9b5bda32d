use coppice_posix::{Refusal, Stop};
use coppice_volume::VolumeError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum FilesError {
    #[error(transparent)]
    Volume(#[from] VolumeError),
    #[error(transparent)]
    Refused(Refusal),
    #[error("the volume is checked out by the exclusive mount at {0}: unmount that, or only read")]
    CheckedOut(String),
    #[error("the volume has a writer at {0}, so it cannot be checked out: unmount that first")]
    HasWriter(String),
    #[error("the volume has {0} mounts, which is the most: unmount one first")]
    TooManyMounts(usize),
    #[error("this token or mount may only read: add --read-only, or use a token that may write")]
    ReadOnly,
    #[error("the host has ended this mount's session")]
    Fenced,
    #[error("the volume was opened anew")]
    NewTenure,
    #[error("an earlier request has not arrived")]
    OutOfTurn,
    #[error("a mount sent {0}: use the same version of coppice as the host")]
    Protocol(&'static str),
    #[error("the volume's limit on rate holds this back")]
    Throttled,
}

impl From<Stop<VolumeError>> for FilesError {
    fn from(stop: Stop<VolumeError>) -> Self {
        match stop {
            Stop::Refused(refusal) => Self::Refused(refusal),
            Stop::Source(error) => Self::Volume(error),
        }
    }
}
