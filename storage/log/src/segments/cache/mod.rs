//! A bounded cache on a local disk of what is stored elsewhere, shared by every volume and branch.
//!
//! It holds ciphertext and is trusted with nothing: a page that fails its check is fetched again.

mod foreign;
mod reader;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use coppice_disk::{Appender, Disk, FileBuffer, FileId, Reader};
use coppice_runtime::{CacheReading, Lookups, Runtime};
use parking_lot::RwLock;
use tokio::sync::{Mutex, Semaphore, oneshot};

use crate::{KeyId, SegmentId, SegmentRecord, SegmentState};
pub(super) use reader::CachedReader;

const PAGE_BYTES: u64 = 64 << 10;
/// The cache is this many files, and makes room by dropping the oldest.
const FILE_COUNT: usize = 32;
const FETCH_LOCKS: usize = 512;
const PREFETCHES_MAX: usize = 8;
/// For all the boots on a host together.
const FETCHES_MAX: usize = 32;

/// Names the bytes of a segment's file. Every copy with one layout has the same bytes, and each
/// compaction keeps less than the one before, or has another key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Layout {
    segment: SegmentId,
    kept_bytes: Option<u32>,
    master_key: KeyId,
}

type PageKey = (Layout, u32);

#[derive(Clone)]
struct Page {
    file: Arc<dyn Reader>,
    offset: u64,
    /// Less than a whole page where the segment ended when it was fetched.
    length: u32,
}

pub(super) struct ReadCache {
    disk: Arc<dyn Disk>,
    file_bytes: u64,
    runtime: Runtime,
    pages: RwLock<BTreeMap<PageKey, Page>>,
    files: Mutex<Files>,
    lookups: Lookups,
    /// Keep readers of one page from all fetching it.
    fetching: Vec<Mutex<()>>,
    prefetches: Arc<Semaphore>,
    fetches: Semaphore,
}

#[derive(Default)]
struct Files {
    /// Oldest first.
    all: VecDeque<CacheFile>,
    /// For the newest, with its length.
    appender: Option<(Arc<dyn Appender>, u64)>,
    /// `None` until the last process's files are gone.
    last_id: Option<FileId>,
}

struct CacheFile {
    id: FileId,
    reader: Arc<dyn Reader>,
    keys: Vec<PageKey>,
}

impl ReadCache {
    pub fn new(disk: Arc<dyn Disk>, capacity_bytes: u64, runtime: Runtime) -> Arc<Self> {
        Arc::new(Self {
            disk,
            file_bytes: capacity_bytes / FILE_COUNT as u64,
            runtime,
            pages: RwLock::default(),
            files: Mutex::default(),
            lookups: Lookups::default(),
            fetching: (0..FETCH_LOCKS).map(|_| Mutex::new(())).collect(),
            prefetches: Arc::new(Semaphore::new(PREFETCHES_MAX)),
            fetches: Semaphore::new(FETCHES_MAX),
        })
    }

    /// Short pages count in full.
    pub fn reading(&self) -> CacheReading {
        let bytes = self.pages.read().len() as u64 * PAGE_BYTES;
        self.lookups.reading(bytes, self.file_bytes * FILE_COUNT as u64)
    }

    pub fn over(
        self: &Arc<Self>,
        origin: Arc<dyn Reader>,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Arc<CachedReader> {
        let kept_bytes = match record.state {
            SegmentState::Compacted { kept_bytes, .. } => Some(kept_bytes),
            SegmentState::Open | SegmentState::Sealed { .. } => None,
        };
        let layout = Layout { segment, kept_bytes, master_key: record.master_key };
        Arc::new(CachedReader::new(self.clone(), origin, layout))
    }

    /// Keeps `bytes`, which start at that page, if the disk takes them.
    async fn keep(&self, (layout, first): PageKey, bytes: &[u8], pages_per_append_max: u64) {
        let mut files = self.files.lock().await;
        let step = pages_per_append_max.min(self.file_bytes / PAGE_BYTES).max(1) as usize;
        for (page, bytes) in (first..).step_by(step).zip(bytes.chunks(step * PAGE_BYTES as usize)) {
            if let Err(error) = self.append(&mut files, (layout, page), bytes).await {
                tracing::debug!(%error, "the cache's disk took no more");
                return self.drop_oldest(&mut files).await;
            }
        }
    }

    async fn append(&self, files: &mut Files, first: PageKey, bytes: &[u8]) -> io::Result<()> {
        // Short pages count in full, which bounds the index.
        let pages = bytes.chunks(PAGE_BYTES as usize);
        let has_room = files.all.back().is_some_and(|file| {
            (file.keys.len() + pages.len()) as u64 * PAGE_BYTES <= self.file_bytes
        });
        // Taken, so that a file is given up after an append that failed or was not waited for.
        let (appender, offset) = match files.appender.take().filter(|_| has_room) {
            Some(open) => open,
            None => (self.add_file(files).await?, 0),
        };
        let (sender, outcome) = oneshot::channel();
        let done = Box::new(|result| drop(sender.send(result)));
        appender.clone().append(FileBuffer::copy_of(offset, bytes), done);
        outcome.await.map_err(io::Error::other)??;
        files.appender = Some((appender, offset + bytes.len() as u64));
        if let Some(file) = files.all.back_mut() {
            for (page, index) in pages.zip(0..) {
                let (key, length) = ((first.0, first.1 + index), page.len() as u32);
                let offset = offset + u64::from(index) * PAGE_BYTES;
                file.keys.push(key);
                self.pages.write().insert(key, Page { file: file.reader.clone(), offset, length });
            }
        }
        Ok(())
    }

    async fn add_file(&self, files: &mut Files) -> io::Result<Arc<dyn Appender>> {
        if files.last_id.is_none() {
            for stale in self.disk.list().await? {
                self.disk.remove(stale).await?;
            }
        }
        if files.all.len() == FILE_COUNT {
            self.drop_oldest(files).await;
        }
        let id = *files.last_id.insert(files.last_id.unwrap_or(0) + 1);
        let appender = self.disk.create(id).await?;
        files.all.push_back(CacheFile { id, reader: self.disk.open(id).await?, keys: Vec::new() });
        Ok(appender)
    }

    async fn drop_oldest(&self, files: &mut Files) {
        let Some(oldest) = files.all.pop_front() else { return };
        for key in oldest.keys {
            let mut pages = self.pages.write();
            if pages.get(&key).is_some_and(|page| Arc::ptr_eq(&page.file, &oldest.reader)) {
                pages.remove(&key);
            }
        }
        if let Err(error) = self.disk.remove(oldest.id).await {
            tracing::warn!(%error, "could not remove a file of the cache");
        }
    }
}
