//! Unsynced writes last as long as the boot, and the mount of their file system.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use coppice_runtime::Runtime;
use rustix::fs::{AtFlags, StatxFlags, major, minor};

/// A mount id that is never reused, from Linux 6.8.
const STATX_MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);

/// Where the mount cannot be told from an earlier one, every process counts as a new one.
pub(super) fn identify(directory: &File, runtime: &Runtime) -> io::Result<u128> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().replace('-', "");
    let boot = u128::from_str_radix(&boot, 16).map_err(io::Error::other)?;
    let mount = superblock(directory).or_else(|| Some(unique_mount_id(directory)? | 1 << 63));
    Ok(boot ^ u128::from(mount.unwrap_or_else(|| u64::from_le_bytes(runtime.random_bytes()))))
}

/// The kernel makes this entry anew each time it reads the file system from its device. Unlike a
/// mount id it is the same in every mount namespace.
fn superblock(directory: &File) -> Option<u64> {
    let device = directory.metadata().ok()?.dev();
    let link = fs::read_link(format!("/sys/dev/block/{}:{}", major(device), minor(device))).ok()?;
    let name = link.file_name()?.to_str()?;
    ["ext4", "xfs"]
        .iter()
        .find_map(|kind| Some(fs::metadata(format!("/sys/fs/{kind}/{name}")).ok()?.ino()))
}

fn unique_mount_id(directory: &File) -> Option<u64> {
    let status = rustix::fs::statx(directory, "", AtFlags::EMPTY_PATH, STATX_MNT_ID_UNIQUE).ok()?;
    (status.stx_mask & STATX_MNT_ID_UNIQUE.bits() != 0).then_some(status.stx_mnt_id)
}
