use std::fs::File;
use std::io::{self, IoSliceMut};
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use coppice_runtime::Runtime;
use rustix::fs::Advice;
use rustix::io::ReadWriteFlags;

use super::warmer::Warmer;
use crate::buffer::PAGE_BYTES;
use crate::{FileBuffer, FileId, Reader, Source};

/// For larger reads the kernel's own read-ahead does as well.
const SMALL_READ_BYTES_MAX: usize = 128 << 10;

pub(super) struct LocalReader {
    id: FileId,
    file: File,
    path: PathBuf,
    warmer: Arc<Warmer>,
    runtime: Runtime,
}

impl LocalReader {
    pub fn open(
        id: FileId,
        path: PathBuf,
        warmer: Arc<Warmer>,
        runtime: Runtime,
    ) -> io::Result<Self> {
        Ok(Self { id, file: File::open(&path)?, path, warmer, runtime })
    }

    fn read_blocking(&self, offset: u64, length: usize, source: Source) -> io::Result<FileBuffer> {
        let mut buffer = FileBuffer::new(offset, length);
        let (pages_offset, pages) = buffer.pages();
        let filled = match source {
            Source::Cache => read_pages(&self.file, pages_offset, pages)?,
            Source::Device => {
                let direct = super::open_direct(&self.path, File::options().read(true))?;
                read_pages(&direct, pages_offset, pages)?
            }
        };
        buffer.truncate(filled.saturating_sub(buffer.lead_bytes()));
        Ok(buffer)
    }
}

fn read_pages(file: &File, offset: u64, pages: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    // Only the last page of a file comes back in part.
    while filled < pages.len() && filled.is_multiple_of(PAGE_BYTES) {
        match file.read_at(&mut pages[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    Ok(filled)
}

#[async_trait]
impl Reader for LocalReader {
    fn read_now(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let length = buffer.len();
        let slices = &mut [IoSliceMut::new(buffer)];
        let is_cached =
            rustix::io::preadv2(&self.file, slices, offset, ReadWriteFlags::NOWAIT) == Ok(length);
        if !is_cached && length < SMALL_READ_BYTES_MAX {
            self.warmer.note_miss(self.id, &self.path);
        }
        is_cached
    }

    async fn read(
        self: Arc<Self>,
        offset: u64,
        length: usize,
        source: Source,
    ) -> io::Result<FileBuffer> {
        let runtime = self.runtime.clone();
        runtime.blocking_briefly(move || self.read_blocking(offset, length, source)).await
    }

    fn prefetch(&self, offset: u64, length: u64) {
        // A hint: the read that follows reports any fault.
        _ = rustix::fs::fadvise(&self.file, offset, NonZeroU64::new(length), Advice::WillNeed);
    }
}
