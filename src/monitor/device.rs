//! A disk that measures what a front end asks of it.

use std::sync::Arc;

use coppice_device::{Allocation, BlockDevice, DeviceError, Write};

use super::Meter;
use super::meter::Begun;

/// A prime, so that the sample does not fall in step with a queue's depth.
const READS_PER_TIMED_READ: u64 = 17;

type Outcome<T> = Result<T, DeviceError>;

pub struct Metered<D> {
    device: Arc<D>,
    read: &'static Meter,
    write: &'static Meter,
    trim: &'static Meter,
    flush: &'static Meter,
}

impl<D> Metered<D> {
    pub fn new(front_end: &'static str, device: Arc<D>) -> Arc<Self> {
        let [read, write, trim, flush] =
            ["read", "write", "trim", "flush"].map(|operation| Meter::of(front_end, operation));
        Arc::new(Self { device, read, write, trim, flush })
    }
}

fn end(begun: Begun, bytes: usize, outcome: Outcome<()>) -> Outcome<()> {
    begun.end(outcome.is_err(), bytes);
    outcome
}

impl<D: BlockDevice> BlockDevice for Metered<D> {
    fn size_bytes(&self) -> u64 {
        self.device.size_bytes()
    }

    fn is_read_only(&self) -> bool {
        self.device.is_read_only()
    }

    async fn read(&self, offset: u64, buffer: &mut [u8]) -> Outcome<()> {
        let begun = self.read.begin_timing_one_in::<READS_PER_TIMED_READ>();
        end(begun, buffer.len(), self.device.read(offset, buffer).await)
    }

    async fn write(&self, writes: &[Write<'_>]) -> Outcome<()> {
        let bytes = writes.iter().map(|write| write.data.len()).sum();
        end(self.write.begin_batch(writes.len()), bytes, self.device.write(writes).await)
    }

    async fn write_zeroes(&self, offset: u64, length: u64) -> Outcome<()> {
        end(self.trim.begin(), 0, self.device.write_zeroes(offset, length).await)
    }

    async fn flush(&self) -> Outcome<()> {
        end(self.flush.begin(), 0, self.device.flush().await)
    }

    fn allocation(
        &self,
        offset: u64,
        length: u64,
        count_max: usize,
    ) -> impl Future<Output = Outcome<Vec<Allocation>>> + Send {
        self.device.allocation(offset, length, count_max)
    }

    fn prefetch(&self, offset: u64, length: u64) -> impl Future<Output = Outcome<()>> + Send {
        self.device.prefetch(offset, length)
    }
}
