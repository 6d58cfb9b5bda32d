//! The limit on a family's space.
//!
//! Only a walk over its trees tells what a family holds, as a write may replace data or add to it.
//! So each count grants a part of the room that it found, writers use that up byte for byte, and then
//! wait for the next count. A write is refused only on the strength of a count that began after it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{Account, QuotaError};
use crate::context::Context;
use crate::tables::{PinId, SnapshotId, VolumeId};
use crate::{HostId, VolumeError};

/// A family can pass its limit by this much, beside the writes that are in flight.
const GRANT_BYTES_MIN: u64 = 1 << 20;
/// In a cluster each host that writes to a family has a grant of its own.
const CLUSTER_GRANT_BYTES_MAX: u64 = 1 << 30;
const REST_MIN: Duration = Duration::from_millis(10);
/// Room that is shown to a user, and is scarce, rests on a count that is no older than this.
const SHOWN_AGE_MAX: Duration = Duration::from_secs(1);
/// A count may find that what it was walking has been replaced and reclaimed.
const ATTEMPTS_MAX: usize = 4;

#[derive(Default)]
pub(super) struct Space {
    /// Only while there is a limit.
    written_bytes: AtomicU64,
    count: Mutex<Option<Count>>,
    counts_begun: AtomicU64,
    counter: tokio::sync::Mutex<Counter>,
    /// A long reader keeps old data alive, as a checkpoint does.
    pins: Mutex<BTreeMap<PinId, SnapshotId>>,
}

#[derive(Clone, Copy)]
struct Count {
    serial: u64,
    began: Instant,
    bytes: u64,
    /// What had been written when it began.
    written_bytes: u64,
}

#[derive(Default)]
struct Counter {
    /// A family that keeps asking has the counter for a third of the time.
    rests_until: Option<Instant>,
    /// The last walk, and what it found.
    walked: (BTreeSet<SnapshotId>, u64),
}

impl Space {
    pub fn forget_count(&self) {
        *self.count.lock() = None;
    }
}

impl Account {
    pub(crate) fn note_written(&self, bytes: u64) {
        if self.is_limited() {
            self.space.written_bytes.fetch_add(bytes, Ordering::Relaxed);
        }
    }

    pub(crate) fn note_pin(&self, id: PinId, snapshot: SnapshotId) {
        self.space.pins.lock().insert(id, snapshot);
    }

    pub(crate) fn forget_pin(&self, id: PinId) {
        self.space.pins.lock().remove(&id);
    }

    /// The room that the last count found, and what has been written since.
    fn last_count(&self, limit_bytes: u64) -> (u64, u64) {
        let Some(count) = *self.space.count.lock() else { return (0, 0) };
        let written_bytes = self.space.written_bytes.load(Ordering::Relaxed);
        (limit_bytes.saturating_sub(count.bytes), written_bytes.saturating_sub(count.written_bytes))
    }

    fn space_limit(&self) -> Option<u64> {
        self.is_limited().then(|| self.quota().space_bytes)?
    }

    /// At least this much is left. `None` if there is no limit.
    pub(crate) fn room_bytes(&self) -> Option<u64> {
        let (room_bytes, written_bytes) = self.last_count(self.space_limit()?);
        Some(room_bytes.saturating_sub(written_bytes))
    }
}

impl Context {
    /// Fails if the family is full. The caller must not have the log's turn.
    pub async fn require_room(self: &Arc<Self>, account: &Arc<Account>) -> Result<(), VolumeError> {
        let Some(limit_bytes) = account.space_limit() else { return Ok(()) };
        let (room_bytes, written_bytes) = account.last_count(limit_bytes);
        let most = if self.hosts.me() == HostId::SOLE { u64::MAX } else { CLUSTER_GRANT_BYTES_MAX };
        let is_granted =
            room_bytes > 0 && written_bytes < (room_bytes / 2).clamp(GRANT_BYTES_MIN, most);
        if is_granted || self.count_space(account).await? < limit_bytes {
            return Ok(());
        }
        Err(QuotaError::Space(limit_bytes).into())
    }

    /// The room to show to a user. Only a count finds what was freed, and one who is shown no room
    /// makes no write that would cause a count.
    pub async fn shown_room_bytes(self: &Arc<Self>, account: &Arc<Account>) -> Option<u64> {
        let is_scarce = account.room_bytes()? <= account.space_limit()? / 2;
        let count = *account.space.count.lock();
        if is_scarce && count.is_none_or(|count| count.began.elapsed() > SHOWN_AGE_MAX) {
            // If it fails, the last one stands.
            _ = self.count_space(account).await;
        }
        account.room_bytes()
    }

    /// What the family holds, by a count that begins after this call. Callers share one.
    pub async fn count_space(self: &Arc<Self>, account: &Arc<Account>) -> Result<u64, VolumeError> {
        let (context, account) = (self.clone(), account.clone());
        let stale = account.space.counts_begun.load(Ordering::Relaxed);
        self.runtime().complete(async move { context.count_in_turn(&account, stale).await }).await
    }

    async fn count_in_turn(
        self: &Arc<Self>,
        account: &Account,
        stale: u64,
    ) -> Result<u64, VolumeError> {
        let space = &account.space;
        let mut counter = space.counter.lock().await;
        if let Some(count) = space.count.lock().filter(|count| count.serial > stale) {
            return Ok(count.bytes);
        }
        if let Some(rested) = counter.rests_until {
            sleep_until(rested).await;
        }
        let serial = space.counts_begun.fetch_add(1, Ordering::Relaxed) + 1;
        let (began, written_bytes) = (Instant::now(), space.written_bytes.load(Ordering::Relaxed));
        let mut counted = self.walk(account, &mut counter).await;
        for _ in 1..ATTEMPTS_MAX {
            if counted.is_err() {
                counted = self.walk(account, &mut counter).await;
            }
        }
        counter.rests_until = Some(Instant::now() + REST_MIN.max(2 * began.elapsed()));
        let bytes = counted?;
        *space.count.lock() = Some(Count { serial, began, bytes, written_bytes });
        Ok(bytes)
    }

    async fn walk(
        self: &Arc<Self>,
        account: &Account,
        counter: &mut Counter,
    ) -> Result<u64, VolumeError> {
        let members = self.members(VolumeId(account.founder())).await?;
        let mut snapshots = BTreeSet::from_iter(account.space.pins.lock().values().copied());
        let heads = members.iter().map(|(id, base)| self.freeze_member(*id, *base));
        snapshots.extend(try_join_all(Vec::from_iter(heads)).await?);
        snapshots.extend(self.checkpoints_of(&members).await?);
        if snapshots != counter.walked.0 {
            let mut roots = Vec::new();
            for some in Vec::from_iter(snapshots.iter().copied()).chunks(64) {
                let root = async |id| self.fold(&self.snapshots.load(id).await?).await;
                roots.extend(try_join_all(Vec::from_iter(some.iter().copied().map(root))).await?);
            }
            counter.walked = (snapshots, self.forest.footprint(&roots).await?);
        }
        Ok(counter.walked.1)
    }

    /// A snapshot with all that this host has written to the volume.
    async fn freeze_member(
        &self,
        id: VolumeId,
        published: SnapshotId,
    ) -> Result<SnapshotId, VolumeError> {
        let Some(slot) = self.slots.get(&id) else { return Ok(published) };
        let head = slot.head.lock().await.upgrade();
        match head.filter(|head| head.claim.owner.is_some() && head.check().is_ok()) {
            Some(head) => Ok(head.freeze(false).await?.id),
            None => Ok(published),
        }
    }
}
