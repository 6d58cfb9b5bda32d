use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use coppice_runtime::Runtime;
use parking_lot::Mutex;

use crate::buffer::PAGE_BYTES;
use crate::{AppendDone, Appender, FileBuffer};

/// From this size an append bypasses the page cache, on another thread, while the caller goes on.
const DIRECT_BYTES_MIN: usize = 256 << 10;
/// A sync of at most this much is dominated by the device's latency and not by its bandwidth.
const SMALL_SYNC_BYTES_MAX: u64 = 256 << 10;
/// Prewriting starts after this many small syncs in a row.
const SMALL_SYNCS_BEFORE_PREWRITING: u64 = 4;
const PREWRITE_BYTES_MAX: u64 = 1 << 20;

/// Writes whole pages only, one write at a time. The kernel then never reads a page in order to
/// change it, and direct and cached writes never race.
pub(super) struct LocalAppender {
    cached: File,
    direct: File,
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
    pub fn new(cached: File, direct: File, runtime: Runtime) -> Self {
        Self {
            cached,
            direct,
            queue: Mutex::default(),
            tail: Mutex::default(),
            unsynced_bytes: AtomicU64::new(0),
            syncs: Mutex::default(),
            runtime,
        }
    }

    fn write(&self, mut buffer: FileBuffer) -> io::Result<()> {
        let mut tail = self.tail.lock();
        if let Some(kind) = tail.failure {
            return Err(kind.into());
        }
        assert_eq!(buffer.offset(), tail.end, "appends are contiguous");
        let (lead, length) = (buffer.lead_bytes(), buffer.len());
        let (offset, pages) = buffer.pages();
        let used = lead + length;
        pages[..lead].copy_from_slice(&tail.partial_page);
        pages[used..].fill(0);
        let file = if length >= DIRECT_BYTES_MIN { &self.direct } else { &self.cached };
        file.write_all_at(pages, offset).inspect_err(|error| tail.failure = Some(error.kind()))?;
        tail.partial_page.clear();
        tail.partial_page.extend_from_slice(&pages[used - used % PAGE_BYTES..used]);
        tail.end += length as u64;
        tail.written_end = tail.written_end.max(offset + pages.len() as u64);
        self.unsynced_bytes.fetch_add(length as u64, Ordering::Relaxed);
        Ok(())
    }

    fn drain(&self) {
        loop {
            let mut queue = self.queue.lock();
            let Some((buffer, done)) = queue.waiting.pop_front() else {
                queue.draining = false;
                return;
            };
            drop(queue);
            done(self.write(buffer));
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

#[async_trait]
impl Appender for LocalAppender {
    fn append(self: Arc<Self>, buffer: FileBuffer, done: AppendDone) {
        let mut queue = self.queue.lock();
        if !queue.draining && buffer.len() < DIRECT_BYTES_MIN {
            return done(self.write(buffer));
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
