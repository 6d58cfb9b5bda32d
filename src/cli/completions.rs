use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use super::output::Output;
use super::{Arguments, CliError};

pub fn print(shell: Shell, output: &mut Output) -> Result<(), CliError> {
    // Not straight to the output: the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "coppice", &mut script);
    let script = String::from_utf8_lossy(&script);
    output.show(&json!({"shell": shell.to_string(), "script": script}), script.trim_end())
}
