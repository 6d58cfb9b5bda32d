//! Sealed segments in an object store, behind the engine's seam to a disk.
//!
//! A file is written once: appends, then one sync, which makes the whole object appear. Until then
//! nothing of it can be read, and dropping the appender leaves nothing behind.
//!
//! A request is retried a few times. After that, [`is_transient`] errors are worth another try
//! later. `NotFound` means that the object is missing, and `PermissionDenied` that the credentials
//! were refused.

mod backend;
mod disk;
mod error;
mod store;
mod upload;

pub use backend::{Environment, MACHINE_ROLE_SWITCH};
pub use disk::ColdDisk;
pub use error::{ColdError, is_transient};
pub use store::ColdStore;
