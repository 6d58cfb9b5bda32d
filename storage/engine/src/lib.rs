//! The storage engine, assembled. A host needs no other storage crate.

mod embedded;
mod engine;
mod error;
mod installation;
mod limits;

pub use coppice_reclaim::{FsckReport, GcReport, Problem, Usage};
pub use coppice_volume::{
    Attachment, BlockVolume, Changes, Description, Label, NameError, Origin, Pinned, Reference,
    SIZE_BYTES_MAX, Staged, VolumeError, VolumeName,
};
pub use embedded::EmbeddedOptions;
pub use engine::{Engine, Parts};
pub use error::{Error, ErrorKind};
pub use limits::Limits;
