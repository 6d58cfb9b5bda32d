//! Results on standard output, and progress on standard error.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::CliError;

pub struct Output {
    pub json: bool,
    stdout: BufWriter<Stdout>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, stdout: BufWriter::new(io::stdout()) }
    }

    /// Prints a command's result: `value` with `--json`, or else `text`.
    pub fn show(&mut self, value: &impl Serialize, text: impl Display) -> Result<(), CliError> {
        if self.json {
            let written = serde_json::to_writer(&mut self.stdout, value);
            written.map_err(|error| CliError::Output(error.into()))?;
        } else {
            self.write(text)?;
        }
        self.end_line()
    }

    /// Prints part of a result that is too large to hold.
    pub fn write(&mut self, text: impl Display) -> Result<(), CliError> {
        write!(self.stdout, "{text}").map_err(CliError::Output)
    }

    pub fn end_line(&mut self) -> Result<(), CliError> {
        self.write('\n')?;
        self.stdout.flush().map_err(CliError::Output)
    }
}

/// What a progress line shows after its message.
pub enum Measure {
    Time,
    Bytes,
    BytesOf(u64),
}

/// A progress line that only a terminal sees, and that goes away on drop.
pub fn progress(message: impl Into<Cow<'static, str>>, measure: Measure) -> ProgressBar {
    if !io::stderr().is_terminal() {
        return ProgressBar::hidden();
    }
    let (length, template) = match measure {
        Measure::Time => (0, "{spinner} {msg} {elapsed}"),
        Measure::Bytes => (0, "{spinner} {msg} {bytes} {elapsed}"),
        Measure::BytesOf(total) => (total, "{msg} {wide_bar} {bytes} of {total_bytes} {elapsed}"),
    };
    let style = ProgressStyle::with_template(template);
    let bar = ProgressBar::new(length)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_message(message)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}
