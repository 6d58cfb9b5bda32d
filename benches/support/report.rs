//! The table.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Result, anyhow};

/// What the ratio of a row's figure to its reference should be.
#[derive(Clone, Copy)]
pub enum Target {
    Unset,
    AtLeast(f64),
    AtMost(f64),
}

pub struct Row {
    measure: String,
    figure: f64,
    reference_name: String,
    reference: f64,
    target: Target,
}

impl Row {
    /// `measure` ends with the unit of both figures.
    pub fn new(measure: &str, figure: f64, reference: (&str, f64), target: Target) -> Self {
        let (measure, reference_name) = (measure.to_owned(), reference.0.to_owned());
        Self { measure, figure, reference_name, reference: reference.1, target }
    }

    pub fn limited(measure: &str, figure: f64, limit: f64) -> Self {
        Self::new(measure, figure, ("limit", limit), Target::AtMost(1.0))
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ratio = self.figure / self.reference;
        let verdict = |is_met| if is_met { "met" } else { "**missed**" };
        let (target, verdict) = match self.target {
            Target::Unset => (String::new(), ""),
            Target::AtLeast(bound) => (format!("≥ {bound}"), verdict(ratio >= bound)),
            Target::AtMost(bound) => (format!("≤ {bound}"), verdict(ratio <= bound)),
        };
        let (figure, reference) = (rounded(self.figure), rounded(self.reference));
        let Self { measure, reference_name: name, .. } = self;
        write!(
            out,
            "{measure} | {figure} | {reference} | {name} | {ratio:.2} | {target} | {verdict}"
        )
    }
}

fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

#[derive(Default)]
pub struct Report {
    lines: Vec<String>,
    has_failures: bool,
}

impl Report {
    /// Adds a case's rows, and shows them at once on standard error. A failure is a row too.
    pub fn run(&mut self, case: &str, measure: impl FnOnce() -> Result<Vec<Row>>) {
        let (start, first_line) = (Instant::now(), self.lines.len());
        eprintln!("{case} ...");
        let outcome = catch_unwind(AssertUnwindSafe(measure));
        match outcome.unwrap_or_else(|_| Err(anyhow!("the case panicked"))) {
            Ok(rows) => self.lines.extend(rows.iter().map(|row| format!("| `{case}` | {row} |"))),
            Err(error) => {
                eprintln!("{error:#}");
                self.lines.push(format!("| `{case}` | | | | | | | **failed** |"));
                self.has_failures = true;
            }
        }
        eprintln!("{}\n({:.0?})", self.lines[first_line..].join("\n"), start.elapsed());
    }

    pub fn is_complete(&self) -> bool {
        !self.has_failures
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "| Case | Measure | Coppice | Reference | Which is | Ratio | Target | Result |"
        )?;
        writeln!(out, "|---|---|--:|--:|---|--:|---|---|")?;
        self.lines.iter().try_for_each(|line| writeln!(out, "{line}"))
    }
}
