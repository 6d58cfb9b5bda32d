use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use coppice_device::BLOCK_BYTES;
use coppice_log::Extent;
use coppice_tree::{Change, Delta};

use crate::keyed::{self, Item};
use crate::{BlockRun, Edit};

/// A block's entry takes a fortieth of the block in memory, and the backlog's bound counts on that.
const BACKLOG_BYTES_PER_MEMORY_BYTE: u64 = 40;
/// What a change of an item takes in a delta, beside its name and value.
const CHANGE_MEMORY_BYTES: u64 = 200;
/// Replaying a change of an item takes about as long as checking this much payload.
const CHANGE_LOG_BYTES: u64 = 1 << 10;

/// The unfolded log of the whole host, in bytes. It bounds both memory and the time to recover.
#[derive(Clone, Default)]
pub(crate) struct Backlog(Arc<AtomicU64>);

impl Backlog {
    pub fn bytes(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// What one log record does.
pub(crate) enum Edits {
    Blocks(Vec<Edit>),
    Items(Vec<keyed::Edit>),
}

impl Edits {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Blocks(edits) => Edit::encode(edits),
            Self::Items(edits) => keyed::Edit::encode(edits),
        }
    }

    pub fn decode(description: &[u8], payload_bytes: u32) -> Option<Self> {
        let items = keyed::Edit::decode(description, payload_bytes).map(Self::Items);
        items.or_else(|| Edit::decode(description, payload_bytes).map(Self::Blocks))
    }
}

/// A stretch of log as a delta, which counts towards the backlog until it is dropped.
pub(crate) struct Tail {
    pub blocks: Delta<BlockRun>,
    pub items: Delta<Item>,
    bytes: u64,
    backlog_bytes: u64,
    backlog: Backlog,
}

impl Tail {
    pub fn new(backlog: &Backlog) -> Self {
        let (blocks, items) = Default::default();
        Self { blocks, items, bytes: 0, backlog_bytes: 0, backlog: backlog.clone() }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Applies one record, whose edits account for exactly its payload.
    pub fn apply(&mut self, edits: Edits, payload: Extent) {
        let (bytes, memory_bytes) = match edits {
            Edits::Blocks(edits) => (self.apply_to_blocks(&edits, payload), 0),
            Edits::Items(edits) => {
                let bytes = u64::from(payload.length) + edits.len() as u64 * CHANGE_LOG_BYTES;
                let memory = |edit: &keyed::Edit| CHANGE_MEMORY_BYTES + edit.heap_bytes() as u64;
                let memory_bytes = edits.iter().map(memory).sum();
                edits.into_iter().for_each(|edit| self.items.apply(edit.into_change(payload)));
                (bytes, memory_bytes)
            }
        };
        let backlog_bytes = bytes.max(memory_bytes * BACKLOG_BYTES_PER_MEMORY_BYTE);
        self.bytes += bytes;
        self.backlog_bytes += backlog_bytes;
        self.backlog.0.fetch_add(backlog_bytes, Ordering::Relaxed);
    }

    fn apply_to_blocks(&mut self, edits: &[Edit], payload: Extent) -> u64 {
        let (mut next_chunk, mut blocks) = (0, 0);
        for edit in edits {
            self.blocks.apply(match *edit {
                Edit::Write { first_block, blocks: count } => {
                    let extent = payload.chunks(next_chunk..next_chunk + count);
                    next_chunk += count;
                    blocks += u64::from(count);
                    Change::Put(BlockRun { first_block, extent })
                }
                Edit::Clear { first_block, blocks: count } => {
                    // It takes as much memory as a write does.
                    blocks += 1;
                    Change::Clear(first_block..first_block + count)
                }
            });
        }
        blocks * BLOCK_BYTES
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.backlog.0.fetch_sub(self.backlog_bytes, Ordering::Relaxed);
    }
}
