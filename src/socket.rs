//! Unix sockets that only their owner can open, at paths of any length.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

pub use coppice_client::socket::widen;
use coppice_client::socket::{new_socket, with_address};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::SocketFlags;

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("something already listens on {0}: stop it, or choose another path")]
    Live(PathBuf),
    #[error("{0} exists and is not a socket: remove it, or choose another path")]
    NotSocket(PathBuf),
    #[error("cannot listen on {0}: {1}; choose a path in a directory that the host can write to")]
    Io(PathBuf, io::Error),
}

/// The file of a listening socket, which is unlinked on drop unless another has taken its place.
#[derive(Debug)]
pub struct Bound {
    path: PathBuf,
    identity: (u64, u64),
}

impl Bound {
    /// Listens at `path`. Only a socket that nobody listens on is replaced.
    pub fn new(path: &Path) -> Result<(UnixListener, Self), BindError> {
        remove_stale(path)?;
        let listen = || -> io::Result<_> {
            let socket = new_socket(SocketFlags::empty())?;
            // `bind` gives the file this mode, so there is no moment when others may connect.
            rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            with_address(path, |address| rustix::net::bind(&socket, address))?;
            let bound = Self { path: path.to_owned(), identity: identity(&fs::metadata(path)?) };
            rustix::net::listen(&socket, libc::SOMAXCONN)?;
            Ok((socket.into(), bound))
        };
        listen().map_err(|error| BindError::Io(path.to_owned(), error))
    }

    /// Whether the path still leads to this socket.
    pub fn is_in_place(&self) -> bool {
        fs::symlink_metadata(&self.path).is_ok_and(|file| identity(&file) == self.identity)
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        if self.is_in_place()
            && let Err(error) = fs::remove_file(&self.path)
        {
            tracing::warn!(path = %self.path.display(), %error, "cannot remove a socket");
        }
    }
}

/// Leaves nothing at `path`, provided that all it held was a socket that nobody listens on.
pub fn remove_stale(path: &Path) -> Result<(), BindError> {
    let failed = |error| BindError::Io(path.to_owned(), error);
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(failed(error)),
        Ok(file) if !file.file_type().is_socket() => {
            return Err(BindError::NotSocket(path.to_owned()));
        }
        Ok(_) => {}
    }
    // Not blocking, because a frozen listener's backlog may be full.
    let probe = new_socket(SocketFlags::NONBLOCK).map_err(failed)?;
    match with_address(path, |address| rustix::net::connect(&probe, address)) {
        Err(Errno::CONNREFUSED) => fs::remove_file(path).map_err(failed),
        Ok(()) | Err(Errno::AGAIN | Errno::PROTOTYPE) => Err(BindError::Live(path.to_owned())),
        Err(errno) => Err(failed(errno.into())),
    }
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}
