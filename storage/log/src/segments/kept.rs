use std::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::crypto::Salt;
use crate::record::{FORMAT_VERSION, checksum};
use crate::{LogError, SegmentId};

const MAGIC: [u8; 8] = *b"CPC-KEPT";

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct TableHeader {
    checksum: U32,
    magic: [u8; 8],
    version: U32,
    segment: U64,
    salt: Salt,
}

/// The relocation table of a compacted segment: which ranges are left, and where in its file.
pub struct KeptRanges {
    /// Each range of the segment, and its offset in the file.
    ranges: Vec<(Range<u32>, u32)>,
}

impl KeptRanges {
    pub(crate) fn encode(segment: SegmentId, salt: Salt, ranges: &[Range<u32>]) -> Vec<u8> {
        let (version, segment) = (FORMAT_VERSION.into(), segment.0.into());
        let header = TableHeader { checksum: 0.into(), magic: MAGIC, version, segment, salt };
        let mut table = header.as_bytes().to_vec();
        let bounds = ranges.iter().flat_map(|range| [range.start, range.end]);
        table.extend(bounds.flat_map(u32::to_le_bytes));
        let sum = checksum(&salt, &table[4..]);
        table[..4].copy_from_slice(&sum.to_le_bytes());
        table
    }

    pub fn parse(table: &[u8], segment: SegmentId, salt: &Salt) -> Result<Self, LogError> {
        let damaged = || LogError::Damaged { segment, offset: 0 };
        let (header, body) = TableHeader::ref_from_prefix(table).map_err(|_| damaged())?;
        if header.checksum.get() != checksum(salt, &table[4..]) {
            return Err(damaged());
        }
        if header.version.get() != FORMAT_VERSION {
            return Err(LogError::NewerFormat { segment, version: header.version.get() });
        }
        let bounds = <[[U32; 2]]>::ref_from_bytes(body).map_err(|_| damaged())?;
        let mut next = u32::try_from(table.len()).map_err(|_| damaged())?;
        let place = |[start, end]: &[U32; 2]| {
            let here = next;
            next = here.checked_add(end.get().checked_sub(start.get())?)?;
            Some((start.get()..end.get(), here))
        };
        Ok(Self { ranges: bounds.iter().map(place).collect::<Option<_>>().ok_or_else(damaged)? })
    }

    /// Where `stored` is in the file, if all of it was kept.
    pub fn locate(&self, stored: &Range<u32>) -> Option<u32> {
        let index = self.ranges.partition_point(|(range, _)| range.end <= stored.start);
        let (range, offset) = self.ranges.get(index)?;
        let inside = range.start <= stored.start && stored.start < range.end;
        (inside && stored.end <= range.end).then(|| offset + (stored.start - range.start))
    }

    pub(crate) fn all(&self) -> Vec<Range<u32>> {
        self.ranges.iter().map(|(range, _)| range.clone()).collect()
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        size_of_val(&self.ranges[..]) as u64
    }
}
