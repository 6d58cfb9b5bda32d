use std::process::ExitCode;

use coppice_client::Client;
use coppice_vm::Settings;

use super::api::{Sandbox, StopRequest};
use super::args::Command;
use super::exec::exec;
use crate::cli::output::{Measure, Output, progress};
use crate::cli::{CliError, report, size};

pub async fn run(
    command: Command,
    client: &mut Client,
    output: &mut Output,
) -> Result<ExitCode, CliError> {
    match command {
        Command::Start { volume, options } => {
            let spinner = progress("booting", Measure::Time);
            let sandbox = client.start_sandbox(&volume, &Settings::from(options)).await?;
            drop(spinner);
            let accelerator = sandbox.machine.accelerator;
            output.show(&sandbox, format_args!("started {volume} ({accelerator})"))?;
        }
        Command::Exec { volume, options } => {
            return exec(client, output, &volume, &options.into()).await.map(ExitCode::from);
        }
        Command::Pause { volume } => {
            let spinner = progress("pausing", Measure::Time);
            let paused = client.pause_sandbox(&volume).await?;
            drop(spinner);
            let stored = size::show(paused.stored_bytes);
            output.show(&paused, format_args!("paused {volume} ({stored} of memory stored)"))?;
        }
        Command::Resume { volume } => {
            let spinner = progress("resuming", Measure::Time);
            let sandbox = client.resume_sandbox(&volume).await?;
            drop(spinner);
            output.show(&sandbox, format_args!("resumed {volume}"))?;
        }
        Command::Fork { source, copies } => {
            let names = copies.names()?;
            let spinner = progress("forking", Measure::Time);
            let copies = client.fork_sandbox(&source, names).await?;
            drop(spinner);
            let names = Vec::from_iter(copies.iter().map(|copy| copy.volume.to_string()));
            output.show(&copies, format_args!("forked {source} into {}", names.join(", ")))?;
        }
        Command::Stop { volume, timeout } => {
            let spinner = progress("stopping", Measure::Time);
            let request = StopRequest { timeout_seconds: Some(timeout) };
            let stopped = client.stop_sandbox(&volume, request).await?;
            drop(spinner);
            let how = if stopped.clean { "" } else { " by force: what it had not synced is lost" };
            output.show(&stopped, format_args!("stopped {volume}{how}"))?;
        }
        Command::List { all } => {
            let sandboxes = client.sandboxes(all).await?;
            output.show(&sandboxes, table(&sandboxes))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn table(sandboxes: &[Sandbox]) -> String {
    let heading = ["VOLUME", "STATE", "CPUS", "MEMORY", "ACCELERATOR", "PID"];
    let mut rows = vec![heading.map(String::from)];
    rows.extend(sandboxes.iter().map(|Sandbox { volume, state, pid, machine }| {
        [
            volume.to_string(),
            state.name().to_owned(),
            machine.cpus.to_string(),
            size::show(machine.memory_bytes),
            machine.accelerator.to_string(),
            pid.map_or("-".to_owned(), |pid| pid.to_string()),
        ]
    }));
    report::table(&rows)
}
