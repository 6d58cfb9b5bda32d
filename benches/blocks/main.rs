//! Block volumes beside tuned qcow2. It drives the real binary and prints a Markdown table.
//!
//! `cargo bench --bench blocks -- --help` lists the options.

mod api;
#[path = "../support/bench.rs"]
mod bench;
mod cases;
mod fio;
mod host;
mod load;
mod qemu;
#[path = "../support/report.rs"]
mod report;
#[path = "../support/runner.rs"]
mod runner;
#[path = "../../tests/support/mod.rs"]
mod support;
#[path = "../support/system.rs"]
mod system;
mod vhost;

fn main() -> anyhow::Result<()> {
    runner::run(cases::all())
}
