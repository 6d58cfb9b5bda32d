//! The table.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Result, anyhow};

use crate::chart::Bar;

/// What the ratio of a row's figure to its reference should be.
#[derive(Clone, Copy)]
pub enum Target {
    Unset,
    AtLeast(f64),
    AtMost(f64),
    /// For times. The ratio is then the other way up, so that more is better.
    TimesAsFast(f64),
}

pub struct Row {
    measure: String,
    figure: f64,
    reference_name: String,
    reference: f64,
    target: Target,
    /// The reference is another program's speed, so the chart shows the row.
    has_peer: bool,
    is_waived: bool,
    note: String,
}

impl Row {
    /// `measure` ends with the unit of both figures.
    pub fn new(measure: &str, figure: f64, (name, reference): (&str, f64), target: Target) -> Self {
        let (measure, reference_name, note) = (measure.to_owned(), name.to_owned(), String::new());
        let (has_peer, is_waived) = (false, false);
        Self { measure, figure, reference_name, reference, target, has_peer, is_waived, note }
    }

    pub fn limited(measure: &str, figure: f64, limit: f64) -> Self {
        Self::new(measure, figure, ("limit", limit), Target::AtMost(1.0))
    }

    pub fn beside(measure: &str, figure: f64, peer: (&str, f64), target: Target) -> Self {
        Self { has_peer: true, ..Self::new(measure, figure, peer, target) }
    }

    /// Both figures are in milliseconds.
    pub fn timed_beside(measure: &str, figure: f64, peer: (&str, f64), speedup: f64) -> Self {
        Self::beside(&format!("{measure}, ms"), figure, peer, Target::TimesAsFast(speedup))
    }

    /// Adds figures that have no target, each after its name.
    pub fn noting<'a>(
        self,
        topic: &str,
        figures: impl IntoIterator<Item = (&'a str, f64)>,
    ) -> Self {
        let figures = figures.into_iter().map(|(name, value)| format!("{name} {}", rounded(value)));
        Self { note: format!("{topic}: {}", Vec::from_iter(figures).join(", ")), ..self }
    }

    /// For two targets of which one is enough. Only the easier is set.
    pub fn either(first: Self, second: Self) -> [Self; 2] {
        let harder = usize::from(first.attainment() >= second.attainment());
        let mut rows = [first, second];
        rows[harder].is_waived = true;
        rows
    }

    fn ratio(&self) -> f64 {
        match self.target {
            Target::TimesAsFast(_) => self.reference / self.figure,
            _ => self.figure / self.reference,
        }
    }

    /// At least 1 if the target is met.
    fn attainment(&self) -> Option<f64> {
        match self.target {
            Target::Unset => None,
            Target::AtLeast(bound) | Target::TimesAsFast(bound) => Some(self.ratio() / bound),
            Target::AtMost(bound) => Some(bound / self.ratio()),
        }
    }

    fn bar(&self, case: &str) -> Option<Bar> {
        let (Target::AtLeast(target) | Target::TimesAsFast(target)) = self.target else {
            return None;
        };
        let (group, title) = (case.split('/').next()?, self.measure.rsplit_once(", ")?.0);
        let label = format!("{group}: {title} ({})", self.reference_name.split(',').next()?);
        (self.has_peer && !self.is_waived).then(|| Bar { label, speedup: self.ratio(), target })
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = match self.target {
            Target::Unset => String::new(),
            _ if self.is_waived => String::new(),
            Target::AtLeast(bound) | Target::TimesAsFast(bound) => format!("≥ {bound}"),
            Target::AtMost(bound) => format!("≤ {bound}"),
        };
        let is_met = self.is_waived || self.attainment().is_none_or(|share| share >= 1.0);
        let verdict = if is_met { "" } else { " **missed**" };
        let (figure, reference) = (rounded(self.figure), rounded(self.reference));
        let (Self { measure, reference_name: name, note, .. }, ratio) = (self, self.ratio());
        write!(out, "{measure} | {figure} | {reference} | {name} | {ratio:.2} | ")?;
        write!(out, "{target}{verdict} | {note}")
    }
}

fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

#[derive(Default)]
pub struct Report {
    lines: Vec<String>,
    pub bars: Vec<Bar>,
    has_failures: bool,
}

impl Report {
    /// Adds a case's rows, and shows them at once on standard error. A failure is a row too.
    pub fn run(&mut self, case: &str, measure: impl FnOnce() -> Result<Vec<Row>>) {
        let (start, first_line) = (Instant::now(), self.lines.len());
        eprintln!("{case} ...");
        let outcome = catch_unwind(AssertUnwindSafe(measure));
        match outcome.unwrap_or_else(|_| Err(anyhow!("the case panicked"))) {
            Ok(rows) => {
                self.lines.extend(rows.iter().map(|row| format!("| {case} | {row} |")));
                self.bars.extend(rows.iter().filter_map(|row| row.bar(case)));
            }
            Err(error) => {
                eprintln!("{error:#}");
                self.lines.push(format!("| {case} | | | | | | **failed** | |"));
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
            "| Case | Measure | Coppice | Reference | Which is | Ratio | Target | Note |"
        )?;
        writeln!(out, "|---|---|--:|--:|---|--:|---|---|")?;
        self.lines.iter().try_for_each(|line| writeln!(out, "{line}"))
    }
}
