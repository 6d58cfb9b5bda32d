//! A block device as one file of the host, for a VMM or loop device that wants a path.
//!
//! The file is the root of a FUSE mount. The kernel caches none of its data, so a write has reached
//! the device when it completes, and a reader sees what other attachments write.

mod bytes;
mod file_system;
mod place;
mod requests;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_device::BlockDevice;
use coppice_runtime::Budget;
use fuser::{Config, MountOption, Session, SessionACL, SessionUnmounter};
pub use place::{check_place, remove_stale};

use crate::file_system::DiskFile;
use crate::requests::{Gate, Requests};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} exists and is not an empty file: remove it, or choose another path")]
    Taken(PathBuf),
    #[error("cannot make {0}: {1}; choose a path in a directory that the host can write to")]
    Place(PathBuf, #[source] io::Error),
    #[error("cannot mount {0}: {1}; the host needs /dev/fuse, and fusermount3 unless it is root")]
    Mount(PathBuf, #[source] io::Error),
}

pub struct Server<D> {
    path: PathBuf,
    mount_id: place::MountId,
    unmounter: SessionUnmounter,
    gate: Gate<D>,
}

impl<D: BlockDevice> Server<D> {
    /// Returns when the file answers. Must be called inside a Tokio runtime, which then runs the
    /// requests that have to wait.
    pub fn start(path: &Path, name: &str, device: Arc<D>, buffers: Budget) -> Result<Self, Error> {
        place::make(path)?;
        let mounted = Self::mount(path, name, device, buffers);
        mounted.map_err(|error| Error::Mount(path.to_owned(), error)).inspect_err(|_| tidy(path))
    }

    fn mount(path: &Path, name: &str, device: Arc<D>, buffers: Budget) -> io::Result<Self> {
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(name.to_owned()),
            MountOption::Subtype("coppice-disk".to_owned()),
            MountOption::DefaultPermissions,
            if device.is_read_only() { MountOption::RO } else { MountOption::RW },
        ];
        // Then the file's mode decides, and it can be given to the user that a VMM runs as.
        if rustix::process::geteuid().is_root() {
            config.acl = SessionACL::All;
        }
        let requests = Requests::new(name, device, buffers);
        let gate = requests.gate();
        let mut session = Session::new(DiskFile::new(requests), path, &config)?;
        let (unmounter, mount_id) = (session.unmount_callable(), place::mount_id(path)?);
        // It ends when the file is unmounted and its last user has closed it.
        std::thread::Builder::new().name("disk-file".into()).spawn(move || {
            if let Err(error) = session.run() {
                tracing::warn!(%error, "a file attachment ended");
            }
        })?;
        Ok(Self { path: path.to_owned(), mount_id, unmounter, gate })
    }

    /// Whether the path still leads to this file.
    pub fn is_in_place(&self) -> bool {
        place::mount_id(&self.path).is_ok_and(|id| id == self.mount_id)
    }

    /// Returns when no request is running, the device is dropped, and the file is gone. Whoever still
    /// has it open gets errors.
    pub async fn stop(mut self) {
        let is_in_place = self.is_in_place();
        // If not, the path may be another mount's by now.
        if is_in_place && let Err(error) = self.unmounter.unmount() {
            tracing::warn!(path = %self.path.display(), %error, "cannot unmount a file");
        }
        self.gate.write().await.take();
        tidy(&self.path);
    }
}

fn tidy(path: &Path) {
    match place::remove_placeholder(path) {
        Ok(()) | Err(Error::Taken(_)) => {}
        Err(error) => tracing::warn!(%error, "cannot remove a file's mount point"),
    }
}
