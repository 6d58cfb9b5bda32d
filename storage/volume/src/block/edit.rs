use coppice_device::BLOCK_BYTES;
use serde::{Deserialize, Serialize};

/// One part of a log record's description. The record's payload is the blocks of its writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edit {
    Write { first_block: u64, blocks: u32 },
    Clear { first_block: u64, blocks: u64 },
}

impl Edit {
    #[expect(clippy::expect_used, reason = "edits are plain data, and a Vec never runs out")]
    pub fn encode(edits: &[Self]) -> Vec<u8> {
        let bytes = Vec::with_capacity(8 * edits.len() + 8);
        postcard::to_extend(edits, bytes).expect("edits can be encoded")
    }

    /// `None` unless the edits are well formed and account for exactly the payload.
    pub fn decode(description: &[u8], payload_bytes: u32) -> Option<Vec<Self>> {
        let (edits, rest) = postcard::take_from_bytes::<Vec<Self>>(description).ok()?;
        let mut written_blocks = 0;
        for edit in &edits {
            let (first_block, blocks) = match *edit {
                Self::Write { first_block, blocks } => {
                    written_blocks += u64::from(blocks);
                    (first_block, blocks.into())
                }
                Self::Clear { first_block, blocks } => (first_block, blocks),
            };
            first_block.checked_add(blocks).filter(|_| blocks > 0)?;
        }
        let whole =
            rest.is_empty() && written_blocks.checked_mul(BLOCK_BYTES)? == u64::from(payload_bytes);
        whole.then_some(edits)
    }
}
