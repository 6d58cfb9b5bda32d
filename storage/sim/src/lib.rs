//! Runs the production engine in a simulated world, the same way each time for a given seed.
//!
//! The [`world`] is a disk and a catalog that are slow, fail and crash. The `workload` uses the
//! engine as clients do, and holds each answer against the `model`. A broken promise is a panic.
//! A `trial` does the same for a cluster, whose hosts, nodes and network each fail on their own.
//! A `story` has mounts work on a file volume, in either world.

mod dice;
mod model;
mod plan;
mod run;
mod story;
mod totals;
mod trial;
mod workload;
pub mod world;

pub use dice::Dice;
pub use run::{Failure, Mode, run_seed, run_seeds, trace_seed};
pub use story::SimulatedKernel;
pub use totals::Totals;
