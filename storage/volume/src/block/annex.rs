//! Room beside a disk for state that belongs to it, such as a paused guest's memory.
//!
//! The annex is the part of the volume's tree past the largest disk, so checkpoint, branch, restore
//! and reclaiming treat the two as one. Its first block is the *seal*, which is cleared before
//! any change to the disk. So a seal that can be read was written over exactly this disk.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use coppice_device::{Allocation, BLOCK_BYTES, BlockDevice, DeviceError, Write, check_range};
use coppice_log::{Priority, Turn};

use super::patience::Patience;
use super::{BlockVolume, Edit, patiently};
use crate::backlog::Edits;
use crate::head::Head;
use crate::{SIZE_BYTES_MAX, VolumeError};

const ANNEX_OFFSET: u64 = SIZE_BYTES_MAX;
const ANNEX_BYTES: u64 = 1 << 40;

/// No front end serves it, and `export` and `diff` leave it out.
#[derive(Clone)]
pub struct Annex(BlockVolume);

impl BlockVolume {
    pub fn annex(&self) -> Annex {
        Annex(self.clone())
    }

    /// Call it in the turn of each change, with the offset where that starts.
    pub(super) async fn guard_seal(
        &self,
        head: &Arc<Head>,
        turn: &mut Turn<'_>,
        offset: u64,
    ) -> Result<(), VolumeError> {
        let is_in_annex = offset >= ANNEX_OFFSET;
        if !is_in_annex && head.may_be_sealed.load(Ordering::Relaxed) {
            Box::pin(self.clear_seal(head, turn)).await?;
        }
        head.may_be_sealed.store(is_in_annex, Ordering::Relaxed);
        Ok(())
    }

    async fn clear_seal(&self, head: &Arc<Head>, turn: &mut Turn<'_>) -> Result<(), VolumeError> {
        turn.drain().await;
        let found = self.stretches(ANNEX_OFFSET..ANNEX_OFFSET + BLOCK_BYTES, 1).await;
        if !matches!(found.as_deref(), Ok([Allocation { is_data: false, .. }])) {
            let clear = Edit::Clear { first_block: ANNEX_OFFSET / BLOCK_BYTES, blocks: 1 };
            // Awaited, because a log goes on after a record that failed.
            head.append(turn, Edits::Blocks(vec![clear]), &[], Priority::Upkeep)
                .await?
                .wait()
                .await?;
        }
        Ok(())
    }
}

fn place(offset: u64, length: u64) -> Result<Range<u64>, DeviceError> {
    let bytes = check_range(ANNEX_BYTES, offset, length)?;
    Ok(ANNEX_OFFSET + bytes.start..ANNEX_OFFSET + bytes.end)
}

impl BlockDevice for Annex {
    fn size_bytes(&self) -> u64 {
        ANNEX_BYTES
    }

    fn is_read_only(&self) -> bool {
        self.0.is_read_only()
    }

    async fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), DeviceError> {
        let bytes = place(offset, buffer.len() as u64)?;
        patiently!(self.0, self.0.read_bytes(bytes.clone(), buffer))
    }

    async fn write(&self, writes: &[Write<'_>]) -> Result<(), DeviceError> {
        let head = self.0.writable_head()?;
        let mut placed = writes.to_vec();
        for write in &mut placed {
            write.offset = place(write.offset, write.data.len() as u64)?.start;
        }
        patiently!(self.0, self.0.write_batch(head, &placed))
    }

    async fn write_zeroes(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        let (head, bytes) = (self.0.writable_head()?, place(offset, length)?);
        patiently!(self.0, self.0.clear(head, bytes.clone()))
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        self.0.flush().await
    }

    async fn allocation(
        &self,
        offset: u64,
        length: u64,
        count_max: usize,
    ) -> Result<Vec<Allocation>, DeviceError> {
        let bytes = place(offset, length)?;
        patiently!(self.0, self.0.stretches(bytes.clone(), count_max))
    }

    async fn prefetch(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        Ok(self.0.start_reading(place(offset, length)?).await?)
    }
}
