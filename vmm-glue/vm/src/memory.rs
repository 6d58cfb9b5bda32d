//! A guest's memory: a file that QEMU, the disk's back end and a later host process can all map.

use std::ffi::c_void;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::{io, ptr, slice};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::Error;
use crate::error::failed_to;

pub(crate) const HUGE_PAGE: usize = 2 << 20;

pub(crate) fn create(bytes: u64) -> Result<File, Error> {
    let make = || {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let memory = File::from(memfd_create("coppice-guest", flags)?);
        memory.set_len(bytes)?;
        fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        io::Result::Ok(memory)
    };
    make().map_err(failed_to("make the guest's memory"))
}

/// A guest's memory in this process, placed so that the kernel can give it huge pages. Those are
/// several times cheaper to fill, to scan, to free and for the guest to use.
pub(crate) struct Mapping {
    file: Arc<File>,
    /// The addresses that are reserved, which are a huge page more than the file needs.
    reserved: *mut c_void,
    reserved_bytes: usize,
}

// SAFETY: the pointer is only an address. `huge_page` says who may use what lies there.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: Arc<File>) -> io::Result<Self> {
        let bytes = file.metadata()?.len() as usize;
        let (reserved_bytes, no_access) = (bytes + HUGE_PAGE, ProtFlags::empty());
        // SAFETY: the kernel picks the place, so nothing is replaced.
        let reserved = unsafe {
            mmap_anonymous(ptr::null_mut(), reserved_bytes, no_access, MapFlags::PRIVATE)
        }?;
        let mapping = Self { file, reserved, reserved_bytes };
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: this replaces a part of the reservation, which nothing uses.
        unsafe { mmap(mapping.address(0), bytes, access, flags, &*mapping.file, 0) }?;
        Ok(mapping)
    }

    /// Allocates a huge page's worth of the memory, to be overwritten.
    ///
    /// # Safety
    ///
    /// It must lie within the file, and nobody else may touch it while the result lives.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that it is the only user")]
    pub unsafe fn huge_page(&self, index: u64) -> io::Result<&mut [u8]> {
        // The kernel makes a huge page only where there is a small one.
        self.file.write_all_at(&[0], index * HUGE_PAGE as u64)?;
        let start = self.address(index as usize * HUGE_PAGE);
        // SAFETY: the range is mapped, the file cannot shrink, and the advice changes no byte. If
        // it is declined, the pages are small ones.
        unsafe {
            libc::madvise(start, HUGE_PAGE, libc::MADV_COLLAPSE);
            Ok(slice::from_raw_parts_mut(start.cast(), HUGE_PAGE))
        }
    }

    fn address(&self, offset: usize) -> *mut c_void {
        self.reserved.map_addr(|start| start.next_multiple_of(HUGE_PAGE) + offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: these are the addresses that `new` reserved, and no borrow of them is left.
        let _ = unsafe { munmap(self.reserved, self.reserved_bytes) };
    }
}
