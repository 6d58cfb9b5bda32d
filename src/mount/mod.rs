//! `mount` and `unmount`, the process that serves a mount, and the host's end of its connections.

mod admission;
mod cli;
mod control;
mod error;
mod guest;
mod link;
mod process;
mod routes;
mod wire;

pub use cli::{MountOptions, Source, UnmountOptions, mount, unmount};
pub use error::MountCommandError;
pub use guest::{GuestOptions, serve_guest};
pub use routes::routes;
