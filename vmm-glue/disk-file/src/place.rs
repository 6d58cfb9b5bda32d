//! The empty file that the mount covers, and what a killed host leaves at its path.
//!
//! A process that is killed while it waits for its own FUSE mount never ends, so a path that may be
//! ours is only looked at in ways that the kernel answers by itself.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use crate::Error;

/// The device number of a mount.
pub type MountId = (u32, u32);

pub fn mount_id(path: &Path) -> io::Result<MountId> {
    Ok(look(path).map(|file| (file.stx_dev_major, file.stx_dev_minor))?)
}

/// Fails unless a file could be attached at `path`. An attachment of this process must not be there.
pub fn check_place(path: &Path) -> Result<(), Error> {
    let was_absent = look(path).is_err();
    make(path)?;
    if was_absent { remove_placeholder(path) } else { Ok(()) }
}

/// Leaves nothing at `path`, provided that all it held was left by an attachment that has ended.
pub fn remove_stale(path: &Path) -> Result<(), Error> {
    unmount_dead(path)?;
    remove_placeholder(path)
}

pub fn make(path: &Path) -> Result<(), Error> {
    unmount_dead(path)?;
    if has_placeholder(path)? {
        return Ok(());
    }
    let made = File::options().write(true).create_new(true).mode(0o600).open(path);
    made.map(drop).map_err(|error| Error::Place(path.to_owned(), error))
}

pub fn remove_placeholder(path: &Path) -> Result<(), Error> {
    if has_placeholder(path)? {
        fs::remove_file(path).map_err(|error| Error::Place(path.to_owned(), error))?;
    }
    Ok(())
}

/// Fails if anything else is there.
fn has_placeholder(path: &Path) -> Result<bool, Error> {
    match look(path) {
        Ok(file) if is_regular(&file) && !is_mounted(&file) && file.stx_size == 0 => Ok(true),
        Ok(_) => Err(Error::Taken(path.to_owned())),
        Err(Errno::NOENT) => Ok(false),
        Err(errno) => Err(Error::Place(path.to_owned(), errno.into())),
    }
}

fn unmount_dead(path: &Path) -> Result<(), Error> {
    let is_mounted_file = look(path).is_ok_and(|file| is_regular(&file) && is_mounted(&file));
    if !is_mounted_file || !matches!(rustix::fs::statfs(path), Err(Errno::NOTCONN)) {
        return Ok(());
    }
    let mut command = Command::new("fusermount3");
    command.args(["-u", "-z", "--"]);
    if rustix::process::geteuid().is_root() {
        command = Command::new("umount");
        command.args(["--lazy", "--no-canonicalize", "--internal-only", "--"]);
    }
    let failed = |error| Error::Mount(path.to_owned(), error);
    let output = command.arg(path).output().map_err(failed)?;
    let complaint = || io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned());
    if output.status.success() { Ok(()) } else { Err(failed(complaint())) }
}

fn look(path: &Path) -> Result<Statx, Errno> {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::SYMLINK_NOFOLLOW;
    rustix::fs::statx(CWD, path, flags, StatxFlags::TYPE | StatxFlags::SIZE)
}

fn is_regular(file: &Statx) -> bool {
    FileType::from_raw_mode(file.stx_mode.into()).is_file()
}

fn is_mounted(file: &Statx) -> bool {
    file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
}
