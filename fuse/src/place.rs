//! The directory that a volume is mounted on.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use crate::{CONTROL_ATTRIBUTE, Error, SUBTYPE};

const READ_AHEAD_KIB: &str = "1024";

pub enum Occupant {
    None,
    /// A mount whose process is gone.
    Dead,
    /// With its [`crate::Options::control`].
    Alive(Vec<u8>),
}

/// The kernel answers this by itself, even for a mount whose process is stopped.
fn look(path: &Path) -> io::Result<Statx> {
    let wanted = StatxFlags::MNT_ID | StatxFlags::TYPE;
    Ok(rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, wanted)?)
}

pub fn occupant(directory: &Path) -> io::Result<Occupant> {
    let found = look(directory)?;
    let (id, kind) = (format!("{} ", found.stx_mnt_id), format!(" - fuse.{SUBTYPE} "));
    let mounts = fs::read("/proc/self/mountinfo")?;
    let is_ours = String::from_utf8_lossy(&mounts)
        .lines()
        .any(|line| line.starts_with(&id) && line.contains(&kind));
    if !is_ours || !found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return Ok(Occupant::None);
    }
    let mut control = [0; 128];
    match rustix::fs::getxattr(directory, CONTROL_ATTRIBUTE, &mut control) {
        Ok(length) => Ok(Occupant::Alive(control[..length].to_vec())),
        Err(Errno::NOTCONN | Errno::CONNABORTED) => Ok(Occupant::Dead),
        Err(errno) => Err(errno.into()),
    }
}

/// Clears away a mount whose process has died, and returns the directory's one spelling.
pub fn prepare(directory: &Path) -> Result<PathBuf, Error> {
    let unfit = |error| Error::Place(directory.to_owned(), error);
    match occupant(directory).map_err(unfit)? {
        Occupant::None => {}
        Occupant::Dead => unmount(directory, true)?,
        Occupant::Alive(_) => return Err(Error::Taken(directory.to_owned())),
    }
    if !FileType::from_raw_mode(look(directory).map_err(unfit)?.stx_mode.into()).is_dir() {
        return Err(unfit(io::ErrorKind::NotADirectory.into()));
    }
    directory.canonicalize().map_err(unfit)
}

/// Unless it is forced, it fails while a file is open.
pub fn unmount(directory: &Path, is_forced: bool) -> Result<(), Error> {
    let unmount = || {
        if !rustix::process::geteuid().is_root() {
            let flags = if is_forced { "-uz" } else { "-u" };
            // A trailing slash would make it look into the mount.
            let directory = PathBuf::from_iter(directory.components());
            let output = Command::new("fusermount3").args([flags, "--"]).arg(directory).output()?;
            let complaint = String::from_utf8_lossy(&output.stderr).trim().to_owned();
            return if output.status.success() { Ok(()) } else { Err(io::Error::other(complaint)) };
        }
        let path = CString::new(directory.as_os_str().as_bytes())?;
        // SAFETY: the path is a C string that outlives the call.
        let status =
            unsafe { libc::umount2(path.as_ptr(), if is_forced { libc::MNT_DETACH } else { 0 }) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    unmount().map_err(|error| Error::Unmount(directory.to_owned(), error))
}

/// Only root may, and only speed depends on it.
pub(crate) fn widen_read_ahead(directory: &Path) {
    if let Ok(Statx { stx_dev_major: major, stx_dev_minor: minor, .. }) = look(directory) {
        _ = fs::write(format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"), READ_AHEAD_KIB);
    }
}
