use std::io;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use coppice_disk::{FileBuffer, Reader, Source};

use super::{FETCH_LOCKS, Layout, PAGE_BYTES, Page, ReadCache};

const READ_AHEAD_PAGES_MAX: u32 = 64;

/// One segment's file, read through the cache.
#[derive(Clone)]
pub(in crate::segments) struct CachedReader {
    cache: Arc<ReadCache>,
    origin: Arc<dyn Reader>,
    layout: Layout,
}

fn pages_of(bytes: &Range<u64>) -> Range<u32> {
    (bytes.start / PAGE_BYTES) as u32..bytes.end.div_ceil(PAGE_BYTES) as u32
}

impl CachedReader {
    pub(super) fn new(cache: Arc<ReadCache>, origin: Arc<dyn Reader>, layout: Layout) -> Self {
        Self { cache, origin, layout }
    }

    pub fn forget(&self, bytes: Range<u64>) {
        let mut pages = self.cache.pages.write();
        pages_of(&bytes).for_each(|page| drop(pages.remove(&(self.layout, page))));
    }

    pub fn has(&self, bytes: &Range<u64>) -> bool {
        self.find(bytes).is_some()
    }

    pub async fn fetch(&self, bytes: Range<u64>) -> io::Result<()> {
        if !self.has(&bytes) {
            let _turn = self.cache.fetches.acquire().await;
            self.read_through(bytes).await?;
        }
        Ok(())
    }

    /// Where the cache has each part of `bytes`, if it has them all.
    fn find(&self, bytes: &Range<u64>) -> Option<Vec<Page>> {
        let pages = self.cache.pages.read();
        let part = |index: u32| {
            let (page, page_start) =
                (pages.get(&(self.layout, index))?, u64::from(index) * PAGE_BYTES);
            let start = bytes.start.saturating_sub(page_start);
            let end = PAGE_BYTES.min(bytes.end - page_start);
            (end <= page.length.into()).then(|| Page {
                file: page.file.clone(),
                offset: page.offset + start,
                length: (end - start) as u32,
            })
        };
        pages_of(bytes).map(part).collect()
    }

    async fn read_cached(&self, bytes: &Range<u64>) -> Option<FileBuffer> {
        let parts = self.find(bytes)?;
        let mut buffer = FileBuffer::new(bytes.start, (bytes.end - bytes.start) as usize);
        let mut rest = &mut buffer[..];
        for Page { file, offset, length } in parts {
            let part = rest.split_off_mut(..length as usize)?;
            if !file.read_now(offset, part) {
                let read = file.read(offset, part.len(), Source::Cache).await.ok()?;
                part.copy_from_slice(read.get(..part.len())?);
            }
        }
        Some(buffer)
    }

    /// The pages to fetch for `wanted`: as many again as are cached right before it, so that the
    /// window doubles for a reader that runs through the segment and stays shut for one that jumps.
    fn window(&self, wanted: Range<u32>) -> Range<u32> {
        let pages = self.cache.pages.read();
        let is_cached = |page: &u32| pages.contains_key(&(self.layout, *page));
        let behind =
            (0..wanted.start).rev().take(READ_AHEAD_PAGES_MAX as usize).take_while(is_cached);
        let ahead = (wanted.end..).take(behind.count()).take_while(|page| !is_cached(page));
        wanted.start..wanted.end + ahead.count() as u32
    }

    async fn read_through(&self, bytes: Range<u64>) -> io::Result<FileBuffer> {
        if let Some(buffer) = self.read_cached(&bytes).await {
            self.cache.lookups.hits.add(1);
            return Ok(buffer);
        }
        self.cache.lookups.misses.add(1);
        let wanted = pages_of(&bytes);
        let lock = self.layout.segment.0.wrapping_mul(131).wrapping_add(wanted.start.into());
        let _fetching = self.cache.fetching[lock as usize % FETCH_LOCKS].lock().await;
        if let Some(buffer) = self.read_cached(&bytes).await {
            return Ok(buffer);
        }
        let window = self.window(wanted);
        let (start, length) =
            (u64::from(window.start) * PAGE_BYTES, window.len() * PAGE_BYTES as usize);
        let fetched = self.origin.clone().read(start, length, Source::Cache).await?;
        // Page by page, which leaves them in the page cache for the reads that follow.
        self.cache.keep((self.layout, window.start), &fetched, 1).await;
        let within = |offset: u64| fetched.len().min((offset - start) as usize);
        Ok(FileBuffer::copy_of(bytes.start, &fetched[within(bytes.start)..within(bytes.end)]))
    }
}

#[async_trait]
impl Reader for CachedReader {
    fn read_now(&self, offset: u64, mut buffer: &mut [u8]) -> bool {
        let Some(parts) = self.find(&(offset..offset + buffer.len() as u64)) else {
            return self.origin.read_now(offset, buffer);
        };
        let is_read = parts.iter().all(|Page { file, offset, length }| {
            buffer
                .split_off_mut(..*length as usize)
                .is_some_and(|part| file.read_now(*offset, part))
        });
        self.cache.lookups.hits.add(is_read.into());
        is_read
    }

    async fn read(
        self: Arc<Self>,
        offset: u64,
        length: usize,
        source: Source,
    ) -> io::Result<FileBuffer> {
        match source {
            Source::Cache => self.read_through(offset..offset + length as u64).await,
            Source::Device => self.origin.clone().read(offset, length, source).await,
        }
    }

    fn prefetch(&self, offset: u64, length: u64) {
        let bytes = offset..offset + length;
        if let Some(parts) = self.find(&bytes) {
            parts.iter().for_each(|part| part.file.prefetch(part.offset, part.length.into()));
        } else if let Ok(permit) = self.cache.prefetches.clone().try_acquire_owned() {
            let reader = self.clone();
            self.cache.runtime.spawn(async move {
                // A hint: the read that follows reports any fault.
                _ = reader.read_through(bytes).await;
                drop(permit);
            });
        }
    }
}
