//! Sandboxes beside QEMU's own snapshots. It drives the real binary and prints a Markdown table.
//!
//! `cargo bench --bench sandboxes -- --help` lists the options.

#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/bench.rs"]
mod bench;
mod memory;
mod peer;
#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/report.rs"]
mod report;
#[path = "../support/runner.rs"]
mod runner;
#[path = "../../tests/support/mod.rs"]
mod support;
#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/system.rs"]
mod system;

use crate::runner::case;

fn main() -> anyhow::Result<()> {
    runner::run(vec![
        case("sandbox/pause", memory::pause_and_resume),
        case("sandbox/fork", memory::fork),
        case("sandbox/space", memory::space),
    ])
}
