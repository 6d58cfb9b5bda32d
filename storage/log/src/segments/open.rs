use std::ops::Range;
use std::sync::Arc;

use coppice_disk::{Reader, Source};
use coppice_runtime::Weigh;

use super::{KeptRanges, Segments};
use crate::crypto::SegmentKey;
use crate::scan::Scanner;
use crate::{LogError, SegmentId, SegmentRecord, SegmentState};

/// More than an open segment takes in memory, so that the cache's budget also bounds descriptors.
pub(super) const DESCRIPTOR_WEIGHT_BYTES: u64 = 16 << 10;

/// One physical copy of a segment, open for reading.
pub(crate) struct OpenSegment {
    pub record: SegmentRecord,
    pub key: SegmentKey,
    pub reader: Arc<dyn Reader>,
    kept: Option<KeptRanges>,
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

    pub fn scanner(&self, source: Source) -> Scanner {
        Scanner::new(self.reader.clone(), source, self.key.segment, self.key.salt)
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

    pub(super) async fn has_moved(
        &self,
        segment: SegmentId,
        seen: &SegmentRecord,
    ) -> Result<bool, LogError> {
        Ok(self.record(segment).await?.placement != seen.placement)
    }

    pub(super) async fn open_copy(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Result<OpenSegment, LogError> {
        if record.master_key != self.0.master_key.id() {
            return Err(LogError::ForeignKey(segment));
        }
        let reader = self.disk().open(record.file()).await?;
        let mut kept = None;
        if let SegmentState::Compacted { table_bytes, kept_bytes } = record.state {
            let read_table = async |offset: u32| {
                let table = reader.clone().read(offset.into(), table_bytes as usize, Source::Cache);
                KeptRanges::parse(&table.await?, segment, &record.salt)
            };
            kept = Some(match read_table(0).await {
                Ok(table) => table,
                Err(error) => {
                    tracing::warn!(segment = segment.0, %error, "using the spare relocation table");
                    read_table(table_bytes + kept_bytes).await?
                }
            });
        }
        let key = self.0.master_key.segment_key(segment, record.salt);
        Ok(OpenSegment { record: record.clone(), key, reader, kept })
    }
}
