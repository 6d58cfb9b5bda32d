use std::process::ExitCode;

use coppice_vm::Settings;
use hyper::Method;

use super::api::{ForkRequest, Paused, Sandbox, Stopped};
use super::args::Command;
use super::exec::exec;
use crate::cli::output::{Measure, Output, progress};
use crate::cli::{CliError, report, size};
use crate::client::Client;

const NO_BODY: Option<&()> = None;

pub async fn run(
    command: Command,
    client: &mut Client,
    output: &mut Output,
) -> Result<ExitCode, CliError> {
    match command {
        Command::Start { volume, options } => {
            let spinner = progress("booting", Measure::Time);
            let (path, settings) = (format!("/v1/sandboxes/{volume}"), Settings::from(options));
            let sandbox: Sandbox = client.call(Method::POST, &path, Some(&settings)).await?;
            drop(spinner);
            let accelerator = sandbox.machine.accelerator;
            output.show(&sandbox, format_args!("started {volume} ({accelerator})"))?;
        }
        Command::Exec { volume, options } => {
            return exec(client, output, &volume, &options.into()).await.map(ExitCode::from);
        }
        Command::Pause { volume } => {
            let spinner = progress("pausing", Measure::Time);
            let path = format!("/v1/sandboxes/{volume}/pause");
            let paused: Paused = client.call(Method::POST, &path, NO_BODY).await?;
            drop(spinner);
            let stored = size::show(paused.stored_bytes);
            output.show(&paused, format_args!("paused {volume} ({stored} of memory stored)"))?;
        }
        Command::Resume { volume } => {
            let spinner = progress("resuming", Measure::Time);
            let path = format!("/v1/sandboxes/{volume}/resume");
            let sandbox: Sandbox = client.call(Method::POST, &path, NO_BODY).await?;
            drop(spinner);
            output.show(&sandbox, format_args!("resumed {volume}"))?;
        }
        Command::Fork { source, copies } => {
            let request = ForkRequest { names: copies.names()? };
            let spinner = progress("forking", Measure::Time);
            let path = format!("/v1/sandboxes/{source}/forks");
            let copies: Vec<Sandbox> = client.call(Method::POST, &path, Some(&request)).await?;
            drop(spinner);
            let names = Vec::from_iter(copies.iter().map(|copy| copy.volume.to_string()));
            output.show(&copies, format_args!("forked {source} into {}", names.join(", ")))?;
        }
        Command::Stop { volume, timeout } => {
            let spinner = progress("stopping", Measure::Time);
            let path = format!("/v1/sandboxes/{volume}?timeout_seconds={timeout}");
            let stopped: Stopped = client.call(Method::DELETE, &path, NO_BODY).await?;
            drop(spinner);
            let how = if stopped.clean { "" } else { " by force: what it had not synced is lost" };
            output.show(&stopped, format_args!("stopped {volume}{how}"))?;
        }
        Command::List { all } => {
            let path = format!("/v1/sandboxes?all={all}");
            let sandboxes: Vec<Sandbox> = client.call(Method::GET, &path, NO_BODY).await?;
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
