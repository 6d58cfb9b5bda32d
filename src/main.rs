//! The `coppice` command: a host, and the client of its API.

mod access;
mod api;
mod bucket;
mod cli;
mod cluster;
mod config;
mod daemon;
mod host;
mod limits;
mod monitor;
mod mount;
mod server;
mod signals;
mod socket;
mod vm;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::cli::{Arguments, CliError};

fn main() -> ExitCode {
    match run() {
        Ok(code) => code,
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.is_closed_output() => ExitCode::SUCCESS,
        Err(error) => {
            // If standard error is closed too, the exit code is all that can be said.
            let _ = writeln!(std::io::stderr(), "coppice: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<ExitCode, CliError> {
    let words = config::expand(Arguments::command, std::env::args_os().collect())?;
    cli::run(Arguments::parse_from(words))
}
