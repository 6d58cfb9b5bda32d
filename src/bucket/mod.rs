//! Volumes on the user's own bucket: their routes, commands and reports.

mod cli;
mod report;
mod routes;
mod settings;

pub use cli::{Command, LinkOptions, run};
pub use report::rows;
pub use routes::routes;
pub use settings::settings;
