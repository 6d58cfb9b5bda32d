//! S3's objects, versions, uploads and locks, as a view of a file volume.
//!
//! A key is a path, and its current version is the file there. A versioned bucket also keeps each
//! version as a *body*: bytes under an inode number that has no inode, and that no mount can
//! therefore change. Every [`Request`] runs on the host that owns the volume.

mod bodies;
mod editor;
mod error;
mod history;
mod lifecycle;
mod listing;
mod locks;
mod model;
mod path;
mod publish;
mod record;
mod removal;
pub mod request;
mod service;
mod settings;
mod transfers;
mod uploads;
mod walk;

pub use coppice_posix::Time;
pub use coppice_volume::keyed::RUN_BYTES_MAX as CHUNK_BYTES_MAX;
pub use error::ObjectError;
pub use lifecycle::{Due, Expiry, Rule};
pub use listing::{Page, Scope, is_empty};
pub use locks::{Lock, Mode, Retention, has_locks};
pub use model::{Algorithm, Checksum, Details, Object, Pairs, Piece, Summary, Version, VersionId};
pub use path::KEY_BYTES_MAX;
pub use request::{Answer, Ask, Reply, Request};
pub use service::Objects;
pub use settings::{DefaultRetention, Document, Period, Settings, Versioning};
pub use transfers::{Gateway, Handle};
pub use uploads::{PARTS_MAX, Part, Upload, UploadId};

type Result<T> = std::result::Result<T, ObjectError>;

/// A view of a volume, or a change in the making.
trait Tree: coppice_volume::keyed::Source<Error = coppice_volume::VolumeError> {}

impl<S: coppice_volume::keyed::Source<Error = coppice_volume::VolumeError>> Tree for S {}
