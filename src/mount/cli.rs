//! The `mount` and `unmount` commands. Doc comments on the options are their help.

use std::fmt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use coppice_client::Address;
use coppice_engine::NameError;
use coppice_fuse::Occupant;
use serde_json::json;

use super::control::{Control, Question, Verdict};
use super::{MountCommandError, process};
use crate::api::Reference;
use crate::cli::output::Output;
use crate::cli::{CliError, size};
use crate::daemon::{self, LogOptions};

const MEMORY_BYTES_MIN: u64 = 16 << 20;
const SYNC_TIME_MAX: Duration = Duration::from_secs(30);
const FORCED_SYNC_TIME_MAX: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Source {
    pub reference: Reference,
    pub subtree: PathBuf,
}

impl FromStr for Source {
    type Err = NameError;

    fn from_str(typed: &str) -> Result<Self, NameError> {
        let (reference, subtree) = typed.split_once(':').unwrap_or((typed, ""));
        Ok(Self { reference: reference.parse()?, subtree: subtree.into() })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colon = if self.subtree.as_os_str().is_empty() { "" } else { ":" };
        write!(formatter, "{}{colon}{}", self.reference, self.subtree.display())
    }
}

#[derive(Args)]
pub struct MountOptions {
    /// A file volume or its checkpoint; REF:/sub/dir mounts one directory of it
    #[arg(value_name = "REF")]
    pub source: Source,
    #[arg(value_name = "DIR")]
    pub directory: PathBuf,
    /// Refuse writes; a checkpoint always does
    #[arg(long)]
    pub read_only: bool,
    /// Check the volume out: other writers are refused until this is unmounted
    #[arg(long, conflicts_with = "read_only")]
    pub exclusive: bool,
    /// Let other users in, as far as each file's mode allows
    #[arg(long)]
    pub allow_other: bool,
    /// Serve the mount in this process, until it is unmounted or gets SIGTERM
    #[arg(long)]
    pub foreground: bool,
    /// The budget for the mount's own cache and queues
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = parse_memory)]
    pub memory: u64,
    #[command(flatten)]
    pub log: LogOptions,
    /// This is the process that an earlier `mount` has started
    #[arg(long, hide = true)]
    pub detached: bool,
}

fn parse_memory(typed: &str) -> Result<u64, String> {
    let bytes = size::parse(typed).map_err(|error| error.to_string())?;
    if bytes >= MEMORY_BYTES_MIN {
        Ok(bytes)
    } else {
        Err(format!("give at least {}", size::show(MEMORY_BYTES_MIN)))
    }
}

#[derive(Args)]
pub struct UnmountOptions {
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Unmount even if files are open, or the host is out of reach
    #[arg(long)]
    force: bool,
}

pub fn mount(address: Address, options: MountOptions, json: bool) -> Result<(), CliError> {
    if options.foreground || options.detached {
        return Ok(daemon::run(options.log, process::serve(address, options, json))?);
    }
    // It closes its pipes when the mount answers, or when it fails.
    let start = || {
        let mut command = Command::new(std::env::current_exe()?);
        let mut arguments = Vec::from_iter(std::env::args_os().skip(1));
        let options_end = arguments.iter().position(|argument| argument == "--");
        arguments.insert(options_end.unwrap_or(arguments.len()), "--detached".into());
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: `setsid` is safe to call between fork and exec.
        let mut child =
            unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) }.spawn()?;
        let complaint =
            child.stderr.take().map(std::io::read_to_string).transpose()?.unwrap_or_default();
        let is_ready = child
            .stdout
            .take()
            .map(std::io::read_to_string)
            .transpose()?
            .is_some_and(|said| !said.is_empty());
        std::io::Result::Ok((is_ready, complaint, child.id()))
    };
    let (is_ready, complaint, process) = start().map_err(MountCommandError::System)?;
    if !is_ready {
        let cause = complaint.rsplit_once("coppice: ").map_or(&*complaint, |(_, cause)| cause);
        return Err(MountCommandError::Process(cause.trim().to_owned()).into());
    }
    let (source, directory) = (&options.source, options.directory.display().to_string());
    let read_only = options.read_only || source.reference.label.is_some();
    let mounted = json!({ "reference": source.reference, "directory": directory, "read_only": read_only, "pid": process });
    Output::new(json).show(&mounted, format_args!("mounted {source} on {directory}"))
}

pub fn unmount(options: &UnmountOptions, output: &mut Output) -> Result<(), CliError> {
    let was_alive = take_down(options)?;
    if !was_alive {
        eprintln!("coppice: the mount's process had died, and what it had not synced may be lost");
    }
    let directory = options.directory.display().to_string();
    output.show(&json!({ "unmounted": directory }), format_args!("unmounted {directory}"))
}

/// Returns whether its process was alive.
fn take_down(
    UnmountOptions { directory, force }: &UnmountOptions,
) -> Result<bool, MountCommandError> {
    let unseen = |error| MountCommandError::Place(directory.clone(), error);
    let mut control = match coppice_fuse::occupant(directory).map_err(unseen)? {
        Occupant::None => return Err(MountCommandError::NotMounted(directory.clone())),
        Occupant::Dead => return Ok(coppice_fuse::unmount(directory, true).map(|()| false)?),
        Occupant::Alive(name) => Control::connect(&name).map_err(unseen)?,
    };
    let mut verdict =
        control.ask(Question::Sync, if *force { FORCED_SYNC_TIME_MAX } else { SYNC_TIME_MAX });
    if let (Verdict::Offline(cause), false) = (&verdict, force) {
        return Err(MountCommandError::NotDurable(directory.clone(), cause.clone()));
    }
    coppice_fuse::unmount(directory, *force)?;
    if !matches!(verdict, Verdict::Offline(_)) {
        verdict = control.ask(Question::Finish, SYNC_TIME_MAX);
    }
    match verdict {
        Verdict::Durable => Ok(true),
        Verdict::Offline(cause) | Verdict::Failed(cause) => {
            Err(MountCommandError::Lost(directory.clone(), cause))
        }
    }
}
