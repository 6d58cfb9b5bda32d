//! File volumes on the user's own bucket.
//!
//! The volume made on a bucket is its *source*: it lists directories when they are first used, and
//! writes changes back. Its checkpoints and branches only read objects. docs/architecture.md gives
//! the rules that keep both sides' data safe.

mod attributes;
mod buckets;
mod cache;
mod error;
mod headers;
mod history;
mod layout;
mod link;
mod listing;
mod locks;
mod mirror;
mod note;
mod prefetch;
mod prepare;
mod read;
mod screen;
mod settings;
mod status;
pub mod store;
mod write_back;

pub use buckets::{Buckets, Pins};
pub use error::BucketError;
pub use history::Stillness;
pub use link::Requests;
pub use mirror::BucketMirror;
pub use prefetch::Prefetched;
pub use settings::{Credentials, Location, Provider, Settings};
pub use status::{Conflict, ConflictKind, Hidden, HiddenReason, Status};
