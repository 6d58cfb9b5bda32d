//! File volumes beside JuiceFS, bindfs and the disk's own file system.

mod corpus;
mod scale;
mod sharing;
mod sides;
mod workloads;

use crate::runner::{Case, case};

pub fn cases() -> Vec<Case> {
    vec![
        case("files/tree", workloads::source_tree),
        case("files/data", workloads::data),
        case("files/latency", sharing::latency),
        case("files/two-writers", sharing::two_writers),
        case("files/million", scale::million_files),
    ]
}
