//! A mount's side of a file volume. It is the same beside the host and across a network, and knows
//! nothing of FUSE.
//!
//! With the delegation it runs the rules on its cache and streams the operations to the owner. It
//! keeps each until it is durable, so that it can send it again to a new owner.

mod births;
mod cache;
mod error;
mod fetch;
mod operate;
mod read;
mod seams;
mod session;
mod sieve;
mod state;
mod stream;
mod watch;

pub use coppice_files::protocol::Space;
pub use error::MountError;
pub use seams::{Kernel, Lane, Link, Stale};
pub use session::{Options, Session, Stamp, Trust};
