//! Volumes on the user's own bucket: their routes, commands and reports.

pub mod api;
mod cli;
mod report;
mod routes;

pub use cli::{Command, LinkOptions, run};
pub use report::rows;
pub use routes::routes;
