use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::builder::{
    OsStringValueParser, PathBufValueParser, PossibleValuesParser, TypedValueParser,
};
use clap::{Args, Subcommand, value_parser};
use coppice_engine::NameError;
use coppice_vm::files::Mount;
use coppice_vm::{Accelerator, Settings};

use super::api::{COPIES_MAX, STOP_TIMEOUT_SECONDS};
use super::terminal;
use crate::api::{Reference, VolumeName};
use crate::cli::size;

#[derive(Subcommand)]
pub enum Command {
    /// Boot a microVM on a root disk, and return when it takes commands
    Start {
        #[arg(value_name = "VOL")]
        volume: VolumeName,
        #[command(flatten)]
        options: StartOptions,
    },
    /// Run a command in a sandbox, and pass on its streams and exit status
    Exec {
        #[arg(value_name = "VOL")]
        volume: VolumeName,
        #[command(flatten)]
        options: ExecOptions,
    },
    /// Store a sandbox's memory with its disk, and end its microVM
    Pause {
        #[arg(value_name = "VOL")]
        volume: VolumeName,
    },
    /// Bring back the processes of a paused sandbox
    Resume {
        #[arg(value_name = "VOL")]
        volume: VolumeName,
    },
    /// Start copies of a running or paused sandbox, memory included
    Fork {
        /// A sandbox, or a checkpoint of a paused one
        #[arg(value_name = "REF")]
        source: Reference,
        #[command(flatten)]
        copies: Copies,
    },
    /// End a sandbox's processes, unmount its root and release the volume; or discard a paused one
    Stop {
        #[arg(value_name = "VOL")]
        volume: VolumeName,
        /// How long the guest has before it is ended by force
        #[arg(long, value_name = "SECONDS", default_value_t = STOP_TIMEOUT_SECONDS)]
        timeout: u16,
    },
    /// List the running sandboxes
    List {
        /// List the paused ones too, which takes a look into every volume
        #[arg(short, long)]
        all: bool,
    },
}

#[derive(Args)]
pub struct ExecOptions {
    /// The command's working directory [default: the image's, or /]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<OsString>,
    /// Set an environment variable (repeatable)
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable())]
    env: Vec<OsString>,
    /// Whom to run as, by name or number [default: the image's user, or root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<OsString>,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Pass on standard input, which is always done; so `-it` works as with docker
    #[arg(short, long)]
    interactive: bool,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

impl From<ExecOptions> for coppice_vm::Command {
    fn from(options: ExecOptions) -> Self {
        let kind = std::env::var("TERM").unwrap_or("xterm".into());
        let kind = options.tty.then(|| format!("TERM={kind}").into());
        Self {
            directory: options.workdir.unwrap_or_default(),
            environment: kind.into_iter().chain(options.env).collect(),
            user: options.user.unwrap_or_default(),
            terminal: options.tty.then(terminal::window),
            arguments: options.command,
        }
    }
}

#[derive(Args)]
pub struct Copies {
    /// The new volume of each copy
    #[arg(value_name = "NEW", required = true)]
    names: Vec<VolumeName>,
    /// Make N copies, named NEW-1 to NEW-N
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=COPIES_MAX.into()))]
    count: Option<u16>,
}

impl Copies {
    pub fn names(self) -> Result<Vec<VolumeName>, NameError> {
        let Some(count) = self.count else { return Ok(self.names) };
        let numbered = |name| (1..=count).map(move |number| format!("{name}-{number}").parse());
        self.names.iter().flat_map(numbered).collect()
    }
}

#[derive(Args)]
pub struct StartOptions {
    /// The number of virtual CPUs
    #[arg(long, default_value_t = Settings::default().cpus)]
    cpus: u64,
    /// The guest's memory [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    memory: Option<u64>,
    /// [default: kvm where it works]
    #[arg(long, env = "COPPICE_ACCELERATOR", value_parser = accelerator())]
    accelerator: Option<Accelerator>,
    /// The guest's kernel [default: the newest suitable one in /boot]
    #[arg(long, value_name = "FILE", env = "COPPICE_KERNEL", value_parser = absolute())]
    kernel: Option<PathBuf>,
    /// That kernel's modules [default: /lib/modules/VERSION, for a file named vmlinuz-VERSION]
    #[arg(long, value_name = "DIR", requires = "kernel", value_parser = absolute())]
    kernel_modules: Option<PathBuf>,
    /// Load a kernel module at boot, such as xfs or overlay (repeatable)
    #[arg(long, value_name = "NAME")]
    module: Vec<String>,
    /// Mount a file volume or checkpoint in the guest; REF:/sub/dir:/DIR mounts a part (repeatable)
    #[arg(long, value_name = "REF:/DIR[:ro]", value_parser = mount)]
    mount: Vec<Mount>,
}

impl From<StartOptions> for Settings {
    fn from(options: StartOptions) -> Self {
        Self {
            cpus: options.cpus,
            memory_bytes: options.memory.unwrap_or(Self::default().memory_bytes),
            accelerator: options.accelerator,
            kernel: options.kernel,
            kernel_modules: options.kernel_modules,
            modules: options.module,
            mounts: options.mount,
        }
    }
}

fn mount(typed: &str) -> Result<Mount, &'static str> {
    let writable = typed.strip_suffix(":rw").unwrap_or(typed);
    let (rest, read_only) =
        typed.strip_suffix(":ro").map_or((writable, false), |rest| (rest, true));
    let (source, path) = rest.rsplit_once(':').ok_or("write it as REF:/DIR, or REF:/DIR:ro")?;
    Ok(Mount { source: source.to_owned(), path: path.to_owned(), read_only, volume_id: None })
}

fn accelerator() -> impl TypedValueParser<Value = Accelerator> {
    PossibleValuesParser::new(["kvm", "tcg"]).try_map(|name| serde_json::from_value(name.into()))
}

/// The host has a working directory of its own.
fn absolute() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(std::path::absolute)
}

fn variable() -> impl TypedValueParser<Value = OsString> {
    OsStringValueParser::new().try_map(|entry| {
        match entry.as_bytes().iter().position(|byte| *byte == b'=') {
            Some(1..) => Ok(entry),
            _ => Err("write it as NAME=VALUE"),
        }
    })
}
