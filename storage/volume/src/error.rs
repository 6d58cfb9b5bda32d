use std::sync::Arc;

use coppice_catalog::CatalogError;
use coppice_device::DeviceError;
use coppice_log::{LogError, SegmentId};
use coppice_tree::TreeError;

use crate::quota::QuotaError;
use crate::tables::SnapshotId;
use crate::{HostId, Reference, SIZE_BYTES_MAX, VolumeName};

#[derive(Clone, Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("there is no {} `{}`: `coppice list` shows what exists", .0.noun(), .0)]
    NotFound(Reference),
    #[error("the {} `{}` already exists: choose another name, or delete it first", .0.noun(), .0)]
    Exists(Reference),
    #[error("`{reference}` is attached at {endpoint}: stop what uses it and detach it first")]
    Attached { reference: Reference, endpoint: String },
    #[error("{0} already serves another attachment: detach that one, or choose another path")]
    EndpointTaken(String),
    #[error("`{0}` has checkpoints: delete them first, or add --with-checkpoints")]
    HasCheckpoints(VolumeName),
    #[error("only `import` makes a checkpoint with a label like {0}: choose another")]
    ReservedLabel(crate::Label),
    #[error("a volume's size must be from 1 byte to {} TiB, not {} bytes", SIZE_BYTES_MAX >> 40, .0)]
    BadSize(u64),
    #[error("`{name}` has {size_bytes} bytes and can only grow: give a larger size")]
    Shrink { name: VolumeName, size_bytes: u64 },
    #[error(
        "writes to `{0}` that had completed but were not flushed may be lost, after a power cut or \
         a disk fault: restart what uses it, and attach it again"
    )]
    WritesLost(Reference),
    #[error("`{0}` holds files, and this needs a block volume: use `coppice mount` for it")]
    NotBlocks(Reference),
    #[error("`{0}` is a block volume, and this needs one made with `coppice create --files`")]
    NotFiles(Reference),
    #[error("`{reference}` is mounted at {place}: unmount it first")]
    Mounted { reference: Reference, place: String },
    #[error("a checkpoint cannot be changed: branch it first")]
    Frozen,
    #[error("one change is too large for a log record")]
    ChangeTooLarge,
    #[error("what is stored about inode {0} is malformed, or a newer Coppice wrote it")]
    MalformedItem(u64),
    #[error("another host has taken `{0}` over: detach it here")]
    Displaced(Reference),
    #[error("host {0} has the volume, and is alive")]
    OwnedElsewhere(HostId),
    #[error("the catalog has lost snapshot {0}: run `coppice fsck`")]
    MissingSnapshot(SnapshotId),
    #[error("a record in segment {0} is malformed, or a newer Coppice wrote it")]
    MalformedRecord(SegmentId),
    #[error(transparent)]
    Quota(#[from] QuotaError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Tree(TreeError),
}

impl VolumeError {
    /// Whether something stored cannot be read, and waiting will not help.
    pub fn is_damage(&self) -> bool {
        matches!(
            self,
            Self::MissingSnapshot(_)
                | Self::MalformedRecord(_)
                | Self::MalformedItem(_)
                | Self::Tree(_)
                | Self::Log(LogError::Damaged { .. } | LogError::Gone(_))
        )
    }

    /// Whether waiting may be all that it takes.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Log(error) if error.is_transient())
    }
}

impl From<TreeError> for VolumeError {
    fn from(error: TreeError) -> Self {
        match error {
            TreeError::Log(error) => Self::Log(error),
            other => Self::Tree(other),
        }
    }
}

impl From<CatalogError> for VolumeError {
    fn from(error: CatalogError) -> Self {
        Self::Log(error.into())
    }
}

impl From<VolumeError> for DeviceError {
    fn from(error: VolumeError) -> Self {
        match error {
            VolumeError::Log(LogError::NoSpace) | VolumeError::Quota(_) => Self::NoSpace,
            other => Self::Io(Arc::new(other)),
        }
    }
}
