//! The commands on volumes and checkpoints.
//!
//! One that loses a race with another host fails as fenced, having changed nothing, and can be run
//! again. Each must be run to its end: one that is dropped gives up its lock while its transaction may
//! still be on the way.

mod attach;
mod describe;
mod history;
mod images;
mod lifecycle;
mod overlay;
mod pages;
mod pin;
mod serve;
mod upkeep;

use std::sync::{Arc, Weak};

use coppice_catalog::{Catalog, Transaction};
use coppice_log::{LogError, Segments, ZoneSet};
use futures::future::try_join;
use tokio::sync::OwnedMutexGuard;

use crate::context::Context;
use crate::head::{Head, Purpose, Slot};
use crate::tables::{CHECKPOINTS, CheckpointRecord, HOLDS, NAMES, State, VOLUMES, VolumeId};
use crate::{Forest, Hosts, Label, Reference, VolumeError, VolumeLimits, VolumeName};
pub use attach::Attachment;
pub use describe::Description;
pub use images::ImageId;
pub use lifecycle::{SIZE_BYTES_MAX, Staged};
pub use overlay::Import;
pub use pages::ListPlace;
pub use pin::{Changes, PinTicket, Pinned};
pub use serve::Served;
pub use upkeep::Unsettled;

#[derive(Clone)]
pub struct Volumes {
    context: Arc<Context>,
    /// The one volume that names may lead to: that of the token which asks.
    confinement: Option<VolumeId>,
    /// Of the volumes that it makes, other than branches.
    zones: ZoneSet,
}

/// The sole right to run a command on one volume.
struct Locked {
    slot: Arc<Slot>,
    head: OwnedMutexGuard<Weak<Head>>,
}

impl Volumes {
    pub async fn open(
        segments: Segments,
        hosts: Arc<dyn Hosts>,
        limits: VolumeLimits,
    ) -> Result<Self, VolumeError> {
        let context = Arc::new(Context::new(segments, hosts, limits));
        let volumes = Self { context, confinement: None, zones: ZoneSet::default() };
        volumes.drop_temporaries(true).await?;
        Ok(volumes)
    }

    pub fn confined_to(&self, confinement: Option<VolumeId>) -> Self {
        Self { confinement, ..self.clone() }
    }

    pub fn held_to(&self, zones: ZoneSet) -> Self {
        Self { zones, ..self.clone() }
    }

    async fn zones_of(&self, id: VolumeId) -> Result<Option<ZoneSet>, VolumeError> {
        Ok(self.catalog().get(&VOLUMES, &id).await?.map(|record| record.zones))
    }

    pub fn segments(&self) -> &Segments {
        &self.context.segments
    }

    pub fn hosts(&self) -> &dyn Hosts {
        &*self.context.hosts
    }

