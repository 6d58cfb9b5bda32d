use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A number of bytes shared by a whole host. Those who wait for it are served in order.
#[derive(Clone, Debug)]
pub struct Budget {
    available: Arc<Semaphore>,
    capacity_bytes: u32,
}

/// Bytes taken from a [`Budget`], given back on drop.
#[derive(Debug)]
pub struct Reservation {
    _permit: Option<OwnedSemaphorePermit>,
}

impl Budget {
    pub fn new(capacity_bytes: u64) -> Self {
        let capacity_bytes = u32::try_from(capacity_bytes).unwrap_or(u32::MAX);
        Self { available: Arc::new(Semaphore::new(capacity_bytes as usize)), capacity_bytes }
    }

    /// Waits for `bytes`. A request larger than the whole budget takes all of it.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        let permit = self.available.clone().acquire_many_owned(self.permits(bytes)).await;
        // The semaphore is never closed.
        Reservation { _permit: permit.ok() }
    }

    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let permit = self.available.clone().try_acquire_many_owned(self.permits(bytes)).ok()?;
        Some(Reservation { _permit: Some(permit) })
    }

    fn permits(&self, bytes: usize) -> u32 {
        u32::try_from(bytes).unwrap_or(u32::MAX).min(self.capacity_bytes)
    }
}
