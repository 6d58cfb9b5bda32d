//! The command line: it turns arguments into API calls, and replies into text.

mod args;
mod completions;
mod diff;
mod drives;
mod error;
mod export;
mod import;
pub mod output;
pub mod report;
pub mod size;
mod tree;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

pub use args::Arguments;
use args::{AttachSocket, ClientCommand, Command};
use coppice_client::{Address, Client, ClientError, Remote};
pub use error::CliError;
use output::{Measure, Output, progress};

use crate::api::{AttachRequest, Code, Failure, Protocol};
use crate::keys::{self, KeyCommand};
use crate::{cluster, daemon, host, mount};

pub fn run(arguments: Arguments) -> Result<ExitCode, CliError> {
    let is_directory_typed = arguments.data.is_some();
    let directory = arguments.data.or_else(default_directory).ok_or(CliError::NoDataDirectory);
    let key = arguments.idempotency_key;
    match arguments.command {
        // Its first request could take the key, and leave the one that matters without.
        Command::Client(ClientCommand::Import(_)) if key.is_some() => {
            let message = "an import cannot be replayed: leave the key out. If it was made, a \
                           repeat says that the volume exists";
            Err(ClientError::from(Failure::new(Code::Invalid, message)).into())
        }
        Command::Serve(options) => {
            daemon::run(options.log, host::serve(&directory?, &options, arguments.json))?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Node(options) => {
            let node = cluster::run_node(directory?, &options, arguments.json);
            daemon::run(options.log, node)?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Cluster(command) => {
            command.run(&mut Output::new(arguments.json))?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Mount(options) => {
            mount::mount(address(directory, is_directory_typed)?, options, arguments.json)?;
            Ok(ExitCode::SUCCESS)
        }
        Command::ServeGuestMount(options) => {
            let life = mount::serve_guest(address(directory, is_directory_typed)?, options);
            daemon::run(daemon::LogOptions::WARNINGS, life)?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Unmount(options) => {
            mount::unmount(&options, &mut Output::new(arguments.json))?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Completions { shell } => {
            completions::print(shell, &mut Output::new(arguments.json))?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Openapi => {
            let text = crate::server::document().to_pretty_json();
            let mut output = Output::new(arguments.json);
            output.write(text.map_err(|error| CliError::Output(error.into()))?)?;
            output.end_line().map(|()| ExitCode::SUCCESS)
        }
        Command::Key(KeyCommand::New { file }) => {
            keys::write_new(&file, &mut Output::new(arguments.json)).map(|()| ExitCode::SUCCESS)
        }
        Command::Key(KeyCommand::OnHost(command)) => {
            as_client(address(directory, is_directory_typed)?, key, async |client| {
                keys::run(command, client, &mut Output::new(arguments.json)).await?;
                Ok(ExitCode::SUCCESS)
            })
        }
        Command::Client(command) => {
            as_client(address(directory, is_directory_typed)?, key, async |client| {
                run_client(command, client, &mut Output::new(arguments.json)).await
            })
        }
    }
}

/// The key goes with the command's one change, however many reads come before it.
fn as_client(
    address: Address,
    key: Option<String>,
    command: impl AsyncFnOnce(&mut Client) -> Result<ExitCode, CliError>,
) -> Result<ExitCode, CliError> {
    // No threads: most commands take less time than starting them would.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(CliError::System)?;
    let outcome = runtime.block_on(async {
        let mut client = address.connect().await?;
        if let Some(key) = key {
            client.with_key(key);
        }
        command(&mut client).await
    });
    // A failed command may have left a thread waiting for input.
    runtime.shutdown_background();
    outcome
}

/// The URL outranks COPPICE_DATA, so that a token's limits are never left out.
fn address(directory: Result<PathBuf, CliError>, is_typed: bool) -> Result<Address, CliError> {
    let remote = if is_typed { Ok(None) } else { Remote::from_environment() };
    match remote.map_err(ClientError::from)? {
        Some(remote) => Ok(Address::Remote(remote)),
        None => Ok(Address::Directory(absolute(&directory?)?)),
    }
}

fn default_directory() -> Option<PathBuf> {
    if let Some(set) = std::env::var_os("COPPICE_DATA") {
        // An empty one is a script's mistake, and must not select another host.
        return (!set.is_empty()).then(|| set.into());
    }
    let set = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|set| set.is_absolute());
    let base = set.or_else(|| Some(std::env::home_dir()?.join(".local/share")))?;
    Some(base.join("coppice"))
}

async fn run_client(
    command: ClientCommand,
    client: &mut Client,
    output: &mut Output,
) -> Result<ExitCode, CliError> {
    match command {
        ClientCommand::Create { name, size, files, zones, link } => {
            let bucket = link.into_link()?;
            let volume = client
                .create(crate::api::CreateRequest { name, size_bytes: size, files, bucket, zones })
                .await?;
            output.show(&volume, report::sized("created", &volume))?;
        }
        ClientCommand::Import(options) => {
            let volume = import::run(client, options).await?;
            output.show(&volume, report::sized("imported", &volume))?;
        }
        ClientCommand::Export { reference, file } => {
            let exported = export::run(client, reference, &file).await?;
            output.show(&exported, &exported)?;
        }
        ClientCommand::Checkpoint { volume, label } => {
            let checkpoint = client.checkpoint(&volume, label).await?;
            output.show(&checkpoint, format_args!("checkpointed {}", checkpoint.reference))?;
        }
        ClientCommand::Branch { from, name } => {
            let branch = client.branch(&from, name).await?;
            let mut lines = vec![format!("branched {} from {from}", branch.description.reference)];
            lines.extend(branch.token.as_ref().map(crate::access::report));
            output.show(&branch, lines.join("\n"))?;
        }
        ClientCommand::Restore { checkpoint } => {
            let label = checkpoint.label.clone();
            let label = label.ok_or_else(|| CliError::NotCheckpoint(checkpoint.clone()))?;
            let kept = client.restore(&checkpoint.volume, label).await?;
            let text =
                format!("restored {checkpoint}; the state left is kept as {}", kept.reference);
            output.show(&kept, text)?;
        }
        ClientCommand::Delete { reference, with_checkpoints, discard_pending } => {
            let request = crate::api::DeleteRequest { with_checkpoints, discard_pending };
            let deleted = client.delete(&reference, request).await?;
            output.show(&deleted, format_args!("deleted {reference}"))?;
        }
        ClientCommand::Resize { volume, size } => {
            let volume = client.resize(&volume, size).await?;
            output.show(&volume, report::sized("resized", &volume))?;
        }
        ClientCommand::List => {
            let volumes = client.list().await?;
            output.show(&volumes, report::list(&volumes))?;
        }
        ClientCommand::Info { reference } => {
            let info = client.info(&reference).await?;
            output.show(&info, report::info(&info))?;
        }
        ClientCommand::Tree => {
            let tree = tree::Tree::new(client.list().await?.into_iter().map(|v| v.description));
            output.show(&tree, &tree)?;
        }
        ClientCommand::Diff { from, to } => {
            diff::show(client.diff(&from, &to).await?, output).await?;
        }
        ClientCommand::Attach { reference, socket, read_only, boot, vmm } => {
            let request = attach_request(socket, read_only, boot)?;
            // First, so that a VMM that cannot use it leaves nothing attached.
            let path = request.socket.to_string_lossy();
            vmm.map(|vmm| drives::Drives::new("", request.protocol, &path, read_only).text(vmm))
                .transpose()?;
            let attached = drives::Attached::new(client.attach(&reference, request).await?);
            output.show(&attached, attached.text(vmm)?)?;
        }
        ClientCommand::Detach { reference, socket } => {
            let socket = socket.as_deref().map(absolute).transpose()?;
            let detached = client.detach(&reference, socket).await?;
            for attachment in &detached {
                if let crate::api::AttachmentState::Failed { cause } = &attachment.state {
                    eprintln!("coppice: the attachment had failed: {cause}");
                }
            }
            output.show(&detached, format_args!("detached {reference}"))?;
        }
        ClientCommand::Bucket(command) => crate::bucket::run(command, client, output).await?,
        ClientCommand::Vm(command) => return crate::vm::run(command, client, output).await,
        ClientCommand::Status => {
            let status = client.status().await?;
            output.show(&status, cluster::report(&status))?;
        }
        ClientCommand::Drain { node, undo } => {
            let text = match undo {
                true => format!("node {node} is in use"),
                false => {
                    format!("draining {node}: stop it when `coppice status` shows no replicas")
                }
            };
            output.show(&client.set_draining(node, !undo).await?, text)?;
        }
        ClientCommand::Limit(options) => crate::limits::run(options, client, output).await?,
        ClientCommand::Token(command) => crate::access::run(command, client, output).await?,
        ClientCommand::Gc => {
            let spinner = progress("reclaiming", Measure::Time);
            let reclaimed = client.gc().await?;
            drop(spinner);
            output.show(&reclaimed, report::gc(&reclaimed))?;
        }
        ClientCommand::Fsck => {
            let spinner = progress("checking", Measure::Time);
            let checked = client.fsck().await?;
            drop(spinner);
            let shown = output.show(&checked, report::fsck(&checked));
            // A closed standard output must not turn problems into success.
            if !checked.problems.is_empty() {
                return Err(CliError::Problems(checked.problems.len()));
            }
            shown?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn attach_request(
    socket: AttachSocket,
    read_only: bool,
    boot: bool,
) -> Result<AttachRequest, CliError> {
    let (protocol, path) = match socket {
        AttachSocket { nbd: Some(path), .. } => (Protocol::Nbd, path),
        AttachSocket { vhost_user: Some(path), .. } => (Protocol::VhostUser, path),
        AttachSocket { file, .. } => (Protocol::File, file.unwrap_or_default()),
    };
    Ok(AttachRequest { protocol, socket: absolute(&path)?, read_only, boot })
}

/// The host has a working directory of its own.
fn absolute(path: &Path) -> Result<PathBuf, CliError> {
    std::path::absolute(path).map_err(|error| CliError::Write(path.to_owned(), error))
}
