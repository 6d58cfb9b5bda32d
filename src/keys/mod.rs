//! Showing and rotating the master key.

mod cli;
mod routes;

pub use cli::{KeyCommand, run, write_new};
pub use routes::routes;
