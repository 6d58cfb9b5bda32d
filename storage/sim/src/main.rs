use std::num::NonZero;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use coppice_sim::{Failure, Mode};

/// Runs the engine through seeded faults and crashes, and checks it against a model.
#[derive(Parser)]
struct Arguments {
    /// What to simulate
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "embedded,cluster,embedded-files,cluster-files"
    )]
    mode: Vec<Mode>,
    /// How many seeds to run in each mode
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// The seed to start from
    #[arg(long, default_value_t = 0)]
    first_seed: u64,
    /// Run the first seed alone, and print every step
    #[arg(long, conflicts_with = "seeds")]
    trace: bool,
}

#[expect(clippy::disallowed_methods, reason = "the time is only printed")]
fn run(mode: Mode, &Arguments { seeds, first_seed, trace, .. }: &Arguments) -> Vec<Failure> {
    if trace {
        let (trace, outcome) = coppice_sim::trace_seed(mode, first_seed);
        print!("{trace}");
        return Vec::from_iter(outcome.err());
    }
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    let (began, seeds) = (Instant::now(), first_seed..first_seed.saturating_add(seeds));
    let (totals, failures) = coppice_sim::run_seeds(mode, seeds, threads);
    println!("{}\n{totals}{:.1?} on {threads} threads", mode.name(), began.elapsed());
    failures
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let failures = Vec::from_iter(arguments.mode.iter().flat_map(|mode| run(*mode, &arguments)));
    failures.iter().for_each(|failure| eprintln!("{failure}"));
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