    pub fn forest(&self) -> &Forest {
        &self.context.forest
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    fn catalog(&self) -> &Catalog {
        self.context.catalog()
    }

    pub async fn resolve(&self, name: &VolumeName) -> Result<VolumeId, VolumeError> {
        let id = self.catalog().get(&NAMES, name).await?;
        id.filter(|id| self.confinement.is_none_or(|only| only == *id))
            .ok_or_else(|| VolumeError::NotFound(name.head()))
    }

    async fn lock(&self, id: VolumeId) -> Locked {
        let slot = self.context.slots.get_or_insert(id, || Slot {
            id,
            head: Arc::default(),
            loss: None.into(),
        });
        Locked { head: slot.head.clone().lock_owned().await, slot }
    }

    /// The volume's head, opened if need be. `None` if the volume is gone.
    async fn try_head(
        &self,
        locked: &mut Locked,
        purpose: Purpose,
    ) -> Result<Option<Arc<Head>>, VolumeError> {
        if let Some(old) = locked.head.upgrade() {
            if old.check().is_ok() && (old.claim.owner.is_some() || purpose == Purpose::Command) {
                return Ok(Some(old));
            }
            if let Err(loss @ LogError::SyncFailed(_)) = old.check() {
                *locked.slot.loss.lock() = Some(loss);
            }
            old.retire().await?;
        }
        let head = Head::open(&self.context, locked.slot.clone(), purpose).await?;
        *locked.head = head.as_ref().map_or_else(Weak::new, Arc::downgrade);
        Ok(head)
    }

    async fn lock_head(&self, name: &VolumeName) -> Result<(Locked, Arc<Head>), VolumeError> {
        let mut locked = self.lock(self.resolve(name).await?).await;
        let head = self.try_head(&mut locked, Purpose::Command).await?;
        Ok((locked, head.ok_or_else(|| VolumeError::NotFound(name.head()))?))
    }

    /// Fails if the volume's writer has lost completed writes and has not been detached since, so
    /// that a checkpoint or branch is never quietly short of them.
    async fn refuse_after_loss(&self, source: &Reference) -> Result<(), VolumeError> {
        if source.label.is_some() {
            return Ok(());
        }
        let locked = self.lock(self.resolve(&source.volume).await?).await;
        let stopped = locked.head.upgrade().and_then(|head| head.check().err());
        let failure = stopped.or(locked.slot.loss.lock().clone());
        match failure {
            Some(loss @ LogError::SyncFailed(_)) if self.has_writer(locked.slot.id).await? => {
                Err(loss.into())
            }
            _ => Ok(()),
        }
    }

    /// Goes with each new checkpoint and attachment.
    fn add_hold(&self, id: VolumeId) -> Transaction {
        HOLDS.put(&id, &u64::from_le_bytes(self.context.runtime().random_bytes()))
    }

    /// Holds until the volume gains a checkpoint or attachment.
    async fn no_new_hold(&self, id: VolumeId) -> Result<Transaction, VolumeError> {
        let holds = self.catalog().get(&HOLDS, &id).await?;
        Ok(holds.map_or(HOLDS.require_absent(&id), |holds| HOLDS.require(&id, &holds)))
    }

    /// A checkpoint, and the conditions under which it still exists.
    async fn find_checkpoint(
        &self,
        id: VolumeId,
        name: &VolumeName,
        label: &Label,
    ) -> Result<(CheckpointRecord, Transaction), VolumeError> {
        let key = (id, label.clone());
        let record = self.catalog().get(&CHECKPOINTS, &key).await?;
        let record = record.ok_or_else(|| VolumeError::NotFound(name.at(label)))?;
        let exists = NAMES.require(name, &id).and(CHECKPOINTS.require(&key, &record));
        Ok((record, exists))
    }

    /// Commits `hold`, which makes something new stand on the state of `source`, at a moment when
    /// that state is still alive. `None` if a condition of `hold` fails.
    async fn derive(
        &self,
        source: &Reference,
        hold: impl Fn(VolumeId, State, &ZoneSet) -> Transaction,
    ) -> Result<Option<(VolumeId, State, ZoneSet)>, VolumeError> {
        let Some(label) = &source.label else {
            let (_locked, head) = self.lock_head(&source.volume).await?;
            let zones = head.record().await?.zones;
            let state = head.capture(|state| hold(head.id, state, &zones)).await?;
            return Ok(state.map(|state| (head.id, state, zones)));
        };
        let mut tried = None;
        loop {
            let id = self.resolve(&source.volume).await?;
            let checkpoint = self.find_checkpoint(id, &source.volume, label);
            let ((record, exists), zones) = try_join(checkpoint, self.zones_of(id)).await?;
            let zones = zones.ok_or_else(|| VolumeError::NotFound(source.clone()))?;
            if tried.replace((id, record.clone())) == Some((id, record.clone())) {
                return Ok(None);
            }
            if self.catalog().commit(exists.and(hold(id, record.state, &zones))).await? {
                return Ok(Some((id, record.state, zones)));
            }
        }
    }
}
