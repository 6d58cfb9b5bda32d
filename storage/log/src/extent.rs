use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Plaintext is sealed in chunks of this size; only the last chunk of a payload may be shorter.
pub const CHUNK_BYTES: usize = 4096;
pub(crate) const TAG_BYTES: usize = 16;
pub(crate) const SEALED_CHUNK_BYTES: usize = CHUNK_BYTES + TAG_BYTES;

coppice_catalog::id_type!(SegmentId);

/// Whole chunks of one record's payload. The name stays valid when the bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Extent {
    pub segment: SegmentId,
    /// Where the first chunk starts in the segment.
    pub offset: u32,
    /// Of the plaintext.
    pub length: u32,
}

impl Extent {
    /// The bytes of the segment that it takes, tags included.
    pub fn stored(&self) -> Range<u32> {
        let end = u64::from(self.offset) + sealed_bytes(self.length as usize) as u64;
        self.offset..u32::try_from(end).unwrap_or(u32::MAX)
    }

    /// The part that holds the chunks with these indexes.
    pub fn chunks(&self, indexes: Range<u32>) -> Self {
        let chunk_bytes = CHUNK_BYTES as u32;
        Self {
            segment: self.segment,
            offset: self.offset + indexes.start * SEALED_CHUNK_BYTES as u32,
            length: (indexes.end * chunk_bytes).min(self.length) - indexes.start * chunk_bytes,
        }
    }
}

pub(crate) const fn sealed_bytes(plain_bytes: usize) -> usize {
    plain_bytes + plain_bytes.div_ceil(CHUNK_BYTES) * TAG_BYTES
}

pub(crate) const fn plain_bytes(sealed_bytes: usize) -> usize {
    sealed_bytes.saturating_sub(sealed_bytes.div_ceil(SEALED_CHUNK_BYTES) * TAG_BYTES)
}

/// A place between two records of a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogPosition {
    /// Which of the log's segments, counted from 1.
    pub ordinal: u32,
    pub offset: u32,
}

/// Consecutive, durable records of one segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub segment: SegmentId,
    pub bytes: Range<u32>,
}

impl Span {
    /// What lies in `positions` of the segment that has this `ordinal` and `length`.
    pub(crate) fn within(
        positions: &Range<LogPosition>,
        segment: SegmentId,
        ordinal: u32,
        length: u32,
    ) -> Option<Self> {
        let start = positions.start.max(LogPosition { ordinal, offset: 0 });
        let end = positions.end.min(LogPosition { ordinal, offset: length });
        (start < end).then_some(Self { segment, bytes: start.offset..end.offset })
    }
}
