//! Rewriting a sparse segment under the same extent names.

use std::ops::Range;
use std::sync::Arc;

use coppice_disk::{Appender, FileBuffer};
use tokio::sync::oneshot;

use super::open::OpenSegment;
use super::verify::Batch;
use super::{KeptRanges, Priority, Segments};
use crate::{LogError, Placement, SEGMENTS, SegmentId, SegmentRecord, SegmentState};

const WRITE_BYTES: usize = 1 << 20;

impl Segments {
    /// Keeps only `live`: sorted ranges, none adjacent, that hold all that can still be reached.
    ///
    /// Does nothing if the segment is no longer as `record` says. Fails if a live chunk is damaged,
    /// since a fault of this one read would otherwise be stored for good.
    pub async fn compact(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
        live: &[Range<u32>],
    ) -> Result<(), LogError> {
        let source = self.open_copy(segment, record).await?;
        let table = KeptRanges::encode(segment, record.salt, live);
        let kept_bytes = live.iter().map(|range| range.end - range.start).sum();
        self.allowance().take(u64::from(kept_bytes) + 2 * table.len() as u64, Priority::Upkeep)?;
        let (unlisted, appender) = self.create_file().await?;
        if let Err(error) = copy(&source, live, &table, appender).await {
            self.disk().remove(unlisted.file).await?;
            return Err(error);
        }
        let compacted = SegmentRecord {
            placement: Placement::Local(unlisted.file),
            state: SegmentState::Compacted { table_bytes: table.len() as u32, kept_bytes },
            ..record.clone()
        };
        // If the outcome is unknown both files stay, and `remove_strays` takes the loser.
        let swapped = self.catalog().commit(SEGMENTS.replace(&segment, record, &compacted)).await?;
        self.0.open.remove(&segment);
        Ok(self.disk().remove(if swapped { record.file() } else { unlisted.file }).await?)
    }
}

async fn copy(
    source: &OpenSegment,
    live: &[Range<u32>],
    table: &[u8],
    appender: Arc<dyn Appender>,
) -> Result<(), LogError> {
    let mut output = Output { appender, buffer: FileBuffer::new(0, WRITE_BYTES), filled: 0 };
    output.push(table).await?;
    for batch in Batch::plan(source, live)? {
        let bytes = batch.read(source).await?;
        for (_, sealed) in batch.checked(source, &bytes) {
            output.push(sealed?).await?;
        }
    }
    output.push(table).await?;
    output.write().await?;
    Ok(output.appender.sync().await?)
}

struct Output {
    appender: Arc<dyn Appender>,
    buffer: FileBuffer,
    filled: usize,
}

impl Output {
    async fn push(&mut self, mut bytes: &[u8]) -> Result<(), LogError> {
        while !bytes.is_empty() {
            if self.filled == WRITE_BYTES {
                self.write().await?;
            }
            let (now, later) = bytes.split_at(bytes.len().min(WRITE_BYTES - self.filled));
            self.buffer[self.filled..][..now.len()].copy_from_slice(now);
            self.filled += now.len();
            bytes = later;
        }
        Ok(())
    }

    async fn write(&mut self) -> Result<(), LogError> {
        let next = FileBuffer::new(self.buffer.offset() + self.filled as u64, WRITE_BYTES);
        let mut full = std::mem::replace(&mut self.buffer, next);
        full.truncate(std::mem::take(&mut self.filled));
        let (sender, outcome) = oneshot::channel();
        self.appender.clone().append(full, Box::new(|result| drop(sender.send(result))));
        Ok(outcome.await.map_err(std::io::Error::other)??)
    }
}
