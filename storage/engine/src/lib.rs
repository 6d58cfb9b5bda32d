//! The storage engine, assembled. A host needs no other storage crate.

mod buckets;
mod cluster;
mod command;
mod directory;
mod engine;
mod error;
mod files;
mod installation;
mod keys;
mod limits;
mod objects;
mod parts;
mod vitals;
mod zones;

pub use cluster::{FrontEnds, HostStatus, Status};
pub use coppice_files::{FilesError, Mount, Target};
pub use coppice_reclaim::{FsckReport, GcReport, Problem, Usage};
pub use coppice_replica::NodeStatus;
pub use coppice_replica::protocol as node_protocol;
pub use coppice_volume::{Annex, quota};
pub use coppice_volume::{
    Attachment, BlockVolume, BootDisk, Changes, Description, HostId, ImageId, Import, Kind, Label,
    ListPlace, NameError, Origin, Pinned, Reference, SIZE_BYTES_MAX, Staged, VolumeError,
    VolumeName,
};
pub use directory::{
    ClusterOptions, ColdDisk, EmbeddedOptions, MASTER_KEY_FILE, StorageNode, create_master_key,
};
pub use engine::Engine;
pub use error::{Error, ErrorKind};
pub use keys::{KeyError, KeySource, short_id};
pub use limits::Limits;
pub use parts::{ClusterParts, Parts, Storage};
pub use vitals::{Vitals, WriteBack};
