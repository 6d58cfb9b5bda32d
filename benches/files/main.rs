//! File volumes beside JuiceFS, bindfs and the disk's own file system. It drives the real binary
//! with real programs, and prints a Markdown table.
//!
//! `cargo bench --bench files -- --help` lists the options.

#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/bench.rs"]
mod bench;
mod corpus;
#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/report.rs"]
mod report;
#[path = "../support/runner.rs"]
mod runner;
mod scale;
mod sharing;
mod sides;
#[path = "../../tests/support/mod.rs"]
mod support;
#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/system.rs"]
mod system;
mod workloads;

use crate::runner::case;

fn main() -> anyhow::Result<()> {
    runner::run(vec![
        case("files/tree", workloads::source_tree),
        case("files/data", workloads::data),
        case("files/latency", sharing::latency),
        case("files/two-writers", sharing::two_writers),
        case("files/million", scale::million_files),
    ])
}
