//! Showing and setting a volume's limits. The engine enforces them.

mod cli;
mod routes;

pub use cli::{LimitOptions, rows, run};
pub use routes::{if_set, routes};
