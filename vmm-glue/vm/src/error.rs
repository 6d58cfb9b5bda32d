use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {source}")]
    Io { action: String, source: io::Error },
    #[error("a sandbox takes {min} to {max} {unit}, not {given}")]
    OutOfRange { unit: &'static str, min: u64, max: u64, given: u64 },
    #[error(
        "no kernel in /boot can start a sandbox: install one (linux-image-cloud-amd64 on Debian) \
         or name one with --kernel{}",
        .reasons.iter().map(|reason| format!("\n  {reason}")).collect::<String>()
    )]
    NoKernel { reasons: Vec<Error> },
    #[error("{} has no kernel module {name}: check the name, or use another kernel", .folder.display())]
    NoModule { name: String, folder: PathBuf },
    #[error("cannot tell where the modules of {} are: pass --kernel-modules", .0.display())]
    NoModuleFolder(PathBuf),
    #[error("cannot run {program}: {source}; install QEMU 9.2 or later")]
    NoQemu { program: &'static str, source: io::Error },
    #[error("sandboxes need an x86-64 host: attach the volume to a VMM of your own instead")]
    Architecture,
    #[error("the sandbox did not boot{console}")]
    Boot { console: String },
    #[error("the sandbox does not answer: try again, or end it with `coppice vm stop`")]
    Silent,
    #[error(
        "the connection to the sandbox was lost: it stopped or was paused, or its host stopped"
    )]
    Disconnected,
    #[error("the sandbox is running {0} commands, which is the limit: wait for one to end")]
    Busy(usize),
    #[error("the command and its environment exceed {0} bytes: pass the data on standard input")]
    CommandTooLong(usize),
    #[error("{} was written by another Coppice (format {version}): use that version", .path.display())]
    OtherFormat { path: PathBuf, version: u32 },
    #[error("the sandbox was paused by a newer Coppice (format {0}): upgrade to use it")]
    NewerSave(u32),
    #[error(
        "the sandbox did not resume. It needs the accelerator, the kind of processor and the \
         version of QEMU that it was paused with. The cause: {cause}{console}"
    )]
    Resume { cause: Box<Error>, console: String },
    #[error(
        "cannot mount at {0:?}: give an absolute path below /, and mount a folder before what is in it"
    )]
    MountPoint(String),
    #[error("cannot mount {source_name} in the sandbox: {cause}")]
    Mount { source_name: String, cause: String, is_absent: bool },
    #[error(
        "a mount has failed in the sandbox, and writes that were not synced may be lost: see the \
         host's log. Try again to go on without them; a resume mounts the volume anew"
    )]
    MountLost,
    #[error("a mount's process ended while the sandbox was being saved: try again")]
    Disturbed,
    #[error("QEMU refused `{command}`: {reason}")]
    Monitor { command: &'static str, reason: String },
    #[error("cannot digest the guest's memory: {0}")]
    Cipher(aws_lc_rs::error::Unspecified),
    #[error(transparent)]
    Storage(#[from] coppice_device::DeviceError),
}

/// Wraps an I/O error with what was being done.
pub(crate) fn failed_to<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Error {
    move |source| Error::Io { action: action.into(), source: source.into() }
}
