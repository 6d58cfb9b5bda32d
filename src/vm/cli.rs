use std::io::{Cursor, ErrorKind};
use std::process::ExitCode;

use axum::body::Body;
use coppice_vm::{Error, Settings, run_command};
use hyper::header::{CONNECTION, UPGRADE};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{stderr, stdin, stdout};

use super::api::{EXEC_PROTOCOL, Sandbox, Stopped};
use super::args::Command;
use crate::api::VolumeName;
use crate::cli::output::{Measure, Output, progress};
use crate::cli::{CliError, report, size};
use crate::client::{Client, ClientError};

const NO_BODY: Option<&()> = None;
/// What `--json` holds of each output stream.
const CAPTURE_BYTES_MAX: usize = 16 << 20;
/// As a shell reports a command that SIGPIPE ended.
const STATUS_CLOSED_OUTPUT: u8 = 141;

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
        Command::Exec { volume, workdir, env, command } => {
            let command =
                coppice_vm::Command { directory: workdir, environment: env, arguments: command };
            return exec(client, output, &volume, &command).await.map(ExitCode::from);
        }
        Command::Stop { volume, timeout } => {
            let spinner = progress("stopping", Measure::Time);
            let path = format!("/v1/sandboxes/{volume}?timeout_seconds={timeout}");
            let stopped: Stopped = client.call(Method::DELETE, &path, NO_BODY).await?;
            drop(spinner);
            let how = if stopped.clean { "" } else { " by force: what it had not synced is lost" };
            output.show(&stopped, format_args!("stopped {volume}{how}"))?;
        }
        Command::List => {
            let sandboxes: Vec<Sandbox> =
                client.call(Method::GET, "/v1/sandboxes", NO_BODY).await?;
            output.show(&sandboxes, table(&sandboxes))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn exec(
    client: &mut Client,
    output: &mut Output,
    volume: &VolumeName,
    command: &coppice_vm::Command,
) -> Result<u8, CliError> {
    let request = Request::post(format!("/v1/sandboxes/{volume}/exec"))
        .header(CONNECTION, "upgrade")
        .header(UPGRADE, EXEC_PROTOCOL)
        .body(Body::empty())
        .map_err(|error| ClientError::Request(error.to_string()))?;
    let upgraded = hyper::upgrade::on(client.send(request).await?).await;
    let host = TokioIo::new(upgraded.map_err(ClientError::from)?);
    if !output.json {
        return match run_command(host, command, stdin(), stdout(), stderr()).await {
            Err(error) if is(&error, ErrorKind::BrokenPipe) => Ok(STATUS_CLOSED_OUTPUT),
            outcome => Ok(outcome?),
        };
    }
    let [mut out, mut err] = [(); 2].map(|()| Cursor::new(vec![0; CAPTURE_BYTES_MAX].into()));
    let status = match run_command(host, command, stdin(), &mut out, &mut err).await {
        Err(error) if is(&error, ErrorKind::WriteZero) => {
            return Err(CliError::CaptureFull(size::show(CAPTURE_BYTES_MAX as u64)));
        }
        outcome => outcome?,
    };
    output.show(&json!({ "status": status, "stdout": text(&out), "stderr": text(&err) }), "")?;
    Ok(status)
}

fn is(error: &Error, kind: ErrorKind) -> bool {
    matches!(error, Error::Io { source, .. } if source.kind() == kind)
}

fn text(captured: &Cursor<Box<[u8]>>) -> String {
    String::from_utf8_lossy(&captured.get_ref()[..captured.position() as usize]).into_owned()
}

fn table(sandboxes: &[Sandbox]) -> String {
    let mut rows = vec![["VOLUME", "CPUS", "MEMORY", "ACCELERATOR", "PID"].map(String::from)];
    rows.extend(sandboxes.iter().map(|Sandbox { volume, pid, machine }| {
        [
            volume.to_string(),
            machine.cpus.to_string(),
            size::show(machine.memory_bytes),
            machine.accelerator.to_string(),
            pid.to_string(),
        ]
    }));
    report::table(&rows)
}
