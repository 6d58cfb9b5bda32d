//! Sandboxes: the `vm` subcommands, their routes, and the host's record of the running guests.

mod api;
mod args;
mod cli;
mod routes;
mod sandboxes;

pub use args::Command;
pub use cli::run;
pub use routes::routes;
pub use sandboxes::{Sandboxes, recover};
