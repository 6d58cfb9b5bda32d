//! A volume while it is in use: its log, and the delta of that log over a snapshot.

mod open;
mod publish;
mod tend;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use coppice_log::{Appended, Log, LogError, LogPosition, Priority, Turn, Written};
use coppice_tree::Lookup;
use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify};

use crate::VolumeError;
use crate::backlog::{Edits, Tail};
use crate::context::Context;
use crate::forest::Planted;
use crate::snapshot::{Snapshot, Stack};
use crate::tables::{CLAIMS, Claim, VolumeId};
pub(crate) use open::{Purpose, Slot};
use publish::Control;

pub(crate) struct Head {
    pub context: Arc<Context>,
    pub id: VolumeId,
    pub claim: Claim,
    /// Keeps this head findable for as long as it lives.
    _slot: Arc<Slot>,
    log: Log,
    live: RwLock<Live>,
    /// Taken before the log's turn by whoever needs both.
    control: Mutex<Control>,
    size_bytes: AtomicU64,
    /// The length at which the tail is due to be frozen.
    tail_bytes_due: AtomicU64,
    tail_is_due: Notify,
    /// Whether a task runs [`Self::tend`]. Changed only during a turn.
    tended: AtomicBool,
    /// Set when another head may take this one's place.
    retired: AtomicBool,
    /// False once the annex is known to have no seal. Used only during a turn.
    pub may_be_sealed: AtomicBool,
}

struct Live {
    base: Arc<Snapshot>,
    tail: Tail,
    /// The records in `tail`.
    positions: std::ops::Range<LogPosition>,
}

impl Head {
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Ordering::Relaxed)
    }

    pub fn base(&self) -> Arc<Snapshot> {
        self.live.read().base.clone()
    }

    /// Fails once this head's view may differ from what is stored.
    pub fn check(&self) -> Result<(), LogError> {
        self.log.check()?;
        if self.retired.load(Ordering::Relaxed) { Err(LogError::Fenced) } else { Ok(()) }
    }

    /// Asks the catalog whether the volume is still this head's, and stops the head if it is not.
    pub async fn verify_claim(&self) -> Result<(), LogError> {
        if self.context.catalog().get(&CLAIMS, &self.id).await? != Some(self.claim) {
            self.retired.store(true, Ordering::Relaxed);
            return Err(LogError::Fenced);
        }
        Ok(())
    }

    /// Folds all that is frozen. A head that has lost its volume may find it reclaimed.
    pub async fn fold_base(&self) -> Result<(), VolumeError> {
        let folded = self.context.fold(&self.base()).await;
        if folded.is_err() {
            self.verify_claim().await?;
        }
        folded.map(drop)
    }

    /// Consults the newest delta, and returns what lies under it at that same moment.
    pub fn consult<E: Planted>(&self, lookup: &mut Lookup<E>) -> Result<Stack, VolumeError> {
        self.check()?;
        let live = self.live.read();
        lookup.consult(E::delta(&live.tail));
        Ok(live.base.stack())
    }

    pub async fn barrier(&self) -> Result<(), VolumeError> {
        self.log.barrier().await?;
        Ok(self.check()?)
    }

    /// Gives a writer its turn, once waste and the unfolded log are within their bounds.
    pub async fn admit_writer(self: &Arc<Self>) -> Result<Turn<'_>, VolumeError> {
        if self.context.segments.pace().holds_writers() {
            let segments = self.context.segments.clone();
            self.context.runtime().complete(async move { segments.pace().wait().await }).await;
        }
        if self.is_overloaded() {
            let head = self.clone();
            self.context.runtime().complete(async move { head.relieve().await }).await?;
        }
        let turn = self.log.turn().await;
        self.check()?;
        if !self.tended.swap(true, Ordering::Relaxed) {
            self.context.runtime().spawn(self.clone().tend());
        }
        Ok(turn)
    }

    pub fn spare_bytes(&self) -> Result<u64, LogError> {
        self.log.spare_bytes()
    }

    pub fn tail_bytes(&self) -> u64 {
        self.live.read().tail.bytes()
    }

    fn tail_bytes_due(&self) -> u64 {
        self.tail_bytes_due.load(Ordering::Relaxed)
    }

    fn host_is_overloaded(&self) -> bool {
        self.context.backlog.bytes() >= self.context.limits.backlog_bytes_max
    }

    fn is_overloaded(&self) -> bool {
        self.tail_bytes() >= 2 * self.tail_bytes_due() || self.host_is_overloaded()
    }

    /// A writer pays for its own volume's backlog only, so no volume can stall another for good.
    async fn relieve(&self) -> Result<(), VolumeError> {
        let mut control = self.control.lock().await;
        if self.is_overloaded() {
            self.freeze_locked(&mut control, false).await?;
            if self.host_is_overloaded() {
                self.fold_base().await?;
            }
        }
        Ok(())
    }

    pub async fn append(
        self: &Arc<Self>,
        turn: &mut Turn<'_>,
        edits: Edits,
        payload: &[&[u8]],
        priority: Priority,
    ) -> Result<Written, VolumeError> {
        let (description, head) = (edits.encode(), self.clone());
        let apply = move |appended| head.apply(edits, appended);
        Ok(turn.append(&description, payload, priority, apply).await?)
    }

    fn apply(&self, edits: Edits, appended: Appended) {
        let mut live = self.live.write();
        let before = live.tail.bytes();
        live.tail.apply(edits, appended.payload);
        live.positions.end = appended.end;
        if (before + 1..=live.tail.bytes()).contains(&self.tail_bytes_due()) {
            self.tail_is_due.notify_one();
        }
    }

    /// Ends all use of this head, and waits for its last records.
    ///
    /// After a failed sync it tells the catalog, so that no attachment comes back over lost writes.
    pub async fn retire(&self) -> Result<(), VolumeError> {
        let turn = self.log.turn().await;
        self.retired.store(true, Ordering::Relaxed);
        turn.drain().await;
        drop(turn);
        if self.log.check().is_ok() {
            return Ok(());
        }
        match self.update(|record| record.continuity += 1).await {
            Err(VolumeError::Log(LogError::Fenced)) => Ok(()),
            noted => noted,
        }
    }
}
