//! Host memory for one queue's data.
//!
//! Data is always copied. The guest can change its memory at any time, so the engine must not
//! test, encrypt or checksum it in place, nor show it bytes that have yet to pass their check.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use coppice_runtime::{Budget, Reservation};

/// One queue's most, so that a deep queue cannot line up ahead of all others for the host's budget.
const QUEUE_BYTES_MAX: u64 = 8 << 20;
/// Buffers from this size up are reused. The allocator would return them to the kernel, and
/// faulting their pages in again costs more than the copy.
const SPARE_BYTES_MIN: usize = 64 << 10;
const SPARE_LIFETIME: Duration = Duration::from_millis(10);

pub(crate) struct Buffers {
    queue_budget: Budget,
    host_budget: Budget,
    /// Oldest first.
    spares: RefCell<Vec<Spare>>,
}

struct Spare {
    bytes: Vec<u8>,
    host_share: Reservation,
    since: Instant,
}

/// Its contents start out as zeroes or as an earlier request of the same queue.
pub(crate) struct Buffer<'a> {
    bytes: Vec<u8>,
    length: usize,
    home: &'a Buffers,
    host_share: Option<Reservation>,
    _queue_share: Reservation,
}

impl Buffers {
    pub fn new(host_budget: Budget) -> Self {
        Self { queue_budget: Budget::new(QUEUE_BYTES_MAX), host_budget, spares: RefCell::default() }
    }

    /// A request must drop one buffer before it asks for the next, or it could wait for itself.
    pub async fn get(&self, length: usize) -> Buffer<'_> {
        let _queue_share = self.queue_budget.reserve(length).await;
        let spare = (length >= SPARE_BYTES_MIN).then(|| self.spares.borrow_mut().pop()).flatten();
        let (host_share, bytes) = match spare.filter(|spare| spare.bytes.len() >= length) {
            Some(spare) => (spare.host_share, spare.bytes),
            None => (self.host_budget.reserve(length).await, vec![0; length]),
        };
        Buffer { bytes, length, home: self, host_share: Some(host_share), _queue_share }
    }

    /// Frees spares that have gone unused. Others may be waiting for their share of the budget, so
    /// sleep no longer than the time returned before calling this again.
    pub fn expire_spares(&self) -> Option<Duration> {
        let mut spares = self.spares.borrow_mut();
        spares.retain(|spare| spare.since.elapsed() < SPARE_LIFETIME);
        spares.first().map(|oldest| SPARE_LIFETIME.saturating_sub(oldest.since.elapsed()))
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // Giving the share back and asking again puts those who wait for it ahead of a spare.
        self.host_share = None;
        if self.bytes.len() >= SPARE_BYTES_MIN
            && let Some(host_share) = self.home.host_budget.try_reserve(self.bytes.len())
        {
            let bytes = std::mem::take(&mut self.bytes);
            self.home.spares.borrow_mut().push(Spare { bytes, host_share, since: Instant::now() });
        }
    }
}

impl Deref for Buffer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl DerefMut for Buffer<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.length]
    }
}
