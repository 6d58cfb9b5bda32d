//! Block volumes: offsets mapped to extents.

mod edit;
mod read;
mod run;
mod write;

use std::sync::Arc;

use coppice_device::{Allocation, BlockDevice, DeviceError, Write, check_range};

use crate::context::Context;
use crate::head::Head;
use crate::snapshot::Snapshot;
pub use edit::Edit;
pub use run::{BlockRun, Root};

/// A volume or checkpoint, as a disk.
#[derive(Clone)]
pub struct BlockVolume {
    context: Arc<Context>,
    backing: Backing,
}

#[derive(Clone)]
enum Backing {
    Head { head: Arc<Head>, read_only: bool },
    Frozen { snapshot: Arc<Snapshot>, size_bytes: u64 },
}

impl BlockVolume {
    pub(crate) fn of_head(head: Arc<Head>, read_only: bool) -> Self {
        Self { context: head.context.clone(), backing: Backing::Head { head, read_only } }
    }

    pub(crate) fn frozen(context: Arc<Context>, snapshot: Arc<Snapshot>, size_bytes: u64) -> Self {
        Self { context, backing: Backing::Frozen { snapshot, size_bytes } }
    }

    fn writable_head(&self) -> Result<&Arc<Head>, DeviceError> {
        match &self.backing {
            Backing::Head { head, read_only: false } => Ok(head),
            _ => Err(DeviceError::ReadOnly),
        }
    }
}

impl BlockDevice for BlockVolume {
    fn size_bytes(&self) -> u64 {
        match &self.backing {
            Backing::Head { head, .. } => head.size_bytes(),
            Backing::Frozen { size_bytes, .. } => *size_bytes,
        }
    }

    fn is_read_only(&self) -> bool {
        self.writable_head().is_err()
    }

    async fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), DeviceError> {
        let bytes = check_range(self.size_bytes(), offset, buffer.len() as u64)?;
        Ok(self.read_bytes(bytes, buffer).await?)
    }

    async fn write(&self, writes: &[Write<'_>]) -> Result<(), DeviceError> {
        let head = self.writable_head()?;
        for write in writes {
            check_range(head.size_bytes(), write.offset, write.data.len() as u64)?;
        }
        Ok(self.write_batch(head, writes).await?)
    }

    async fn write_zeroes(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        let head = self.writable_head()?;
        Ok(self.clear(head, check_range(head.size_bytes(), offset, length)?).await?)
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        if let Backing::Head { head, .. } = &self.backing {
            head.barrier().await?;
        }
        Ok(())
    }

    async fn allocation(
        &self,
        offset: u64,
        length: u64,
        count_max: usize,
    ) -> Result<Vec<Allocation>, DeviceError> {
        Ok(self.stretches(check_range(self.size_bytes(), offset, length)?, count_max).await?)
    }

    async fn prefetch(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        Ok(self.start_reading(check_range(self.size_bytes(), offset, length)?).await?)
    }
}
