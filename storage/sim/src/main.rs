use std::num::NonZero;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;

/// Runs the engine through seeded faults and crashes, and checks it against a model.
#[derive(Parser)]
struct Arguments {
    /// How many seeds to run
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
fn main() -> ExitCode {
    let Arguments { seeds, first_seed, trace } = Arguments::parse();
    let failures = if trace {
        let (trace, outcome) = coppice_sim::trace_seed(first_seed);
        print!("{trace}");
        Vec::from_iter(outcome.err())
    } else {
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
        let (began, seeds) = (Instant::now(), first_seed..first_seed.saturating_add(seeds));
        let (totals, failures) = coppice_sim::run_seeds(seeds, threads);
        println!("{totals}{:.1?} on {threads} threads", began.elapsed());
        failures
    };
    failures.iter().for_each(|failure| eprintln!("{failure}"));
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
