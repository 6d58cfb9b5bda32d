use std::ops::Range;

use coppice_device::BLOCK_BYTES;
use coppice_log::{CHUNK_BYTES, Extent, PAYLOAD_BYTES_MAX, SegmentId};
use coppice_tree::Entry;

const _: () = assert!(BLOCK_BYTES == CHUNK_BYTES as u64, "each block is sealed on its own");
pub(crate) const RUN_BLOCKS_MAX: u32 = (PAYLOAD_BYTES_MAX / CHUNK_BYTES) as u32;

/// Consecutive blocks that lie in one extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockRun {
    pub first_block: u64,
    pub extent: Extent,
}

impl BlockRun {
    fn blocks(&self) -> u32 {
        self.extent.length / BLOCK_BYTES as u32
    }
}

impl Entry for BlockRun {
    const KIND: u8 = 1;

    type Key = u64;
    /// Blocks since the previous run, blocks in this one, and where they are.
    type Packed = (u64, u32, SegmentId, u32);

    fn keys(&self) -> Range<u64> {
        self.first_block..self.first_block + u64::from(self.blocks())
    }

    fn slice(&self, keys: Range<u64>) -> Self {
        let chunks = (keys.start - self.first_block) as u32..(keys.end - self.first_block) as u32;
        Self { first_block: keys.start, extent: self.extent.chunks(chunks) }
    }

    fn extent(&self) -> Option<Extent> {
        Some(self.extent)
    }

    fn pack(&self, previous: Option<&Self>) -> Self::Packed {
        let gap = self.first_block - previous.map_or(0, |run| run.keys().end);
        (gap, self.blocks(), self.extent.segment, self.extent.offset)
    }

    fn unpack(
        (gap, blocks, segment, offset): Self::Packed,
        previous: Option<&Self>,
    ) -> Option<Self> {
        let first_block = gap.checked_add(previous.map_or(0, |run| run.keys().end))?;
        first_block.checked_add(blocks.into())?;
        ((1..=RUN_BLOCKS_MAX).contains(&blocks) && offset <= u32::MAX / 2).then(|| Self {
            first_block,
            extent: Extent { segment, offset, length: blocks * BLOCK_BYTES as u32 },
        })
    }
}
