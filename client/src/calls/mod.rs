//! A method for each route.

mod buckets;
mod host;
mod keys;
mod limits;
mod sandboxes;
mod streams;
mod tokens;
mod volumes;

pub use streams::{Diff, Export, Piece};
