//! Temporary checkpoints, for long readers.

use std::ops::Range;
use std::sync::Arc;

use coppice_device::{BLOCK_BYTES, BlockDevice};
use coppice_log::LogError;
use coppice_tree::Diff;
use serde::{Deserialize, Serialize};

use super::Volumes;
use crate::backing::Backing;
use crate::forest::Planted;
use crate::keyed::{ItemChanges, KeyedVolume};
use crate::snapshot::Snapshot;
use crate::tables::{PINS, PinId, PinRecord, SnapshotId, State};
use crate::{Account, BlockRun, BlockVolume, HostId, Kind, Reference, VolumeError};

/// A state that stays readable, whatever is written or deleted, until its last clone is dropped.
#[derive(Clone)]
pub struct Pinned {
    kind: Kind,
    device: BlockVolume,
    snapshot: Arc<Snapshot>,
    pin: Arc<Pin>,
}

/// Names a pin that a host is about to hold, to whichever host owns the volume.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PinTicket {
    id: PinId,
    host: HostId,
}

impl PinTicket {
    /// The pin takes this record's place, so one that is placed after it was given up holds nothing.
    fn blank(self) -> PinRecord {
        PinRecord { host: self.host, snapshot: SnapshotId::EMPTY }
    }
}

struct Pin {
    volumes: Volumes,
    id: PinId,
    account: Arc<Account>,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.account.forget_pin(self.id);
        let (catalog, id) = (self.volumes.catalog().clone(), self.id);
        self.volumes.clean_up(move || {
            let catalog = catalog.clone();
            async move { Ok(catalog.commit(PINS.delete(&id)).await.map(drop)?) }
        });
    }
}

impl Volumes {
    /// `place` has [`Self::place_pin`] run on the right host.
    pub async fn pin<E: From<VolumeError>, F: Future<Output = Result<State, E>>>(
        &self,
        place: impl FnOnce(PinTicket) -> F,
    ) -> Result<Pinned, E> {
        self.pin_for(Arc::default(), place).await
    }

    /// The same for a reader whose reads, and what it keeps alive, count against a quota.
    pub async fn pin_for<E: From<VolumeError>, F: Future<Output = Result<State, E>>>(
        &self,
        account: Arc<Account>,
        place: impl FnOnce(PinTicket) -> F,
    ) -> Result<Pinned, E> {
        let id = PinId(self.catalog().new_id().await.map_err(VolumeError::from)?);
        let pin = Arc::new(Pin { volumes: self.clone(), id, account: account.clone() });
        let ticket = PinTicket { id, host: self.hosts().me() };
        self.catalog().commit(PINS.put(&id, &ticket.blank())).await.map_err(VolumeError::from)?;
        let state = place(ticket).await?;
        account.note_pin(id, state.snapshot);
        let snapshot = self.context.snapshots.load(state.snapshot).await?;
        let size_bytes = state.shape.size_bytes();
        let device = BlockVolume::new(
            self.context.clone(),
            Backing::Frozen { snapshot: snapshot.clone(), size_bytes },
        )
        .charged_to(account);
        Ok(Pinned { kind: state.shape.kind(), device, snapshot, pin })
    }

    pub async fn place_pin(
        &self,
        reference: &Reference,
        ticket: PinTicket,
    ) -> Result<State, VolumeError> {
        let blank = ticket.blank();
        let hold = |_, State { snapshot, .. }, _: &_| {
            PINS.replace(&ticket.id, &blank, &PinRecord { snapshot, ..blank })
        };
        Ok(self.derive(reference, hold).await?.ok_or(LogError::Fenced)?.1)
    }
}

impl Pinned {
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Readable while this pin lasts.
    pub fn keyed(&self) -> KeyedVolume {
        let backing = Backing::Frozen { snapshot: self.snapshot.clone(), size_bytes: 0 };
        KeyedVolume::new(self.pin.volumes.context.clone(), backing, self.pin.account.clone())
    }

    /// Valid while both pins last.
    pub async fn item_changes_to(&self, other: &Self) -> Result<ItemChanges, VolumeError> {
        Ok(ItemChanges::new(self.pin.volumes.context.clone(), self.diff_to(other).await?))
    }

    async fn diff_to<E: Planted>(&self, other: &Self) -> Result<Diff<E>, VolumeError> {
        let context = &self.pin.volumes.context;
        let roots = [context.fold(&self.snapshot).await?, context.fold(&other.snapshot).await?];
        Ok(Diff::new(roots.map(|root| E::root(&root).cloned())))
    }

    pub fn device(&self) -> &BlockVolume {
        &self.device
    }

    pub fn changes_to(&self, other: &Self) -> Changes {
        Changes { sides: [self.clone(), other.clone()], diff: None, gathered: None }
    }
}

/// The byte ranges that were written or cleared between two states, in order and none adjacent.
pub struct Changes {
    sides: [Pinned; 2],
    diff: Option<Diff<BlockRun>>,
    gathered: Option<Range<u64>>,
}

impl Changes {
    pub async fn next(&mut self) -> Result<Option<Range<u64>>, VolumeError> {
        let [from, to] = &self.sides;
        let context = &from.pin.volumes.context;
        let diff = match &mut self.diff {
            Some(diff) => diff,
            unstarted => unstarted.insert(from.diff_to(to).await?),
        };
        let blocks = loop {
            match (diff.next(&context.forest.blocks).await?, &mut self.gathered) {
                (Some(next), Some(gathered)) if gathered.end == next.start => {
                    gathered.end = next.end
                }
                (Some(next), None) => self.gathered = Some(next),
                (next, _) => break std::mem::replace(&mut self.gathered, next),
            }
        };
        let size_bytes = from.device.size_bytes().max(to.device.size_bytes());
        Ok(blocks
            .filter(|blocks| blocks.start * BLOCK_BYTES < size_bytes)
            .map(|blocks| blocks.start * BLOCK_BYTES..size_bytes.min(blocks.end * BLOCK_BYTES)))
    }
}
