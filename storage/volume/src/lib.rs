//! Volumes, checkpoints and branches.
//!
//! A *snapshot* is an immutable state: a tree root, or for a short while a stretch of log over
//! another snapshot. A checkpoint is a name for a snapshot, and a volume is a log over one.

mod backlog;
mod block;
mod boot;
mod context;
mod error;
mod folder;
mod head;
mod hosts;
mod names;
mod snapshot;
pub mod tables;
mod volumes;
mod weak_map;

pub use block::{Annex, BlockRun, BlockVolume, Edit, Root};
pub use boot::BootDisk;
pub use context::VolumeLimits;
pub use error::VolumeError;
pub use hosts::{HostId, Hosts, SoleHost};
pub use names::{Label, NameError, Reference, VolumeName};
pub use tables::Origin;
pub use volumes::{
    Attachment, Changes, Description, ImageId, Import, PinTicket, Pinned, SIZE_BYTES_MAX, Staged,
    Unsettled, Volumes,
};
