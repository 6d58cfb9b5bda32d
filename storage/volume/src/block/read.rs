use std::ops::Range;

use coppice_device::{Allocation, BLOCK_BYTES};
use coppice_tree::{Entry, Lookup};
use smallvec::SmallVec;

use super::{BlockRun, BlockVolume};
use crate::VolumeError;
use crate::forest::Planted;

/// Bounds the memory of one lookup, and the work of one request for allocation or prefetch.
const WINDOW_BLOCKS_MAX: u64 = 64 << 10;

type Runs = SmallVec<[BlockRun; 4]>;

fn blocks_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES)
}

impl BlockVolume {
    pub(super) async fn read_bytes(
        &self,
        bytes: Range<u64>,
        buffer: &mut [u8],
    ) -> Result<(), VolumeError> {
        let blocks = blocks_of(&bytes);
        let whole_bytes = ((blocks.end - blocks.start) * BLOCK_BYTES) as usize;
        if whole_bytes == buffer.len() {
            return self.map(blocks, Some(buffer)).await.map(drop);
        }
        let mut whole = vec![0; whole_bytes];
        self.map(blocks, Some(&mut whole)).await?;
        buffer.copy_from_slice(&whole[(bytes.start % BLOCK_BYTES) as usize..][..buffer.len()]);
        Ok(())
    }

    /// Finds where `blocks` are, and reads them into `buffer` if there is one.
    async fn map(
        &self,
        blocks: Range<u64>,
        mut buffer: Option<&mut [u8]>,
    ) -> Result<Runs, VolumeError> {
        loop {
            let mut lookup = Lookup::new(blocks.clone());
            let stack = self.backing.consult(&mut lookup)?;
            let attempt = async {
                let root = BlockRun::root(&stack.root);
                let runs = lookup.finish(&self.context.forest.blocks, root).await?.entries;
                if let Some(buffer) = buffer.as_deref_mut() {
                    self.fill(blocks.start, &runs, buffer).await?;
                }
                Ok(runs)
            };
            let outcome = attempt.await;
            if outcome.is_ok()
                || !Box::pin(self.backing.has_left(&self.context, stack.floor)).await?
            {
                return outcome;
            }
        }
    }

    async fn fill(
        &self,
        first_block: u64,
        runs: &[BlockRun],
        buffer: &mut [u8],
    ) -> Result<(), VolumeError> {
        let segments = &self.context.segments;
        let (mut rest, mut next_block, mut missed) = (buffer, first_block, Vec::new());
        for run in runs {
            let (hole, from_run) =
                rest.split_at_mut(((run.first_block - next_block) * BLOCK_BYTES) as usize);
            let (plain, after) = from_run.split_at_mut(run.extent.length as usize);
            hole.fill(0);
            if !segments.read_now(run.extent, plain) {
                missed.push((run.extent, plain));
            }
            (rest, next_block) = (after, run.keys().end);
        }
        rest.fill(0);
        if !missed.is_empty() {
            Box::pin(segments.read_missed(missed)).await?;
        }
        Ok(())
    }

    pub(super) async fn stretches(
        &self,
        bytes: Range<u64>,
        count_max: usize,
    ) -> Result<Vec<Allocation>, VolumeError> {
        let mut stretches: Vec<Allocation> = Vec::new();
        let mut reached = bytes.start;
        let mut blocks = blocks_of(&bytes);
        // The window starts small, so that a client that wants one stretch pays for little more.
        let (mut window, mut runs_seen) = (64, 0);
        while !blocks.is_empty() && stretches.len() <= count_max && runs_seen < WINDOW_BLOCKS_MAX {
            let window_end = blocks.end.min(blocks.start + window);
            let runs = self.map(blocks.start..window_end, None).await?;
            let ends =
                runs.iter().flat_map(|run| [(run.first_block, false), (run.keys().end, true)]);
            for (end_block, is_data) in ends.chain([(window_end, false)]) {
                let end = (end_block * BLOCK_BYTES).clamp(reached, bytes.end);
                let length = end - std::mem::replace(&mut reached, end);
                match stretches.last_mut() {
                    Some(last) if last.is_data == is_data => last.length += length,
                    _ if length > 0 => stretches.push(Allocation { length, is_data }),
                    _ => {}
                }
            }
            blocks.start = window_end;
            runs_seen += runs.len() as u64;
            window = (2 * window).min(WINDOW_BLOCKS_MAX);
        }
        stretches.truncate(count_max);
        Ok(stretches)
    }

    /// Returns when what is stored elsewhere of these bytes is in the host's cache.
    pub(crate) async fn fetch(&self, bytes: Range<u64>) -> Result<(), VolumeError> {
        let runs = self.map(blocks_of(&bytes), None).await?;
        let fetches = runs.iter().map(|run| self.context.segments.fetch(run.extent));
        Ok(futures::future::try_join_all(fetches).await.map(drop)?)
    }

    pub(crate) fn context(&self) -> &crate::context::Context {
        &self.context
    }

    pub(super) async fn start_reading(&self, bytes: Range<u64>) -> Result<(), VolumeError> {
        let blocks = blocks_of(&bytes);
        let first_window = blocks.start..blocks.end.min(blocks.start + WINDOW_BLOCKS_MAX);
        for run in self.map(first_window, None).await? {
            // A hint: the read that follows reports any fault.
            _ = self.context.segments.prefetch(run.extent).await;
        }
        Ok(())
    }
}
