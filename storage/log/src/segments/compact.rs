//! Rewriting what is alive of a segment under the same extent names: to free the rest, to replace a
//! damaged copy, or to move it to the cold store. The copy is always under the current master key.

use std::ops::Range;
use std::sync::Arc;

use coppice_disk::FileBuffer;
use coppice_runtime::Budget;
use tokio::sync::oneshot;

use super::open::OpenSegment;
use super::verify::Batch;
use super::{KeptRanges, Priority, Segments};
use crate::crypto::SegmentKey;
use crate::extent::plain_bytes;
use crate::store::{Permit, SegmentWriter};
use crate::{CHUNK_BYTES, Location, LogError, SegmentId, SegmentRecord, SegmentState};

const WRITE_BYTES: usize = 1 << 20;
/// A queue of its own, so that a slow copy holds up no user's write.
const QUEUE_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Hot,
    Cold,
}

impl Segments {
    /// Keeps only `live`: sorted ranges, none adjacent, that hold all that can still be reached.
    ///
    /// Does nothing if the segment is no longer as `record` says. Fails if a live chunk is damaged
    /// in every copy, since a fault of this one read would otherwise be stored for good.
    pub async fn compact(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
        live: &[Range<u32>],
        tier: Tier,
    ) -> Result<(), LogError> {
        // Nothing says where the cold store is.
        let tier = if record.zones.is_anywhere() { tier } else { Tier::Hot };
        let table = KeptRanges::encode(segment, record.salt, live);
        let kept_bytes = live.iter().map(|range| range.end - range.start).sum();
        if tier == Tier::Hot {
            self.lane(&record.zones)
                .allowance
                .take(u64::from(kept_bytes) + 2 * table.len() as u64, Priority::Upkeep)?;
        }
        let permit = Permit::take(self.catalog()).await?;
        let file = self.catalog().new_id().await?;
        let writer = self.store(tier)?.create(file, &record.zones, None).await?;
        let copied = async {
            let source = self.open_copy(segment, record).await?;
            // Taken second, so that it is no older than the source's.
            let master_key = self.keys().current();
            let is_old = master_key.id() != record.master_key;
            let new_key = is_old.then(|| master_key.segment_key(segment, record.salt));
            let placement = copy(&source, new_key.as_ref(), live, &table, &writer).await?;
            Ok((placement, master_key.id()))
        };
        match copied.await {
            Ok((placement, master_key)) => {
                let state = SegmentState::Compacted { table_bytes: table.len() as u32, kept_bytes };
                let new = SegmentRecord { master_key, placement, state, ..record.clone() };
                self.swap(segment, record, &new, permit).await
            }
            Err(error) => {
                self.remove_files(&writer.placement(), &[]).await;
                match self.has_moved(segment, record).await {
                    Ok(true) | Err(LogError::Gone(_)) => Ok(()),
                    _ => Err(error),
                }
            }
        }
    }
}

async fn copy(
    source: &OpenSegment,
    new_key: Option<&SegmentKey>,
    live: &[Range<u32>],
    table: &[u8],
    writer: &Arc<dyn SegmentWriter>,
) -> Result<Vec<Location>, LogError> {
    let buffer = FileBuffer::new(0, WRITE_BYTES);
    let mut output = Output { writer, queue: Budget::new(QUEUE_BYTES), buffer, filled: 0 };
    output.push(table).await?;
    for batch in Batch::plan(source, live)? {
        let gathered = batch.gather(source, false).await?;
        if let Some(chunk) = batch.damaged(&gathered).next() {
            let damaged = LogError::Damaged { segment: source.key.segment, offset: chunk.start };
            return Err(gathered.unreadable.clone().unwrap_or(damaged));
        }
        for (offset, sealed) in batch.chunks(&gathered) {
            match new_key {
                Some(key) => output.push(&reseal(&source.key, key, offset, sealed)?).await?,
                None => output.push(sealed).await?,
            }
        }
    }
    output.push(table).await?;
    output.write().await?;
    writer.clone().sync().await?;
    writer.clone().finish().await
}

/// An offset holds the same plaintext for good, so doing this twice repeats no nonce to any harm.
fn reseal(
    old: &SegmentKey,
    new: &SegmentKey,
    offset: u32,
    sealed: &[u8],
) -> Result<Vec<u8>, LogError> {
    let (mut plain, mut resealed) = ([0; CHUNK_BYTES], vec![0; sealed.len()]);
    let plain = &mut plain[..plain_bytes(sealed.len())];
    old.open(offset, sealed, plain)?;
    new.seal(offset, &[plain], &mut resealed);
    Ok(resealed)
}

struct Output<'a> {
    writer: &'a Arc<dyn SegmentWriter>,
    queue: Budget,
    buffer: FileBuffer,
    filled: usize,
}

impl Output<'_> {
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
        let queued = match self.queue.try_reserve(full.len()) {
            Some(queued) => queued,
            None => {
                // Unlike waiting for room, this gives up when the copies do not answer.
                self.writer.clone().sync().await?;
                self.queue.reserve(full.len()).await
            }
        };
        self.writer.clone().append(full, queued, Box::new(|result| drop(sender.send(result))));
        Ok(outcome.await.map_err(std::io::Error::other)??)
    }
}
