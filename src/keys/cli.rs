//! `coppice key`. Doc comments on commands are help text.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use coppice_client::Client;
use coppice_engine::{create_master_key, short_id};

use crate::api::{HostKeys, KeyReport};
use crate::cli::output::{Measure, Output, progress};
use crate::cli::report::{table, time};
use crate::cli::{CliError, size};
use crate::daemon::ServeError;

const TOKENS_SHOWN_MAX: usize = 8;

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Write a new key, to rotate to
    New {
        /// The master key's file with .next after it, such as secrets/master.key.next
        file: PathBuf,
    },
    #[command(flatten)]
    OnHost(HostCommand),
}

#[derive(Subcommand)]
pub enum HostCommand {
    /// Make the next key, which every running host must have, the master key
    Rotate,
    /// Show each host's keys, and what former keys still open
    Status,
    /// Rewrite what a former key can still read
    Reencrypt,
}

pub fn write_new(file: &Path, output: &mut Output) -> Result<(), CliError> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().build().map_err(CliError::System)?;
    let key = runtime.block_on(async { create_master_key(file) }).map_err(ServeError::from)?;
    let id = short_id(key.id());
    let text = format!(
        "wrote key {id} to {}\n\
         back it up, copy it to the same place on each host, and run `coppice key rotate`",
        file.display()
    );
    output.show(&serde_json::json!({ "key": id, "file": file.to_string_lossy() }), text)
}

pub async fn run(
    command: HostCommand,
    client: &mut Client,
    output: &mut Output,
) -> Result<(), CliError> {
    let report = match command {
        HostCommand::Rotate => client.rotate_key().await?,
        HostCommand::Status => client.key_status().await?,
        HostCommand::Reencrypt => {
            let _spinner = progress("rewriting", Measure::Time);
            client.reencrypt().await?
        }
    };
    let shown = output.show(&report, text(&report));
    match (command, report.status.old_segments) {
        (HostCommand::Reencrypt, left @ 1..) => Err(CliError::OldSegments(left)),
        _ => shown,
    }
}

fn text(KeyReport { status, old_tokens }: &KeyReport) -> String {
    let since = status.rotated_unix_ms.map(|unix_ms| format!("since {}", time(unix_ms)));
    let heading = ["HOST", "KEY", "NEXT", "PROBLEM"].map(String::from);
    let hosts = Vec::from_iter([heading].into_iter().chain(status.hosts.iter().map(row)));
    let mut parts = vec![
        format!("master key {}, {}", status.key, since.as_deref().unwrap_or("never rotated")),
        table(&hosts),
    ];
    if status.old_segments > 0 {
        let (count, bytes) = (status.old_segments, size::show(status.old_bytes));
        parts.push(format!(
            "a former key can read {count} segment(s), {bytes} sealed: `coppice key reencrypt` \
             rewrites them"
        ));
    }
    if !old_tokens.is_empty() {
        let (shown, rest) = old_tokens.split_at(old_tokens.len().min(TOKENS_SHOWN_MAX));
        parts.push(format!(
            "a former key can derive {} token(s), which `coppice token revoke` ends: {}{}",
            old_tokens.len(),
            shown.join(" "),
            if rest.is_empty() { "" } else { " and those that --json lists" }
        ));
    }
    parts.join("\n\n")
}

fn row(keys: &HostKeys) -> [String; 4] {
    let or_dash = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".to_owned());
    let next = match (&keys.next, &keys.next_path) {
        (None, Some(path)) => format!("none in {path}"),
        (next, _) => or_dash(next),
    };
    [keys.host.to_string(), or_dash(&keys.key), next, or_dash(&keys.problem)]
}
