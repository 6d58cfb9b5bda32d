//! Everything that the engine takes from its surroundings, other than disk, network and catalog.

pub mod blocking;
mod budget;
mod cache;
mod runtime;
mod tally;

pub use budget::{Budget, Pace, Reservation};
pub use cache::{Cache, Weigh, cache};
pub use runtime::{Gate, Runtime};
pub use tally::{CacheReading, Lookups, Tally};
