//! File volumes on their host.
//!
//! One [`Owner`] serves a volume to all its mounts and gateways. A mount that is alone holds the
//! *delegation*: it answers operations itself and streams them here. Otherwise operations run here,
//! and complete only when no mount caches what they changed.

mod error;
mod mirror;
mod owner;
pub mod protocol;
mod service;

pub use error::FilesError;
pub use mirror::{Mirror, Mirrors};
pub use owner::{Hold, Mount, Owner, Transaction};
pub use service::{Files, Target, Use};
