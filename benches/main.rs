//! Every path beside its peers, in one run. It drives the real binary and prints a Markdown table.
//!
//! `cargo bench -- --help` lists the options.

mod bench;
mod blocks;
mod buckets;
mod chart;
mod files;
mod report;
mod runner;
mod s3;
mod sandboxes;
#[path = "../tests/support/mod.rs"]
mod support;
mod system;

fn main() -> anyhow::Result<()> {
    let groups = [blocks::cases, files::cases, s3::cases, buckets::cases, sandboxes::cases];
    runner::run(groups.into_iter().flat_map(|cases| cases()).collect())
}
