use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{output, run, wait_until};

const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587d_u32 as libc::Ioctl;
const EXT4_GOING_FLAGS_NOLOGFLUSH: u32 = 2;

/// An image file mounted through a loop device, which needs root. Unmounted on drop.
pub struct LoopMount {
    image: PathBuf,
    point: PathBuf,
    _scratch: TempDir,
}

impl LoopMount {
    /// An empty ext4 file system.
    pub fn ext4(size_bytes: u64) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let image = scratch.path().join("image");
        File::create(&image).unwrap().set_len(size_bytes).unwrap();
        let options = "-q -b 4096 -m 0 -E lazy_journal_init=1".split(' ');
        run(Command::new("mkfs.ext4").args(options).arg(&image));
        Self::mount_in(scratch, image)
    }

    pub fn of(image: &Path) -> Self {
        Self::mount_in(tempfile::tempdir().unwrap(), image.to_owned())
    }

    fn mount_in(scratch: TempDir, image: PathBuf) -> Self {
        let point = scratch.path().join("mount");
        fs::create_dir(&point).unwrap();
        let mount = Self { image, point, _scratch: scratch };
        mount.mount();
        mount
    }

    pub fn path(&self) -> &Path {
        &self.point
    }

    /// From now on nothing reaches the disk: what was not synced is lost.
    pub fn cut_power(&self) {
        let root = File::open(&self.point).unwrap();
        let flags = EXT4_GOING_FLAGS_NOLOGFLUSH;
        // SAFETY: this request reads one u32 through the pointer, and `flags` outlives the call.
        let result = unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_SHUTDOWN, &raw const flags) };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    }

    pub fn remount(&self) {
        // A child that another test's thread has just forked may hold a descriptor for a moment.
        let unmount = || output(Command::new("umount").arg(&self.point)).status.success();
        wait_until("the file system is unmounted", unmount);
        self.mount();
    }

    fn mount(&self) {
        run(Command::new("mount")
            .args(["-t", "ext4", "-o", "loop"])
            .args([&self.image, &self.point]));
    }
}

impl Drop for LoopMount {
    fn drop(&mut self) {
        output(Command::new("umount").arg("--lazy").arg(&self.point));
    }
}
