//! The names and reports that the engine and its clients share.
//!
//! They are part of the HTTP API, and their doc comments are its reference. Some are also stored,
//! so a field's place matters.

pub mod bucket;
mod cluster;
mod image;
mod keys;
mod names;
pub mod sandbox;
mod space;
mod volume;

pub use cluster::{HostId, HostStatus, NodeStatus, Status};
pub use image::ImageId;
pub use keys::{HostKeys, KeyStatus};
pub use names::{Label, NameError, Reference, VolumeName};
pub use space::{FsckReport, GcReport, Problem, Usage};
pub use volume::{Description, Kind, Mount, Origin, WrongKind};
