use std::fs::{self, File};
use std::io;
use std::time::Duration;

use crate::children::Children;
use crate::{doing, sys};

const TERMINATE_WAIT: Duration = Duration::from_secs(3);
const KILL_WAIT: Duration = Duration::from_secs(5);

/// Ends every process, then brings the root to a state that needs no journal replay.
pub fn leave_root_clean(children: &Children) -> io::Result<()> {
    children.end_all(sys::SIGTERM, TERMINATE_WAIT);
    children.end_all(sys::SIGKILL, KILL_WAIT);
    sys::sync();
    let mounts = fs::read_to_string("/proc/mounts").unwrap_or_default();
    for target in mounts.lines().rev().filter_map(|line| line.split(' ').nth(1)) {
        // A mount that is still busy has been synced, which is all that can be done for it.
        let _ = sys::unmount(target, 0);
    }
    // A loop device or swap file can hold a file open for writing, which forbids the remount.
    sys::mount("", "/", "", sys::MS_REMOUNT | sys::MS_RDONLY)
        .or_else(|_| sys::freeze(&File::open("/")?))
        .map_err(doing("unmount the root"))
}
