//! Block volumes beside tuned qcow2. It drives the real binary and prints a Markdown table.
//!
//! `cargo bench --bench blocks -- --help` lists the options.

mod api;
mod bench;
mod cases;
mod fio;
mod host;
mod load;
mod qemu;
mod report;
mod runner;
#[path = "../../tests/support/mod.rs"]
mod support;
mod system;
mod vhost;

fn main() -> anyhow::Result<()> {
    runner::run(cases::all())
}
