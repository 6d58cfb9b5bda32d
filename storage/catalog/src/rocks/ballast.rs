use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;

use crate::CatalogError;

const BALLAST_BYTES: u64 = 8 << 20;
const PAGE_BYTES: u64 = 4096;

/// Space that the store holds back, so that deleting still works on a disk that others filled.
pub(super) struct Ballast {
    directory: PathBuf,
    is_whole: bool,
}

impl Ballast {
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), is_whole: false }
    }

    /// Gives up only what is missing, since whoever is filling the disk may take that too. The
    /// ballast grows back when there is room.
    pub fn make_room(&mut self, wanted_bytes: u64) -> Result<(), CatalogError> {
        let available_bytes = self.available_bytes()?;
        // Not every file system can reserve space; what counts is the space that is left.
        if available_bytes < wanted_bytes {
            self.is_whole = false;
            _ = self.shrink((wanted_bytes - available_bytes).next_multiple_of(PAGE_BYTES));
            if self.available_bytes()? < wanted_bytes / 8 {
                return Err(CatalogError::NoSpace);
            }
        } else if !self.is_whole && available_bytes > 3 * BALLAST_BYTES {
            self.is_whole = true;
            _ = self.grow();
        }
        Ok(())
    }

    fn grow(&self) -> io::Result<()> {
        Ok(rustix::fs::fallocate(self.open()?, FallocateFlags::empty(), 0, BALLAST_BYTES)?)
    }

    fn shrink(&self, bytes: u64) -> io::Result<()> {
        let file = self.open()?;
        file.set_len(file.metadata()?.len().saturating_sub(bytes))?;
        // Freed blocks can be used only once that is committed.
        file.sync_all()
    }

    fn open(&self) -> io::Result<File> {
        File::options().append(true).create(true).open(self.directory.join("ballast"))
    }

    fn available_bytes(&self) -> Result<u64, CatalogError> {
        let stats = rustix::fs::statvfs(&self.directory).map_err(CatalogError::unavailable)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }
}
