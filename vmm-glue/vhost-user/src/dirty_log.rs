//! The front end's bitmap of the guest pages that we have written, which it needs to migrate or
//! save the guest. A page is marked after it is written, and before its request completes.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::fs::{SealFlags, fcntl_get_seals};
use vhost::vhost_user::message::VhostUserLog;
use vm_memory::{FileOffset, GuestAddress, MmapRegion, VolatileMemory};

use crate::fault::Fault;

/// What one bit stands for.
const PAGE_BYTES: u64 = 4096;

#[derive(Clone)]
pub(crate) struct DirtyLog(Arc<MmapRegion>);

impl DirtyLog {
    pub fn open(shape: &VhostUserLog, file: File) -> Result<Self, Fault> {
        let cannot_shrink = fcntl_get_seals(&file).is_ok_and(|s| s.contains(SealFlags::SHRINK));
        let room = file.metadata()?.len().saturating_sub(shape.mmap_offset);
        if !cannot_shrink || room < shape.mmap_size {
            return Err(Fault::UnsealedLog);
        }
        let backing = FileOffset::new(file, shape.mmap_offset);
        let bitmap = MmapRegion::from_file(backing, shape.mmap_size as usize);
        Ok(Self(Arc::new(bitmap.map_err(std::io::Error::other)?)))
    }

    /// The front end has no interest in pages that lie beyond its bitmap.
    pub fn mark(&self, GuestAddress(start): GuestAddress, length: u64) {
        for page in start / PAGE_BYTES..start.saturating_add(length).div_ceil(PAGE_BYTES) {
            let Ok(byte) = self.0.get_atomic_ref::<AtomicU8>((page / 8) as usize) else { return };
            byte.fetch_or(1 << (page % 8), Ordering::Release);
        }
    }
}
