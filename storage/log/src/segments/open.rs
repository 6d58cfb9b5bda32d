use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use coppice_disk::{Reader, Source};
use coppice_runtime::Weigh;

use super::cache::CachedReader;
use super::verify::Batch;
use super::{KeptRanges, Segments, Tier};
use crate::crypto::SegmentKey;
use crate::store::Readers;
use crate::{LogError, SegmentId, SegmentRecord, SegmentState, Site};

/// More than an open segment takes in memory, so that the cache's budget also bounds descriptors.
pub(super) const DESCRIPTOR_WEIGHT_BYTES: u64 = 16 << 10;
/// From this size an append has bypassed the page cache too.
pub(super) const BULK_BYTES_MIN: usize = 256 << 10;

/// A segment as of one placement, open for reading.
pub(crate) struct OpenSegment {
    pub record: SegmentRecord,
    pub key: SegmentKey,
    pub readers: Readers,
    /// The same as `readers.any`, if that goes through the local cache.
    cached: Option<Arc<CachedReader>>,
    kept: Option<KeptRanges>,
    /// What large reads may still take past the caches.
    bypass_bytes: AtomicU64,
}

impl Weigh for OpenSegment {
    fn weight_bytes(&self) -> u64 {
        DESCRIPTOR_WEIGHT_BYTES + self.kept.as_ref().map_or(0, KeptRanges::memory_bytes)
    }
}

impl OpenSegment {
    /// Where a range of the segment is in the file.
    pub fn locate(&self, stored: &Range<u32>) -> Result<u64, LogError> {
        let offset = self.kept.as_ref().map_or(Some(stored.start), |kept| kept.locate(stored));
        offset.map(u64::from).ok_or(LogError::Gone(self.key.segment))
    }

    /// Filling a cache can be several times slower than the device or node behind it, so large reads
    /// fill none until the segment is read a second time.
    pub(super) fn bypasses_caches(&self, stored: &Range<u32>) -> bool {
        let length = stored.len() as u64;
        let is_cached = |cached: &Arc<CachedReader>| {
            self.locate(stored).is_ok_and(|offset| cached.has(&(offset..offset + length)))
        };
        stored.len() >= BULK_BYTES_MIN
            && self.bypass_bytes.load(Ordering::Relaxed) >= length
            && !self.cached.as_ref().is_some_and(is_cached)
    }

    /// Whether it has filled `plain`, past the caches.
    pub(super) async fn read_in_bulk(&self, stored: &Range<u32>, plain: &mut [u8]) -> bool {
        let Ok(offset) = self.locate(stored) else { return false };
        let less = |left: u64| Some(left.saturating_sub(stored.len() as u64));
        _ = self.bypass_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less);
        let sealed = self.readers.any.clone().read(offset, stored.len(), Source::Device).await;
        sealed.is_ok_and(|sealed| self.key.open(stored.start, &sealed, plain).is_ok())
    }

    /// Returns when a range of the segment is in the local cache. A local file is only told of it.
    pub async fn fetch(&self, stored: &Range<u32>) -> Result<(), LogError> {
        let (offset, length) = (self.locate(stored)?, stored.len() as u64);
        match &self.cached {
            Some(cached) => cached.fetch(offset..offset + length).await?,
            None => self.readers.any.prefetch(offset, length),
        }
        Ok(())
    }

    /// The copies to try one by one when `readers.any` has given bad bytes for a range of the file.
    pub fn second_opinions(&self, bad: Range<u64>) -> Vec<Arc<dyn Reader>> {
        if let Some(cached) = &self.cached {
            cached.forget(bad);
        }
        let Readers { any, each } = &self.readers;
        let others = each.iter().filter(|copy| !Arc::ptr_eq(copy, any));
        // First, so that it fills again. Behind it is the writer too, which alone has what is unsent.
        self.cached.is_some().then_some(any).into_iter().chain(others).cloned().collect()
    }

    /// Whether each chunk that a compacted segment has kept is good in some copy.
    pub(super) async fn keeps_all_intact(&self) -> Result<bool, LogError> {
        for batch in Batch::plan(self, &self.kept.as_ref().map_or(Vec::new(), KeptRanges::all))? {
            if batch.damaged(&batch.gather(self, false).await?).next().is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn read_kept(&self, table_bytes: u32, kept_bytes: u32) -> Result<KeptRanges, LogError> {
        let segment = self.key.segment;
        let mut failure = LogError::Gone(segment);
        for offset in [0, table_bytes + kept_bytes].map(u64::from) {
            for reader in &self.readers.each {
                let table = reader.clone().read(offset, table_bytes as usize, Source::Cache).await;
                match table
                    .map_err(LogError::from)
                    .and_then(|table| KeptRanges::parse(&table, segment, &self.key.salt))
                {
                    Ok(kept) => return Ok(kept),
                    Err(error) => failure = failure.or_hopeful(error),
                }
            }
        }
        Err(failure)
    }
}

impl Segments {
    pub(crate) async fn open(&self, segment: SegmentId) -> Result<Arc<OpenSegment>, LogError> {
        self.0.open.get_or_insert_async(&segment, Box::pin(self.open_current(segment))).await
    }

    async fn open_current(&self, segment: SegmentId) -> Result<Arc<OpenSegment>, LogError> {
        loop {
            let record = self.record(segment).await?;
            let opened = self.open_copy(segment, &record).await;
            if opened.is_ok() || !self.has_moved(segment, &record).await? {
                return opened.map(Arc::new);
            }
        }
    }

    /// Whether to try again after a failure with the placement in `seen`.
    pub(super) async fn has_moved(
        &self,
        segment: SegmentId,
        seen: &SegmentRecord,
    ) -> Result<bool, LogError> {
        let has_moved = self.record(segment).await?.placement != seen.placement;
        if has_moved {
            self.0.open.remove_if(&segment, |open| open.record == *seen);
        }
        Ok(has_moved)
    }

    pub(super) async fn open_copy(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Result<OpenSegment, LogError> {
        let master_key = self.keys().find(record.master_key).await?;
        let master_key = master_key.ok_or(LogError::ForeignKey(segment))?;
        let placement = &record.placement;
        let mut readers = self.store(Tier::of(placement))?.open(segment, placement).await?;
        let is_remote = placement.iter().any(|location| location.site != Site::Local);
        // A host belongs to no zone.
        let cache = self.0.cache.as_ref().filter(|_| is_remote && record.zones.is_anywhere());
        let cached = cache.map(|cache| cache.over(readers.any.clone(), segment, record));
        if let Some(cached) = &cached {
            readers.any = cached.clone();
        }
        let key = master_key.segment_key(segment, record.salt);
        // What comes from the cold store is too dear to fetch twice.
        let bypass_bytes = match Tier::of(placement) {
            Tier::Cold => 0,
            Tier::Hot => record.stored_bytes().unwrap_or(self.0.limits.segment_bytes.into()),
        };
        let (record, bypass_bytes) = (record.clone(), bypass_bytes.into());
        let mut open = OpenSegment { record, key, readers, cached, kept: None, bypass_bytes };
        if let SegmentState::Compacted { table_bytes, kept_bytes } = open.record.state {
            open.kept = Some(open.read_kept(table_bytes, kept_bytes).await?);
        }
        Ok(open)
    }
}
