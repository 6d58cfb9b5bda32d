//! Volumes, checkpoints and branches.
//!
//! A *snapshot* is an immutable state: a tree root, or for a short while a stretch of log over
//! another snapshot. A checkpoint is a name for a snapshot, and a volume is a log over one.

mod backing;
mod backlog;
mod block;
mod boot;
mod context;
mod error;
mod folder;
mod forest;
mod head;
mod hosts;
pub mod keyed;
pub mod quota;
mod snapshot;
pub mod tables;
mod volumes;
mod weak_map;

pub use block::{Annex, BlockRun, BlockVolume, Edit};
pub use boot::BootDisk;
pub use context::VolumeLimits;
pub use coppice_types::{Label, NameError, Reference, VolumeName};
pub use error::VolumeError;
pub use forest::{Below, Forest, Root, Tree};
pub use hosts::{HostId, Hosts, SoleHost};
pub(crate) use quota::Account;
pub use tables::{Kind, Origin};
pub use volumes::{
    Attachment, Changes, Description, ImageId, Import, ListPlace, PinTicket, Pinned,
    SIZE_BYTES_MAX, Served, Staged, Unsettled, Volumes,
};
