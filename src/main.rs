//! The `coppice` command: a host, and the client of its API.

mod access;
#[cfg(target_env = "gnu")]
mod allocator;
mod api;
mod bucket;
mod cli;
mod cluster;
mod config;
mod daemon;
mod host;
mod keys;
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
use serde_json::json;

use crate::cli::{Arguments, CliError};

fn main() -> ExitCode {
    let words = config::expand(Arguments::command, std::env::args_os().collect());
    let arguments = words.map(Arguments::parse_from).map_err(CliError::from);
    let json = arguments.as_ref().is_ok_and(|arguments| arguments.json);
    match arguments.and_then(cli::run) {
        Ok(code) => code,
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.is_closed_output() => ExitCode::SUCCESS,
        Err(error) => {
            let line = match json {
                true => json!({"error": {"code": error.code(), "message": error.to_string()}})
                    .to_string(),
                false => format!("coppice: {error}"),
            };
            // If standard error is closed too, the exit code is all that can be said.
            let _ = writeln!(std::io::stderr(), "{line}");
            ExitCode::FAILURE
        }
    }
}
