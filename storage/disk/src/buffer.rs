use std::ops::{Deref, DerefMut};

use parking_lot::Mutex;

pub(crate) const PAGE_BYTES: usize = 4096;

/// Fresh memory costs a page fault for each 4 KiB, more than filling it, so large buffers are kept.
static POOL: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
const POOLED_BYTES: std::ops::RangeInclusive<usize> = 64 << 10..=9 << 18;
const POOLED_COUNT_MAX: usize = 16;

/// The bytes of one range of a file, aligned in memory as they are in the file and with room to
/// round out to whole pages, so that direct I/O needs no copy.
pub struct FileBuffer {
    storage: Vec<u8>,
    start: usize,
    length: usize,
    offset: u64,
}

impl FileBuffer {
    /// The contents are unspecified until written.
    pub fn new(offset: u64, length: usize) -> Self {
        let lead = offset as usize % PAGE_BYTES;
        let storage = take_storage((lead + length).next_multiple_of(PAGE_BYTES) + PAGE_BYTES);
        let base = storage.as_ptr().addr();
        let start = base.next_multiple_of(PAGE_BYTES) - base + lead;
        Self { storage, start, length, offset }
    }

    pub fn copy_of(offset: u64, bytes: &[u8]) -> Self {
        let mut buffer = Self::new(offset, bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub(crate) fn lead_bytes(&self) -> usize {
        self.offset as usize % PAGE_BYTES
    }

    /// The whole pages that the range touches, and where they start in the file.
    pub(crate) fn pages(&mut self) -> (u64, &mut [u8]) {
        let lead = self.lead_bytes();
        let length = (lead + self.length).next_multiple_of(PAGE_BYTES);
        (self.offset - lead as u64, &mut self.storage[self.start - lead..][..length])
    }

    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }
}

fn take_storage(bytes: usize) -> Vec<u8> {
    if !POOLED_BYTES.contains(&bytes) {
        return vec![0; bytes];
    }
    let pooled = {
        let mut pool = POOL.lock();
        let fitting = pool.iter().rposition(|kept| (bytes..2 * bytes).contains(&kept.len()));
        fitting.map(|index| pool.remove(index))
    };
    pooled.unwrap_or_else(|| vec![0; bytes.next_multiple_of(*POOLED_BYTES.start())])
}

impl Drop for FileBuffer {
    fn drop(&mut self) {
        if POOLED_BYTES.contains(&self.storage.len()) {
            let mut pool = POOL.lock();
            if pool.len() == POOLED_COUNT_MAX {
                pool.remove(0);
            }
            pool.push(std::mem::take(&mut self.storage));
        }
    }
}

impl Deref for FileBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..][..self.length]
    }
}

impl DerefMut for FileBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.length]
    }
}

impl AsRef<[u8]> for FileBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
