use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use coppice_runtime::Runtime;
use parking_lot::Mutex;

use super::warmer::Warmer;
use crate::buffer::PAGE_BYTES;
use crate::{AppendDone, Appender, FileBuffer, FileId};

/// From this size an append bypasses the page cache, on another thread, while the caller goes on.
const DIRECT_BYTES_MIN: usize = 256 << 10;
/// Several at once keep the device busy; all at once would leave the client nothing to refill.
const APPENDS_PER_WRITE_MAX: usize = 4;
const WRITE_BACK_BYTES: u64 = 1 << 20;
/// A sync of at most this much is dominated by the device's latency and not by its bandwidth.
const SMALL_SYNC_BYTES_MAX: u64 = 256 << 10;
/// Prewriting starts after this many small syncs in a row.
const SMALL_SYNCS_BEFORE_PREWRITING: u64 = 4;
const PREWRITE_BYTES_MAX: u64 = 1 << 20;

/// Writes whole pages only, one write at a time. The kernel then never reads a page in order to
/// change it, and direct and cached writes never race.
pub(super) struct LocalAppender {
    id: FileId,
    cached: File,
    direct: File,
    warmer: Arc<Warmer>,
    queue: Mutex<Queue>,
    tail: Mutex<Tail>,
    unsynced_bytes: AtomicU64,
    syncs: Mutex<Syncs>,
    runtime: Runtime,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(FileBuffer, AppendDone)>,
    draining: bool,
}

#[derive(Default)]
struct Tail {
    /// What has been appended to the last page.
    partial_page: Vec<u8>,
    end: u64,
    /// The file's length, which includes padding and prewritten zeroes.
    written_end: u64,
    failure: Option<io::ErrorKind>,
}

#[derive(Default)]
struct Syncs {
    small_in_a_row: u64,
    /// The kernel reports a failed write-back once, and the caller of that sync may be gone.
    failed: bool,
}

impl LocalAppender {
    pub fn new(
        id: FileId,
        cached: File,
        direct: File,
        warmer: Arc<Warmer>,
        runtime: Runtime,
    ) -> Self {
        Self {
            id,
            cached,
            direct,
            warmer,
            queue: Mutex::default(),
            tail: Mutex::default(),
            unsynced_bytes: AtomicU64::new(0),
            syncs: Mutex::default(),
            runtime,
        }
    }

    /// Writes consecutive buffers in one call.
    fn write(&self, buffers: &mut [FileBuffer]) -> io::Result<()> {
        let tail = &mut *self.tail.lock();
        if let Some(kind) = tail.failure {
            return Err(kind.into());
        }
        let (start, count) = (tail.end, buffers.len());
        let mut slices = Vec::with_capacity(count);
        for (index, buffer) in buffers.iter_mut().enumerate() {
            assert_eq!(buffer.offset(), tail.end, "appends are contiguous");
            tail.end += buffer.len() as u64;
            let (lead, used) = (buffer.lead_bytes(), buffer.lead_bytes() + buffer.len());
            let (whole, pages) = (used - used % PAGE_BYTES, buffer.pages().1);
            pages[..lead].copy_from_slice(&tail.partial_page);
            pages[used..].fill(0);
            tail.partial_page.clear();
            tail.partial_page.extend_from_slice(&pages[whole..used]);
            // The next buffer brings the page that the two share.
            slices.push(IoSlice::new(if index + 1 == count { pages } else { &pages[..whole] }));
        }
        let is_direct = tail.end - start >= DIRECT_BYTES_MIN as u64;
        let file = if is_direct { &self.direct } else { &self.cached };
        let written = write_all_at(file, &mut slices, start - start % PAGE_BYTES as u64);
        written.inspect_err(|error| tail.failure = Some(error.kind()))?;
        tail.written_end = tail.written_end.max(tail.end.next_multiple_of(PAGE_BYTES as u64));
        let unsynced_bytes = self.unsynced_bytes.fetch_add(tail.end - start, Ordering::Relaxed);
        if is_direct {
            self.warmer.note_bypass(self.id);
        } else if unsynced_bytes >= WRITE_BACK_BYTES
            && start / WRITE_BACK_BYTES < tail.end / WRITE_BACK_BYTES
        {
            self.start_write_back(tail.end - tail.end % WRITE_BACK_BYTES);
        }
        Ok(())
    }

