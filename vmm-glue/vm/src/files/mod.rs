//! File volumes in a guest. Each has a *server*: a process that mounts the volume as any client
//! would, but takes its requests from a port of the guest. Like QEMU it outlives the host process,
//! and it ends when QEMU does.

mod relay;

use std::fs::File;
use std::path::Path;
use std::process::Stdio;

pub use coppice_types::sandbox::Mount;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;

pub use self::relay::Relay;
use crate::error::failed_to;
use crate::{Error, qemu};

pub(crate) const MOUNTS_MAX: usize = 16;
/// The first line that a server prints, if the mount works. Any other says why it does not.
pub const READY: &str = "ready";
/// In the sandbox's folder, where servers work.
pub(crate) const LOCK_FILE: &str = "files.lock";
/// Starts that line if what was to be mounted does not exist.
pub const ABSENT: &str = "absent: ";
const COMPLAINT_BYTES_MAX: u64 = 4096;

pub(crate) fn check(mounts: &[Mount]) -> Result<(), Error> {
    for (index, Mount { path, .. }) in mounts.iter().enumerate() {
        let place = Path::new(path);
        let is_plain = place.is_absolute()
            && !path.contains('\0')
            && !path.split('/').any(|name| name == "..");
        let hides = |earlier: &Mount| Path::new(&earlier.path).starts_with(place);
        if !is_plain || place.parent().is_none() || mounts[..index].iter().any(hides) {
            return Err(Error::MountPoint(path.clone()));
        }
    }
    Ok(())
}

/// Starts a server with `port` as its standard input, and returns when it says that it is ready.
pub(crate) async fn start_server(
    mut command: Command,
    port: std::os::unix::net::UnixStream,
    mount: &Mount,
) -> Result<(), Error> {
    command.stdin(std::os::fd::OwnedFd::from(port)).stdout(Stdio::piped());
    let mut server = qemu::detached(&mut command).spawn().map_err(failed_to("start a mount"))?;
    let mut said = String::new();
    if let Some(output) = server.stdout.take() {
        let _ = BufReader::new(output).take(COMPLAINT_BYTES_MAX).read_line(&mut said).await;
    }
    tokio::spawn(async move { server.wait().await });
    match said.trim() {
        READY => Ok(()),
        cause => Err(Error::Mount {
            source_name: mount.source.clone(),
            cause: cause.trim_start_matches(ABSENT).to_owned(),
            is_absent: cause.starts_with(ABSENT),
        }),
    }
}

/// A server keeps the result for life, so that [`crate::Sandbox::unmounted`] can wait for it.
pub fn hold_folder() -> std::io::Result<File> {
    let lock = File::create(LOCK_FILE)?;
    lock.lock_shared().map(|()| lock)
}
