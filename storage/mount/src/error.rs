use coppice_posix::{Refusal, Stop};
use coppice_volume::VolumeError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum MountError {
    #[error(transparent)]
    Refused(Refusal),
    /// The mount goes on when the host is back.
    #[error("the host is out of reach: {0}")]
    Offline(String),
    /// For good.
    #[error("{0}")]
    Failed(String),
}

impl From<Stop<Self>> for MountError {
    fn from(stop: Stop<Self>) -> Self {
        match stop {
            Stop::Refused(refusal) => Self::Refused(refusal),
            Stop::Source(error) => error,
        }
    }
}

impl From<VolumeError> for MountError {
    fn from(error: VolumeError) -> Self {
        tracing::error!(%error, "cannot read the volume");
        Self::Refused(Refusal::Damaged)
    }
}
