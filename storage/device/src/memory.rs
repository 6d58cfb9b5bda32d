use std::ops::Range;

use parking_lot::Mutex;
use tokio::sync::RwLock;

use crate::{Allocation, BlockDevice, DeviceError, SECTOR_BYTES, Write, check_range};

/// A device in memory that knows what was flushed, for the tests of front ends.
pub struct MemoryDevice {
    contents: Mutex<Contents>,
    read_only: bool,
    /// Requests wait while a test holds this for writing.
    pub gate: RwLock<()>,
}

struct Contents {
    bytes: Vec<u8>,
    unflushed_writes: usize,
    failure: Option<DeviceError>,
}

impl MemoryDevice {
    pub fn new(bytes: Vec<u8>, read_only: bool) -> Self {
        let contents = Contents { bytes, unflushed_writes: 0, failure: None };
        Self { contents: Mutex::new(contents), read_only, gate: RwLock::new(()) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.contents.lock().bytes.clone()
    }

    pub fn unflushed_writes(&self) -> usize {
        self.contents.lock().unflushed_writes
    }

    /// Every request fails with `failure` until it is set to `None`.
    pub fn fail_with(&self, failure: Option<DeviceError>) {
        self.contents.lock().failure = failure;
    }

    async fn admit(&self, offset: u64, length: u64) -> Result<Range<usize>, DeviceError> {
        drop(self.gate.read().await);
        let range = check_range(self.size_bytes(), offset, length)?;
        let failure = self.contents.lock().failure.clone();
        failure.map_or(Ok(range.start as usize..range.end as usize), Err)
    }

    fn change(&self, change: impl FnOnce(&mut [u8])) -> Result<(), DeviceError> {
        if self.read_only {
            return Err(DeviceError::ReadOnly);
        }
        let mut contents = self.contents.lock();
        change(&mut contents.bytes);
        contents.unflushed_writes += 1;
        Ok(())
    }
}

impl BlockDevice for MemoryDevice {
    fn size_bytes(&self) -> u64 {
        self.contents.lock().bytes.len() as u64
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    async fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), DeviceError> {
        let range = self.admit(offset, buffer.len() as u64).await?;
        buffer.copy_from_slice(&self.contents.lock().bytes[range]);
        Ok(())
    }

    async fn write(&self, writes: &[Write<'_>]) -> Result<(), DeviceError> {
        let mut ranges = Vec::new();
        for write in writes {
            ranges.push(self.admit(write.offset, write.data.len() as u64).await?);
        }
        for (write, range) in writes.iter().zip(ranges) {
            self.change(|bytes| bytes[range].copy_from_slice(write.data))?;
        }
        Ok(())
    }

    async fn write_zeroes(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        let range = self.admit(offset, length).await?;
        self.change(|bytes| bytes[range].fill(0))
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        self.admit(0, 0).await?;
        self.contents.lock().unflushed_writes = 0;
        Ok(())
    }

    async fn allocation(
        &self,
        offset: u64,
        length: u64,
        count_max: usize,
    ) -> Result<Vec<Allocation>, DeviceError> {
        let range = self.admit(offset, length).await?;
        let contents = self.contents.lock();
        let sectors = contents.bytes[range].chunks(SECTOR_BYTES as usize);
        let has_data: Vec<bool> = sectors.map(|sector| sector.iter().any(|&b| b != 0)).collect();
        let stretch =
            |run: &[bool]| Allocation { length: run.len() as u64 * SECTOR_BYTES, is_data: run[0] };
        Ok(has_data.chunk_by(PartialEq::eq).map(stretch).take(count_max).collect())
    }

    async fn prefetch(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        self.admit(offset, length).await.map(drop)
    }
}
