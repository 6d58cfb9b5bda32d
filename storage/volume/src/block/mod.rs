//! Block volumes: offsets mapped to extents.

mod annex;
mod edit;
mod patience;
mod read;
mod run;
mod write;

use std::sync::Arc;

use coppice_device::{Allocation, BLOCK_BYTES, BlockDevice, DeviceError, Write, check_range};

use crate::backing::Backing;
use crate::context::Context;
use crate::head::Head;
use crate::{Account, VolumeError};
pub use annex::Annex;
pub use edit::Edit;
use patience::Patience;
pub use run::BlockRun;

/// A volume or checkpoint, as a disk.
#[derive(Clone)]
pub struct BlockVolume {
    context: Arc<Context>,
    backing: Backing,
    account: Arc<Account>,
}

impl BlockVolume {
    pub(crate) fn new(context: Arc<Context>, backing: Backing) -> Self {
        Self { context, backing, account: Arc::default() }
    }

    pub(crate) fn charged_to(self, account: Arc<Account>) -> Self {
        Self { account, ..self }
    }

    /// What its reads and writes count against.
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Holds requests to the quota. Call it only if there is one, and boxed, to keep other futures small.
    async fn admit(&self, ops: usize, bytes: usize, needs_room: bool) -> Result<(), DeviceError> {
        self.account.throttle(self.context.runtime(), ops as u64, bytes as u64).await;
        if needs_room { patiently!(self, self.context.require_room(&self.account)) } else { Ok(()) }
    }

    /// Why the device has stopped for good, if it has: a failed sync, or a takeover.
    pub fn failure(&self) -> Option<VolumeError> {
        self.backing.failure()
    }

    fn writable_head(&self) -> Result<&Arc<Head>, DeviceError> {
        self.backing.writable_head().ok_or(DeviceError::ReadOnly)
    }
}

/// Runs a request, which must be safe to repeat, until it succeeds or patience ends.
macro_rules! patiently {
    ($volume:expr, $request:expr) => {{
        let mut patience = Patience::new(&$volume.context);
        loop {
            match $request.await {
                Ok(done) => break Ok(done),
                Err(error) => Box::pin(patience.sit_out(error)).await?,
            }
        }
    }};
}
use patiently;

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
        if self.account.is_limited() {
            Box::pin(self.admit(1, buffer.len(), false)).await?;
        }
        patiently!(self, self.read_bytes(bytes.clone(), buffer))
    }

    async fn write(&self, writes: &[Write<'_>]) -> Result<(), DeviceError> {
        let head = self.writable_head()?;
        for write in writes {
            check_range(head.size_bytes(), write.offset, write.data.len() as u64)?;
        }
        if self.account.is_limited() {
            let bytes = writes.iter().map(|write| write.data.len()).sum();
            Box::pin(self.admit(writes.len(), bytes, true)).await?;
        }
        patiently!(self, self.write_batch(head, writes))
    }

    async fn write_zeroes(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        let head = self.writable_head()?;
        let bytes = check_range(head.size_bytes(), offset, length)?;
        if self.account.is_limited() {
            // Clearing a part of a block writes the rest of it.
            Box::pin(self.admit(1, 0, !(offset | length).is_multiple_of(BLOCK_BYTES))).await?;
        }
        patiently!(self, self.clear(head, bytes.clone()))
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        let Backing::Head { head, .. } = &self.backing else { return Ok(()) };
        if self.account.is_limited() {
            Box::pin(self.admit(1, 0, false)).await?;
        }
        patiently!(self, head.barrier())
    }

    async fn allocation(
        &self,
        offset: u64,
        length: u64,
        count_max: usize,
    ) -> Result<Vec<Allocation>, DeviceError> {
        let bytes = check_range(self.size_bytes(), offset, length)?;
        if self.account.is_limited() {
            Box::pin(self.admit(1, 0, false)).await?;
        }
        patiently!(self, self.stretches(bytes.clone(), count_max))
    }

    async fn prefetch(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        let bytes = check_range(self.size_bytes(), offset, length)?;
        // It is a hint, and would read faster than the rate allows.
        if self.account.has_rate() { Ok(()) } else { Ok(self.start_reading(bytes).await?) }
    }
}
