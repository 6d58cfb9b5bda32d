//! Unix sockets at paths of any length, for both ends of a connection.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// `sun_path` without its terminator.
const ADDRESS_BYTES_MAX: usize = 107;
const SEND_BUFFER_BYTES: usize = 2 << 20;

/// A blocking connection to the socket at `path`.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket = new_socket(SocketFlags::empty())?;
    with_address(path, |address| rustix::net::connect(&socket, address))?;
    Ok(socket.into())
}

/// Lets a sender run ahead, so that a stream of data wakes each side less often.
pub fn widen(stream: impl AsFd) {
    // Only speed depends on it, and the kernel caps the size silently.
    let _ = rustix::net::sockopt::set_socket_send_buffer_size(stream, SEND_BUFFER_BYTES);
}

pub fn new_socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

/// A path too long for an address is reached through a descriptor of its directory.
pub fn with_address(
    path: &Path,
    call: impl FnOnce(&SocketAddrUnix) -> Result<(), Errno>,
) -> Result<(), Errno> {
    if path.as_os_str().len() <= ADDRESS_BYTES_MAX {
        return call(&SocketAddrUnix::new(path)?);
    }
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::NAMETOOLONG)?;
    let directory = rustix::fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let alias = Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name);
    call(&SocketAddrUnix::new(alias)?)
}
