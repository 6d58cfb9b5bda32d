use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::UnixStream;

use crate::Error;
use crate::error::failed_to;

const CONNECT_INTERVAL: Duration = Duration::from_millis(1);

/// A sandbox's folder. Nothing in it is synced, since no QEMU survives the loss of the page cache.
pub(crate) struct Folder(File);

/// An empty file that tells the next host process what this one was in the midst of.
#[derive(Clone, Copy)]
pub(crate) enum Mark {
    /// QEMU has not got the whole of a saved guest yet, or not all of its mounts.
    Loading,
    /// The guest stands still, and every write of its disk is durable.
    Halted,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self, Error> {
        File::open(path).map(Self).map_err(failed_to(format!("open {}", path.display())))
    }

    /// A path that fits a socket address, however long the folder's own is.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }

    /// Waits for QEMU to listen on the socket. The caller watches for QEMU's end.
    pub async fn connect(&self, name: &str) -> UnixStream {
        loop {
            match UnixStream::connect(self.path(name)).await {
                Ok(stream) => return stream,
                Err(_) => tokio::time::sleep(CONNECT_INTERVAL).await,
            }
        }
    }

    pub fn has(&self, mark: Mark) -> bool {
        self.mark_path(mark).exists()
    }

    pub fn set(&self, mark: Mark) -> Result<(), Error> {
        fs::write(self.mark_path(mark), []).map_err(failed_to("record the sandbox's state"))
    }

    pub fn clear(&self, mark: Mark) -> Result<(), Error> {
        remove(&self.mark_path(mark)).map_err(failed_to("record the sandbox's state"))
    }

    fn mark_path(&self, mark: Mark) -> PathBuf {
        self.path(match mark {
            Mark::Loading => "loading",
            Mark::Halted => "halted",
        })
    }
}

pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
