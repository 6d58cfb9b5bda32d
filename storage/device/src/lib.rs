//! What a block front end needs from a volume.

#[cfg(feature = "memory")]
mod memory;

use std::ops::Range;

#[cfg(feature = "memory")]
pub use memory::MemoryDevice;

/// Every offset and length is a multiple of this.
pub const SECTOR_BYTES: u64 = 512;
/// The unit of allocation. Smaller or unaligned writes cost a read.
pub const BLOCK_BYTES: u64 = 4096;

/// One write of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Write<'a> {
    pub offset: u64,
    pub data: &'a [u8],
}

/// A stretch of a device that is all stored data, or all a hole that reads as zeroes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub length: u64,
    pub is_data: bool,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    #[error("the request reaches past the end of the device")]
    OutOfRange,
    #[error("offsets and lengths must be multiples of {SECTOR_BYTES} bytes")]
    Unaligned,
    #[error("the device is read-only: a checkpoint or read-only attachment takes no writes")]
    ReadOnly,
    #[error(
        "the host's disk is full, or the volume is at its limit: delete volumes or checkpoints, or add space"
    )]
    NoSpace,
    #[error(transparent)]
    Io(std::sync::Arc<dyn std::error::Error + Send + Sync>),
}

/// A disk, shared by all connections and queues of an attachment.
///
/// The futures run on any executor. They finish at the first poll when no device must be waited
/// for. Keep polling each one, or drop it: a future that is parked may hold up other clients.
/// A dropped write may or may not happen.
pub trait BlockDevice: Send + Sync + 'static {
    /// May grow while the device is in use.
    fn size_bytes(&self) -> u64;

    fn is_read_only(&self) -> bool;

    /// Fills all of `buffer`. After an error its contents are unspecified.
    fn read(
        &self,
        offset: u64,
        buffer: &mut [u8],
    ) -> impl Future<Output = Result<(), DeviceError>> + Send;

    /// Applies `writes` in order. A batch costs far less than its writes one by one. If one write
    /// is invalid none is applied, so check each with [`check_range`] first.
    fn write(&self, writes: &[Write<'_>]) -> impl Future<Output = Result<(), DeviceError>> + Send;

    /// Makes the range a hole, at a cost that does not depend on its length. Serves trim too.
    fn write_zeroes(
        &self,
        offset: u64,
        length: u64,
    ) -> impl Future<Output = Result<(), DeviceError>> + Send;

    /// The barrier: every write that has completed, on any connection, becomes durable.
    fn flush(&self) -> impl Future<Output = Result<(), DeviceError>> + Send;

    /// Consecutive stretches from `offset`: at least one unless `length` is 0, at most
    /// `count_max`, and none past `offset + length`. They may cover less than was asked.
    fn allocation(
        &self,
        offset: u64,
        length: u64,
        count_max: usize,
    ) -> impl Future<Output = Result<Vec<Allocation>, DeviceError>> + Send;

    /// A hint that the range will be read soon.
    fn prefetch(
        &self,
        offset: u64,
        length: u64,
    ) -> impl Future<Output = Result<(), DeviceError>> + Send;
}

/// The bytes that a request names, if they are whole sectors inside a device of `size_bytes`.
pub fn check_range(size_bytes: u64, offset: u64, length: u64) -> Result<Range<u64>, DeviceError> {
    let end = offset.checked_add(length).filter(|&end| end <= size_bytes);
    let end = end.ok_or(DeviceError::OutOfRange)?;
    if !(offset | length).is_multiple_of(SECTOR_BYTES) {
        return Err(DeviceError::Unaligned);
    }
    Ok(offset..end)
}