    /// Leaves the next sync little to wait for.
    fn start_write_back(&self, end: u64) {
        let descriptor = self.cached.as_raw_fd();
        // SAFETY: the call takes no memory, and the descriptor is open. It does not take a failed
        // write-back off the file, so the next sync still reports one.
        unsafe { libc::sync_file_range(descriptor, 0, end as i64, libc::SYNC_FILE_RANGE_WRITE) };
    }

    fn drain(&self) {
        loop {
            let mut queue = self.queue.lock();
            let count = queue.waiting.len().min(APPENDS_PER_WRITE_MAX);
            let (mut buffers, callbacks): (Vec<_>, Vec<_>) = queue.waiting.drain(..count).unzip();
            if count == 0 {
                queue.draining = false;
                return;
            }
            drop(queue);
            let outcome = self.write(&mut buffers);
            drop(buffers);
            for done in callbacks {
                done(
                    outcome
                        .as_ref()
                        .copied()
                        .map_err(|error| io::Error::new(error.kind(), error.to_string())),
                );
            }
        }
    }

    fn sync_blocking(&self) -> io::Result<()> {
        let mut syncs = self.syncs.lock();
        if syncs.failed {
            return Err(io::Error::other("an earlier sync of this file failed"));
        }
        let bytes = self.unsynced_bytes.swap(0, Ordering::Relaxed);
        let small = bytes <= SMALL_SYNC_BYTES_MAX;
        syncs.small_in_a_row = if small { syncs.small_in_a_row + 1 } else { 0 };
        if syncs.small_in_a_row >= SMALL_SYNCS_BEFORE_PREWRITING {
            self.prewrite(bytes, syncs.small_in_a_row);
        }
        self.cached.sync_data().inspect_err(|_| syncs.failed = true)
    }

    /// A sync of blocks that were written before has no metadata to commit, and takes half the time.
    fn prewrite(&self, sync_bytes: u64, syncs_so_far: u64) {
        let mut tail = self.tail.lock();
        if tail.failure.is_some() || tail.written_end >= tail.end + 2 * sync_bytes {
            return;
        }
        let bytes = (4 * sync_bytes * syncs_so_far).min(PREWRITE_BYTES_MAX);
        let mut zeroes = FileBuffer::new(tail.written_end, bytes as usize);
        let (offset, pages) = zeroes.pages();
        pages.fill(0);
        // Only speed depends on it: an append that meets the same fault reports it.
        if self.direct.write_all_at(pages, offset).is_ok() {
            tail.written_end += pages.len() as u64;
        }
    }
}

fn write_all_at(file: &File, mut slices: &mut [IoSlice<'_>], mut offset: u64) -> io::Result<()> {
    IoSlice::advance_slices(&mut slices, 0);
    while !slices.is_empty() {
        match rustix::io::retry_on_intr(|| rustix::io::pwritev(file, slices, offset))? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => {
                offset += count as u64;
                IoSlice::advance_slices(&mut slices, count);
            }
        }
    }
    Ok(())
}

#[async_trait]
impl Appender for LocalAppender {
    fn append(self: Arc<Self>, buffer: FileBuffer, done: AppendDone) {
        let mut queue = self.queue.lock();
        if !queue.draining && buffer.len() < DIRECT_BYTES_MIN {
            return done(self.write(&mut [buffer]));
        }
        queue.waiting.push_back((buffer, done));
        if !std::mem::replace(&mut queue.draining, true) {
            drop(queue);
            let appender = self.clone();
            drop(self.runtime.blocking(move || appender.drain()));
        }
    }

    async fn sync(self: Arc<Self>) -> io::Result<()> {
        let runtime = self.runtime.clone();
        if self.unsynced_bytes.load(Ordering::Relaxed) <= SMALL_SYNC_BYTES_MAX {
            runtime.blocking_briefly(move || self.sync_blocking()).await
        } else {
            runtime.blocking(move || self.sync_blocking()).await
        }
    }
}
