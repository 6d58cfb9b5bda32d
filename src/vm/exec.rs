//! The client's side of `vm exec`.

use std::io::{Cursor, ErrorKind};

use coppice_client::Client;
use coppice_vm::{Command, Error, Streams, run_command};
use serde_json::json;
use tokio::io::{stderr, stdin, stdout};

use super::terminal::{Controls, RawMode};
use crate::api::VolumeName;
use crate::cli::output::Output;
use crate::cli::{CliError, size};

/// What `--json` holds of each output stream.
const CAPTURE_BYTES_MAX: usize = 16 << 20;
/// As a shell reports a command that SIGPIPE ended.
const STATUS_CLOSED_OUTPUT: u8 = 141;

/// Returns the command's exit status.
pub async fn exec(
    client: &mut Client,
    output: &mut Output,
    volume: &VolumeName,
    command: &Command,
) -> Result<u8, CliError> {
    let host = client.exec(volume).await?;
    let mut controls = Controls::listen().map_err(CliError::System)?;
    let controls = async || controls.next().await;
    if !output.json {
        let _raw = RawMode::enter_if(command.terminal.is_some()).map_err(CliError::System)?;
        let streams = Streams { stdin: stdin(), stdout: stdout(), stderr: stderr() };
        return match run_command(host, command, streams, controls).await {
            Err(error) if is(&error, ErrorKind::BrokenPipe) => Ok(STATUS_CLOSED_OUTPUT),
            outcome => Ok(outcome?),
        };
    }
    let [mut out, mut err] = [(); 2].map(|()| Cursor::new(vec![0; CAPTURE_BYTES_MAX].into()));
    let streams = Streams { stdin: stdin(), stdout: &mut out, stderr: &mut err };
    let status = match run_command(host, command, streams, controls).await {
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
