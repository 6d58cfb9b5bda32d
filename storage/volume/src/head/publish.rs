//! Freezing the delta into a snapshot, and telling the catalog.
//!
//! A transaction can fail with an unknown outcome. The head then reads its record again before the
//! next one, and keeps the frozen delta until it knows that the catalog has it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use coppice_catalog::Transaction;
use coppice_log::{LogError, LogPosition, Release};

use super::Head;
use crate::VolumeError;
use crate::backlog::Tail;
use crate::snapshot::Snapshot;
use crate::tables::{CLAIMS, SnapshotId, State, VOLUMES, VolumeRecord};

pub(super) struct Control {
    record: VolumeRecord,
    /// Whether the catalog may have another record than this.
    in_doubt: bool,
    unpublished: Option<Cut>,
}

/// The state of a volume at one position of its log.
#[derive(Clone)]
struct Cut {
    snapshot: Arc<Snapshot>,
    position: LogPosition,
    release: Release,
}

impl Control {
    pub fn new(record: VolumeRecord) -> Self {
        Self { record, in_doubt: false, unpublished: None }
    }

    pub fn has_unpublished(&self) -> bool {
        self.unpublished.is_some()
    }
}

impl Head {
    pub async fn record(&self) -> Result<VolumeRecord, VolumeError> {
        let mut control = self.control.lock().await;
        self.resolve_doubt(&mut control).await?;
        Ok(control.record.clone())
    }

    /// Makes a snapshot that holds every completed write, and commits `hold` along with it.
    /// `None` if a condition of `hold` fails.
    pub async fn capture(
        &self,
        hold: impl Fn(State) -> Transaction,
    ) -> Result<Option<State>, VolumeError> {
        let mut control = self.control.lock().await;
        self.cut(&mut control, false).await?;
        let held = self.publish(&mut control, hold).await?;
        Ok(held.then_some(control.record.base))
    }

    /// Publishes every completed write as a snapshot. With `close`, also ends the log's segments.
    pub async fn freeze(&self, close: bool) -> Result<Arc<Snapshot>, VolumeError> {
        let mut control = self.control.lock().await;
        self.freeze_locked(&mut control, close).await?;
        Ok(self.base())
    }

    pub(super) async fn freeze_locked(
        &self,
        control: &mut Control,
        close: bool,
    ) -> Result<(), VolumeError> {
        self.cut(control, close).await?;
        self.publish_cut(control).await
    }

    /// Changes the volume's record, apart from its snapshot and log position.
    pub async fn update(&self, change: impl Fn(&mut VolumeRecord)) -> Result<(), VolumeError> {
        let mut control = self.control.lock().await;
        let changed = |record: &VolumeRecord| {
            let mut record = record.clone();
            change(&mut record);
            (record, Transaction::default())
        };
        self.commit(&mut control, changed).await.map(drop)
    }

    /// Swaps the delta for an empty one, in constant time unless folding has fallen behind.
    async fn cut(&self, control: &mut Control, close: bool) -> Result<(), VolumeError> {
        self.check()?;
        self.publish_cut(control).await?;
        if self.tail_bytes() == 0 && !(close && self.log.turn().await.is_open()) {
            return Ok(());
        }
        let below = self.base().stack();
        let is_behind = below.layers.len() >= self.context.limits.pending_depth_max
            || below.tail_bytes() >= 2 * self.tail_bytes_due();
        drop(below);
        if is_behind && self.tail_bytes() > 0 {
            self.fold_base().await?;
        }
        let id = SnapshotId(self.context.catalog().new_id().await?);
        // The turn is held across the swap, so that the snapshot ends where the closed log does.
        let (_turn, closed) = if close {
            let mut turn = self.log.turn().await;
            let release = turn.close().await;
            (Some(turn), Some(release))
        } else {
            (None, None)
        };

        let mut live = self.live.write();
        let position = live.positions.end;
        if live.tail.bytes() > 0 {
            let tail = std::mem::replace(&mut live.tail, Tail::new(&self.context.backlog));
            let spans = self.log.spans(std::mem::replace(&mut live.positions, position..position));
            live.base = self.context.snapshots.freeze(id, live.base.clone(), tail, spans);
        }
        let release = closed.unwrap_or(Release::before(position));
        control.unpublished = Some(Cut { snapshot: live.base.clone(), position, release });
        drop(live);
        self.set_tail_bytes_due();
        Ok(())
    }

    pub(super) fn set_tail_bytes_due(&self) {
        let data_bytes = self.base().stack().root.map_or(0, |root| root.data_bytes());
        let bounds = &self.context.limits.tail_bytes;
        let due = (data_bytes / 8).clamp(*bounds.start(), *bounds.end());
        self.tail_bytes_due.store(due, Ordering::Relaxed);
    }

    async fn publish_cut(&self, control: &mut Control) -> Result<(), VolumeError> {
        if control.has_unpublished() && !self.publish(control, |_| Transaction::default()).await? {
            return Err(LogError::Fenced.into());
        }
        Ok(())
    }

    /// Commits the unpublished cut, if there is one, together with `hold`.
    async fn publish(
        &self,
        control: &mut Control,
        hold: impl Fn(State) -> Transaction,
    ) -> Result<bool, VolumeError> {
        let Some(cut) = control.unpublished.clone() else {
            return self.commit(control, |record| (record.clone(), hold(record.base))).await;
        };
        self.log.barrier().await?;
        let release = self.log.prepare_release(cut.release).await?;
        let with_cut = |old: &VolumeRecord| {
            let mut record = VolumeRecord { log_start: cut.position, ..old.clone() };
            record.base.snapshot = cut.snapshot.id;
            let mut transaction = release.clone().and(hold(record.base));
            if let Some((_, layer)) = cut.snapshot.stack().layers.first()
                && old.base.snapshot != cut.snapshot.id
            {
                transaction = transaction.and(layer.record.publish_pending(cut.snapshot.id));
            }
            (record, transaction)
        };
        let applied = self.commit(control, with_cut).await?;
        if applied {
            control.unpublished = None;
            self.log.released(cut.release);
            self.context.fold_later(cut.snapshot);
        }
        Ok(applied)
    }

    /// Replaces the volume's record, under the fence. False if another condition fails.
    async fn commit(
        &self,
        control: &mut Control,
        next: impl Fn(&VolumeRecord) -> (VolumeRecord, Transaction),
    ) -> Result<bool, VolumeError> {
        self.resolve_doubt(control).await?;
        loop {
            let old = control.record.clone();
            let (record, transaction) = next(&old);
            let fenced = CLAIMS.require(&self.id, &self.claim).and(transaction);
            control.in_doubt = true;
            let replace = VOLUMES.replace(&self.id, &old, &record);
            if self.context.catalog().commit(fenced.and(replace)).await? {
                self.adopt(control, record);
                return Ok(true);
            }
            self.resolve_doubt(control).await?;
            if control.record == old {
                return Ok(false);
            }
        }
    }

    async fn resolve_doubt(&self, control: &mut Control) -> Result<(), VolumeError> {
        if control.in_doubt {
            let record = self.context.catalog().get(&VOLUMES, &self.id).await?;
            // Asked second: under an unchanged claim nobody else has moved the snapshot or the log.
            self.verify_claim().await?;
            self.adopt(control, record.ok_or(LogError::Fenced)?);
        }
        Ok(())
    }

    fn adopt(&self, control: &mut Control, record: VolumeRecord) {
        self.size_bytes.store(record.base.shape.size_bytes(), Ordering::Relaxed);
        (control.record, control.in_doubt) = (record, false);
    }
}
