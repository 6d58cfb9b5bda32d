use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::store::SegmentStore;
use crate::{LogError, ZoneSet};

/// How much may be written before the disk is asked again how full it is.
const GRANT_BYTES_MAX: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Leaves the reserve alone.
    Data,
    /// Work that leads to space being freed. It leaves only the catalog's share of the reserve.
    Upkeep,
}

/// Refuses writes before the disk does, so that a full disk can still delete and clean.
pub(crate) struct Allowance {
    store: Arc<dyn SegmentStore>,
    zones: ZoneSet,
    reserve_bytes: u64,
    granted_bytes: AtomicU64,
}

impl Allowance {
    pub fn new(store: Arc<dyn SegmentStore>, zones: ZoneSet, reserve_bytes: u64) -> Self {
        Self { store, zones, reserve_bytes, granted_bytes: AtomicU64::new(0) }
    }

    pub fn take(&self, bytes: u64, priority: Priority) -> Result<(), LogError> {
        let spend = |granted: u64| granted.checked_sub(bytes);
        if self.granted_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok() {
            return Ok(());
        }
        let left = self.store.space(&self.zones)?.available_bytes.saturating_sub(bytes);
        let spare = left.saturating_sub(self.reserve_bytes);
        self.granted_bytes.store((spare / 2).min(GRANT_BYTES_MAX), Ordering::Relaxed);
        let floor = match priority {
            Priority::Data => self.reserve_bytes,
            Priority::Upkeep => self.reserve_bytes / 8,
        };
        if left > floor { Ok(()) } else { Err(LogError::NoSpace) }
    }

    /// Forgets what was granted, as the disk has just refused a write.
    pub fn revoke(&self) {
        self.granted_bytes.store(0, Ordering::Relaxed);
    }

    /// What writers of data may still use.
    pub fn spare_bytes(&self) -> Result<u64, LogError> {
        Ok(self.store.space(&self.zones)?.available_bytes.saturating_sub(self.reserve_bytes))
    }

    pub fn is_short(&self) -> bool {
        self.store
            .space(&self.zones)
            .is_ok_and(|space| space.available_bytes < 2 * self.reserve_bytes)
    }
}
