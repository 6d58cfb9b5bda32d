//! The memory and the disk space of one set of zones, which may be down or full while all others work.

use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use coppice_runtime::{Budget, Reservation, Runtime};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::SegmentLimits;
use super::space::Allowance;
use crate::store::SegmentStore;
use crate::{LogError, ZoneSet};

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// For zones that answer and still take no writes.
const WAIT_MAX: Duration = Duration::from_secs(10);

pub(super) struct Lanes {
    store: Arc<dyn SegmentStore>,
    reserve_bytes: u64,
    queue: Budget,
    /// Each set of zones may fill a quarter.
    held_queue: Budget,
    lanes: Mutex<BTreeMap<ZoneSet, Arc<Lane>>>,
}

pub(crate) struct Lane {
    store: Arc<dyn SegmentStore>,
    zones: ZoneSet,
    queue: Budget,
    pub allowance: Allowance,
}

impl Lanes {
    pub fn new(store: Arc<dyn SegmentStore>, limits: &SegmentLimits) -> Self {
        Self {
            store,
            reserve_bytes: limits.reserve_bytes,
            queue: Budget::new(limits.queue_bytes),
            held_queue: Budget::new(limits.queue_bytes),
            lanes: Mutex::default(),
        }
    }

    pub fn of(&self, zones: &ZoneSet) -> Arc<Lane> {
        let mut lanes = self.lanes.lock();
        let number = lanes.len() as u64;
        let new = || {
            let queue = match zones.is_anywhere() {
                true => self.queue.clone(),
                false => self.held_queue.for_tenant(Some(number)),
            };
            let allowance = Allowance::new(self.store.clone(), zones.clone(), self.reserve_bytes);
            Arc::new(Lane { store: self.store.clone(), zones: zones.clone(), queue, allowance })
        };
        lanes.entry(zones.clone()).or_insert_with(new).clone()
    }
}

impl Lane {
    pub fn try_enqueue(&self, bytes: usize) -> Option<Reservation> {
        self.queue.try_reserve(bytes)
    }

    /// Waits for room in the queue. Held data gives up when its zones take no writes, since whoever
    /// waits here has locks that work on all volumes needs.
    pub async fn enqueue(
        self: &Arc<Self>,
        runtime: &Runtime,
        bytes: usize,
    ) -> Result<Reservation, LogError> {
        if self.zones.is_anywhere() {
            return Ok(self.queue.reserve(bytes).await);
        }
        // The caller may have no timers.
        runtime.complete(self.clone().wait_for_room(bytes)).await
    }

    async fn wait_for_room(self: Arc<Self>, bytes: usize) -> Result<Reservation, LogError> {
        let (began, mut room) = (Instant::now(), pin!(self.queue.reserve(bytes)));
        while began.elapsed() < WAIT_MAX {
            self.store.check_reachable(&self.zones)?;
            if let Ok(queued) = timeout(CHECK_INTERVAL, &mut room).await {
                return Ok(queued);
            }
        }
        let cause = format!("writes to the zones {} make no progress", self.zones);
        Err(io::Error::new(io::ErrorKind::TimedOut, cause).into())
    }
}
