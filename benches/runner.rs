//! The benchmark's command line: it runs the chosen cases and prints the table.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::bench::Bench;
use crate::report::{Report, Row};
use crate::{chart, system};

type Measure = dyn Fn(&Bench) -> Result<Vec<Row>>;

pub struct Case {
    name: String,
    run: Box<Measure>,
}

pub fn case(name: &str, run: impl Fn(&Bench) -> Result<Vec<Row>> + 'static) -> Case {
    Case { name: name.to_owned(), run: Box::new(run) }
}

#[derive(Parser)]
struct Arguments {
    /// Run only the cases whose names contain one of these, such as `nbd/` or `read-4k`
    filters: Vec<String>,
    /// Print the names of the cases and run nothing
    #[arg(long)]
    list: bool,
    /// One round at a sixteenth of the size. It shows that the cases work, not what they reach
    #[arg(long)]
    quick: bool,
    /// Samples behind each median [default: 3, or 1 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    rounds: Option<u64>,
    /// A directory on the disk to measure. A full run needs 50 GB there
    #[arg(long, default_value = "/var/tmp")]
    dir: PathBuf,
    /// Also draw the ratios to the peers, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Given by `cargo bench`, and not by `cargo test`
    #[arg(long, hide = true)]
    bench: bool,
}

pub fn run(mut cases: Vec<Case>) -> Result<()> {
    let Arguments { filters, list, quick, rounds, dir, chart, bench } = Arguments::parse();
    for filter in &filters {
        let is_known = cases.iter().any(|case| case.name.contains(filter));
        ensure!(is_known || !bench, "no case matches `{filter}`: see --list");
    }
    cases.retain(|case| filters.is_empty() || filters.iter().any(|it| case.name.contains(it)));
    if list || !bench {
        cases.iter().for_each(|case| println!("{}", case.name));
        return Ok(());
    }

    system::defer_interrupts();
    let root = tempfile::tempdir_in(&dir).with_context(|| format!("cannot use {dir:?}"))?;
    let rounds = rounds.unwrap_or(if quick { 1 } else { 3 });
    let mut report = Report::default();
    for case in cases.iter().take_while(|_| !system::was_interrupted()) {
        let scratch = tempfile::tempdir_in(&root)?;
        let bench = Bench { quick, rounds, shared: root.path(), scratch: scratch.path() };
        report.run(&case.name, || (case.run)(&bench));
        system::set_aside_sparse_files(scratch.path(), root.path())?;
    }
    print!("{report}");
    if let Some(path) = chart {
        std::fs::write(path, chart::draw(&report.bars)?)?;
    }
    ensure!(!system::was_interrupted(), "interrupted");
    ensure!(report.is_complete(), "some cases could not be measured");
    Ok(())
}
