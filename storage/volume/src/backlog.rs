use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use coppice_device::BLOCK_BYTES;
use coppice_log::Extent;
use coppice_tree::{Change, Delta};

use crate::{BlockRun, Edit};

/// The unfolded log of the whole host, in bytes. It bounds both memory and the time to recover.
#[derive(Clone, Default)]
pub(crate) struct Backlog(Arc<AtomicU64>);

impl Backlog {
    pub fn bytes(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A stretch of log as a delta, which counts towards the backlog until it is dropped.
pub(crate) struct Tail {
    pub delta: Delta<BlockRun>,
    bytes: u64,
    backlog: Backlog,
}

impl Tail {
    pub fn new(backlog: &Backlog) -> Self {
        Self { delta: Delta::default(), bytes: 0, backlog: backlog.clone() }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Applies one record, whose edits account for exactly its payload.
    pub fn apply(&mut self, edits: &[Edit], payload: Extent) {
        let (mut next_chunk, mut blocks) = (0, 0);
        for edit in edits {
            self.delta.apply(match *edit {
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
        self.bytes += blocks * BLOCK_BYTES;
        self.backlog.0.fetch_add(blocks * BLOCK_BYTES, Ordering::Relaxed);
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.backlog.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
