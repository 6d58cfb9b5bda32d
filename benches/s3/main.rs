//! The S3 gateway beside MinIO. It drives the real binary and prints a Markdown table.
//!
//! `cargo bench --bench s3 -- --help` lists the options.

#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/bench.rs"]
mod bench;
mod large;
#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/report.rs"]
mod report;
#[path = "../support/runner.rs"]
mod runner;
mod servers;
mod small;
#[path = "../../tests/support/mod.rs"]
mod support;
#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/system.rs"]
mod system;

use crate::runner::case;

fn main() -> anyhow::Result<()> {
    runner::run(vec![
        case("s3/small", small::requests),
        case("s3/large", large::transfers),
        case("s3/million-keys", small::million_keys),
    ])
}
