//! Reading the live ranges of a segment from the device, and checking every chunk.

use std::ops::Range;

use coppice_disk::{FileBuffer, Source};

use super::Segments;
use super::open::OpenSegment;
use crate::extent::{SEALED_CHUNK_BYTES, plain_bytes};
use crate::{CHUNK_BYTES, LogError, SegmentId};

const BATCH_BYTES_MAX: u64 = 1 << 20;
/// Reading through a gap this short is cheaper than another request.
const GAP_BYTES_MAX: u64 = 64 << 10;

/// Chunks that lie close enough in the file to be read at once.
pub(super) struct Batch {
    file_range: Range<u64>,
    /// Each chunk's range in the segment and its offset in the file.
    chunks: Vec<(Range<u32>, u64)>,
}

impl Batch {
    pub fn plan(open: &OpenSegment, live: &[Range<u32>]) -> Result<Vec<Self>, LogError> {
        let mut batches: Vec<Self> = Vec::new();
        for range in live {
            let range_offset = open.locate(range)?;
            for start in range.clone().step_by(SEALED_CHUNK_BYTES) {
                let chunk = start..range.end.min(start + SEALED_CHUNK_BYTES as u32);
                let offset = range_offset + u64::from(start - range.start);
                let end = offset + chunk.len() as u64;
                match batches.last_mut() {
                    Some(batch) if batch.can_reach(offset..end) => {
                        batch.file_range.end = end;
                        batch.chunks.push((chunk, offset));
                    }
                    _ => batches
                        .push(Self { file_range: offset..end, chunks: vec![(chunk, offset)] }),
                }
            }
        }
        Ok(batches)
    }

    fn can_reach(&self, next: Range<u64>) -> bool {
        next.start - self.file_range.end <= GAP_BYTES_MAX
            && next.end - self.file_range.start <= BATCH_BYTES_MAX
    }

    pub async fn read(&self, open: &OpenSegment) -> Result<FileBuffer, LogError> {
        let Range { start, end } = self.file_range;
        Ok(open.reader.clone().read(start, (end - start) as usize, Source::Device).await?)
    }

    /// Each chunk's range, with its sealed bytes if they pass their check.
    pub fn checked<'a>(
        &'a self,
        open: &'a OpenSegment,
        bytes: &'a [u8],
    ) -> impl Iterator<Item = (&'a Range<u32>, Result<&'a [u8], LogError>)> {
        let mut plain = [0; CHUNK_BYTES];
        self.chunks.iter().map(move |(chunk, offset)| {
            let start = (offset - self.file_range.start) as usize;
            let sealed = bytes.get(start..start + chunk.len()).unwrap_or_default();
            let opened = open.key.open(chunk.start, sealed, &mut plain[..plain_bytes(chunk.len())]);
            (chunk, opened.map(|()| sealed))
        })
    }
}

impl Segments {
    /// The chunks within `live` that cannot be read or fail their check.
    pub async fn verify(
        &self,
        segment: SegmentId,
        live: &[Range<u32>],
    ) -> Result<Vec<Range<u32>>, LogError> {
        // Not from the cache, whose descriptor may outlive the file.
        let open = self.open_copy(segment, &self.record(segment).await?).await?;
        let mut damaged = Vec::new();
        for batch in Batch::plan(&open, live)? {
            let bytes = batch.read(&open).await.unwrap_or_else(|_| FileBuffer::new(0, 0));
            let failed = batch.checked(&open, &bytes).filter(|(_, sealed)| sealed.is_err());
            damaged.extend(failed.map(|(chunk, _)| chunk.clone()));
        }
        Ok(damaged)
    }
}
