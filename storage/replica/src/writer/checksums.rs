use std::ops::Range;

const BLOCK_BYTES: u32 = 64 << 10;

/// Of all that a writer has appended. A replica that catches up from another is sent only what
/// matches, or one damaged copy could come to replace the good ones.
#[derive(Default)]
pub(super) struct Checksums {
    blocks: Vec<u32>,
    range: Range<u32>,
}

impl Checksums {
    pub fn append(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let filled = self.range.end % BLOCK_BYTES;
            let (now, later) = bytes.split_at(bytes.len().min((BLOCK_BYTES - filled) as usize));
            let earlier = self.blocks.pop_if(|_| filled > 0).unwrap_or(0);
            let mut hasher = crc32fast::Hasher::new_with_initial(earlier);
            hasher.update(now);
            self.blocks.push(hasher.finalize());
            self.range.end += now.len() as u32;
            bytes = later;
        }
    }

    /// Those of the blocks that `range` touches.
    pub fn around(&self, range: &Range<u32>) -> Self {
        let (first, end) = (range.start / BLOCK_BYTES, range.end.div_ceil(BLOCK_BYTES));
        Self {
            blocks: self.blocks[first as usize..end as usize].to_vec(),
            range: first * BLOCK_BYTES..self.range.end.min(end * BLOCK_BYTES),
        }
    }

    pub fn range(&self) -> Range<u32> {
        self.range.clone()
    }

    /// Where the first bad block of `bytes`, which are those of the range, begins.
    pub fn good_until(&self, bytes: &[u8]) -> u32 {
        let blocks = bytes.chunks(BLOCK_BYTES as usize).zip(&self.blocks);
        let good = blocks.take_while(|(block, sum)| crc32fast::hash(block) == **sum);
        self.range.start + good.map(|(block, _)| block.len() as u32).sum::<u32>()
    }
}
