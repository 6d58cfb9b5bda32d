use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::builder::{
    OsStringValueParser, PathBufValueParser, PossibleValuesParser, TypedValueParser,
};
use clap::{Args, Subcommand};
use coppice_vm::{Accelerator, Settings};

use super::api::STOP_TIMEOUT_SECONDS;
use crate::api::VolumeName;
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
        /// The command's working directory
        #[arg(short, long, value_name = "DIR", default_value = "/")]
        workdir: OsString,
        /// Set an environment variable (repeatable)
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable())]
        env: Vec<OsString>,
        /// The program and its arguments; no shell reads them
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    /// End a sandbox's processes, unmount its root and release the volume
    Stop {
        #[arg(value_name = "VOL")]
        volume: VolumeName,
        /// How long the guest has before it is ended by force
        #[arg(long, value_name = "SECONDS", default_value_t = STOP_TIMEOUT_SECONDS)]
        timeout: u16,
    },
    /// List the running sandboxes
    List,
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
        }
    }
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
