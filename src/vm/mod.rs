//! Sandboxes: the `vm` subcommands, their routes, and the host's record of the running guests.

mod args;
mod cli;
mod errors;
mod exec;
mod life;
mod listing;
mod mounts;
mod pause;
mod paused;
mod recovery;
mod routes;
mod sandboxes;
mod terminal;

pub use args::Command;
pub use cli::run;
pub use paused::admit_writer;
pub use recovery::recover;
pub use routes::routes;
pub use sandboxes::Sandboxes;

use crate::api::sandbox as api;
