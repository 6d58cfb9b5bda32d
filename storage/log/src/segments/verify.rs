//! Reading the live ranges of a segment from the device, and checking every chunk.

use std::ops::Range;

use coppice_disk::{FileBuffer, Source};

use super::Segments;
use super::open::OpenSegment;
use crate::extent::{SEALED_CHUNK_BYTES, plain_bytes};
use crate::{CHUNK_BYTES, LogError, SegmentId, SegmentRecord};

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

    /// Reads the batch from one copy after another: from all, or only until every chunk is good.
    pub async fn gather(&self, open: &OpenSegment, all_copies: bool) -> Result<Gathered, LogError> {
        let (start, length) =
            (self.file_range.start, (self.file_range.end - self.file_range.start) as usize);
        let mut gathered: Option<Gathered> = None;
        let (mut has_bad_copy, mut unanswered, mut unreadable) = (false, None, None);
        for copy in &open.readers.each {
            let bytes = match copy
                .clone()
                .read(start, length, Source::Device)
                .await
                .map_err(LogError::from)
            {
                Ok(bytes) if bytes.len() == length => bytes,
                Err(error @ LogError::Unavailable(_)) => {
                    unanswered = Some(error);
                    continue;
                }
                // What is missing or unreadable fails its check like any other damage.
                short => {
                    let mut bytes = FileBuffer::copy_of(start, &vec![0; length]);
                    short.iter().for_each(|short| bytes[..short.len()].copy_from_slice(short));
                    unreadable = short.err().or(unreadable);
                    bytes
                }
            };
            let bad: Vec<usize> =
                (0..self.chunks.len()).filter(|&index| !self.checks(open, &bytes, index)).collect();
            has_bad_copy |= !bad.is_empty();
            match &mut gathered {
                None => gathered = Some(Gathered { bytes, bad, has_bad_copy, unreadable: None }),
                Some(best) => {
                    for index in best.bad.extract_if(.., |index| bad.binary_search(index).is_err())
                    {
                        best.bytes[self.place(index)].copy_from_slice(&bytes[self.place(index)]);
                    }
                    best.has_bad_copy = has_bad_copy;
                }
            }
            if !all_copies && gathered.as_ref().is_some_and(|best| best.bad.is_empty()) {
                break;
            }
        }
        match (gathered, unanswered) {
            (Some(best), unanswered) if best.bad.is_empty() || unanswered.is_none() => {
                Ok(Gathered { unreadable, ..best })
            }
            (_, unanswered) => Err(unanswered.unwrap_or(LogError::Gone(open.key.segment))),
        }
    }

    /// Where a chunk is in the batch's bytes.
    fn place(&self, index: usize) -> Range<usize> {
        let (chunk, offset) = &self.chunks[index];
        let start = (offset - self.file_range.start) as usize;
        start..start + chunk.len()
    }

    fn checks(&self, open: &OpenSegment, bytes: &[u8], index: usize) -> bool {
        let (sealed, mut plain) = (&bytes[self.place(index)], [0; CHUNK_BYTES]);
        open.key
            .open(self.chunks[index].0.start, sealed, &mut plain[..plain_bytes(sealed.len())])
            .is_ok()
    }

    /// Each chunk's offset in the segment, and its sealed bytes.
    pub fn chunks<'a>(&'a self, gathered: &'a Gathered) -> impl Iterator<Item = (u32, &'a [u8])> {
        let chunks = self.chunks.iter().enumerate();
        chunks.map(|(index, (chunk, _))| (chunk.start, &gathered.bytes[self.place(index)]))
    }

    /// The ranges in the segment of the chunks that no copy has intact.
    pub fn damaged<'a>(&'a self, gathered: &'a Gathered) -> impl Iterator<Item = Range<u32>> {
        gathered.bad.iter().map(|&index| self.chunks[index].0.clone())
    }
}

/// The best of what the copies hold of a batch.
pub(super) struct Gathered {
    bytes: FileBuffer,
    /// The indexes of the chunks that are good in none.
    bad: Vec<usize>,
    has_bad_copy: bool,
    /// Why a copy could not be read at all.
    pub unreadable: Option<LogError>,
}

pub struct Verified {
    pub record: SegmentRecord,
    /// The chunks that no copy has intact.
    pub damaged: Vec<Range<u32>>,
    /// Whether any copy that answered has a bad chunk.
    pub has_bad_copy: bool,
}

impl Segments {
    /// Checks every chunk within `live`, in every copy that answers.
    pub async fn verify(
        &self,
        segment: SegmentId,
        live: &[Range<u32>],
    ) -> Result<Verified, LogError> {
        loop {
            let record = self.record(segment).await?;
            let verified = self.verify_copy(segment, &record, live).await;
            let is_sound = verified.as_ref().is_ok_and(|verified| !verified.has_bad_copy);
            if is_sound || !self.has_moved(segment, &record).await? {
                return verified;
            }
        }
    }

    async fn verify_copy(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
        live: &[Range<u32>],
    ) -> Result<Verified, LogError> {
        // Not from the cache, whose descriptor may outlive the file.
        let open = self.open_copy(segment, record).await?;
        let mut verified =
            Verified { record: record.clone(), damaged: Vec::new(), has_bad_copy: false };
        for batch in Batch::plan(&open, live)? {
            let gathered = batch.gather(&open, true).await?;
            verified.damaged.extend(batch.damaged(&gathered));
            verified.has_bad_copy |= gathered.has_bad_copy;
        }
        Ok(verified)
    }
}
