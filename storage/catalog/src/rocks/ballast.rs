use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;

use crate::CatalogError;

const BALLAST_BYTES: u64 = 6 << 20;
/// RocksDB stops at its first failed write, so it is never taken this close to a full disk.
const WORKING_ROOM_BYTES: u64 = 512 << 10;

/// Space that the store holds back, so that deleting still works on a disk that others filled.
pub(super) struct Ballast {
    directory: PathBuf,
    held: bool,
}

impl Ballast {
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), held: false }
    }

    /// Gives the ballast up when the disk is nearly full, and takes it back when there is room.
    pub fn make_room(&mut self) -> Result<(), CatalogError> {
        let available_bytes = self.available_bytes()?;
        if available_bytes < BALLAST_BYTES / 2 {
            self.held = false;
            // It may be gone already; what counts is the space that is left.
            _ = fs::remove_file(self.path());
            if self.available_bytes()? < WORKING_ROOM_BYTES {
                return Err(CatalogError::NoSpace);
            }
        } else if !self.held && available_bytes > 3 * BALLAST_BYTES {
            // Not every file system can reserve space, and the store works without.
            _ = self.take();
            self.held = true;
        }
        Ok(())
    }

    fn take(&self) -> std::io::Result<()> {
        let file = File::options().append(true).create(true).open(self.path())?;
        Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, BALLAST_BYTES)?)
    }

    fn path(&self) -> PathBuf {
        self.directory.join("ballast")
    }

    fn available_bytes(&self) -> Result<u64, CatalogError> {
        let stats = rustix::fs::statvfs(&self.directory).map_err(CatalogError::unavailable)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }
}
