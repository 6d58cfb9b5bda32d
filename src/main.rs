//! The `coppice` command: a host, and the client of its API.

mod access;
mod api;
mod bucket;
mod cli;
mod cluster;
mod daemon;
mod host;
mod limits;
mod mount;
mod server;
mod signals;
mod socket;
mod vm;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match cli::run(cli::Arguments::parse()) {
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
