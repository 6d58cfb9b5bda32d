//! Making, growing and deleting volumes.

use std::sync::Arc;

use coppice_catalog::Transaction;
use coppice_device::SECTOR_BYTES;
use coppice_log::{LogError, LogPosition, ZoneSet};

use super::{Description, ImageId, Locked, Volumes, describe};
use crate::backing::Backing;
use crate::head::{Head, Purpose};
use crate::tables::{
    CHECKPOINTS, CLAIMS, Claim, HOLDS, NAMES, STAGED, Shape, SnapshotId, State, VOLUMES, VolumeId,
    VolumeRecord,
};
use crate::{BlockVolume, Kind, Origin, Reference, VolumeError, VolumeName};

pub const SIZE_BYTES_MAX: u64 = 256 << 40;

/// Sizes are rounded up to whole sectors.
pub(super) fn block_shape(size_bytes: u64) -> Result<Shape, VolumeError> {
    if !(1..=SIZE_BYTES_MAX).contains(&size_bytes) {
        return Err(VolumeError::BadSize(size_bytes));
    }
    Ok(Shape::Block { size_bytes: size_bytes.next_multiple_of(SECTOR_BYTES) })
}

fn blank(size_bytes: u64) -> Result<State, VolumeError> {
    Ok(State { shape: block_shape(size_bytes)?, snapshot: SnapshotId::EMPTY })
}

/// A volume that is about to exist.
pub(super) struct NewVolume<'a> {
    pub id: VolumeId,
    name: &'a VolumeName,
    created_unix_ms: u64,
    zones: ZoneSet,
}

impl NewVolume<'_> {
    pub fn record(&self, base: State, origin: Option<Origin>) -> VolumeRecord {
        VolumeRecord {
            name: self.name.clone(),
            base,
            log_start: LogPosition::default(),
            continuity: 0,
            restores: 0,
            created_unix_ms: self.created_unix_ms,
            origin,
            zones: self.zones.clone(),
        }
    }

    fn insert_unnamed(&self, record: &VolumeRecord) -> Transaction {
        VOLUMES.insert(&self.id, record).and(CLAIMS.put(&self.id, &Claim::default()))
    }

    pub fn insert(&self, record: &VolumeRecord) -> Transaction {
        self.insert_unnamed(record).and(NAMES.insert(self.name, &self.id))
    }

    pub fn name_taken(&self) -> VolumeError {
        VolumeError::Exists(self.name.head())
    }
}

pub(super) fn remove_volume(id: VolumeId) -> Transaction {
    VOLUMES.delete(&id).and(CLAIMS.delete(&id)).and(HOLDS.delete(&id)).and(STAGED.delete(&id))
}

impl Volumes {
    pub(super) async fn new_volume<'a>(
        &self,
        name: &'a VolumeName,
    ) -> Result<NewVolume<'a>, VolumeError> {
        let id = VolumeId(self.catalog().new_id().await?);
        Ok(NewVolume {
            id,
            name,
            created_unix_ms: self.context.runtime().unix_millis(),
            zones: self.zones.clone(),
        })
    }

    pub async fn create(
        &self,
        name: &VolumeName,
        size_bytes: u64,
    ) -> Result<Description, VolumeError> {
        self.create_from(name, blank(size_bytes)?).await
    }

    pub async fn create_files(&self, name: &VolumeName) -> Result<Description, VolumeError> {
        self.create_from(name, State { shape: Shape::Files, snapshot: SnapshotId::EMPTY }).await
    }

    /// `link` stores, in the same transaction, how the volume of that id reaches its bucket.
    pub async fn create_on_bucket(
        &self,
        name: &VolumeName,
        link: impl FnOnce(VolumeId) -> Transaction,
    ) -> Result<Description, VolumeError> {
        let new = self.new_volume(name).await?;
        let base = State { shape: Shape::Bucket { source: new.id }, snapshot: SnapshotId::EMPTY };
        let record = new.record(base, None);
        if !self.catalog().commit(new.insert(&record).and(link(new.id))).await? {
            return Err(new.name_taken());
        }
        Ok(describe::of_volume(new.id, record))
    }

    async fn create_from(
        &self,
        name: &VolumeName,
        base: State,
    ) -> Result<Description, VolumeError> {
        let new = self.new_volume(name).await?;
        let record = new.record(base, None);
        if !self.catalog().commit(new.insert(&record)).await? {
            return Err(new.name_taken());
        }
        Ok(describe::of_volume(new.id, record))
    }

    /// A volume that nobody sees until it is committed.
    pub async fn stage(&self, name: &VolumeName, size_bytes: u64) -> Result<Staged, VolumeError> {
        self.stage_from(name, blank(size_bytes)?, Transaction::default()).await
    }

    /// `is_alive` holds while `base` can be built on.
    pub(super) async fn stage_from(
        &self,
        name: &VolumeName,
        base: State,
        is_alive: Transaction,
    ) -> Result<Staged, VolumeError> {
        let new = self.new_volume(name).await?;
        let insert = is_alive.and(new.insert_unnamed(&new.record(base, None)));
        let insert =
            insert.and(STAGED.put(&new.id, &self.hosts().me())).and(NAMES.require_absent(name));
        let abandon = Abandon { volumes: self.clone(), id: Some(new.id) };
        if !self.catalog().commit(insert).await? {
            return Err(new.name_taken());
        }
        let head = self
            .try_head(&mut self.lock(new.id).await, Purpose::Serve)
            .await?
            .ok_or(LogError::Fenced)?;
        let backing = Backing::Head { head: head.clone(), read_only: false };
        Ok(Staged { device: BlockVolume::new(self.context.clone(), backing), head, abandon })
    }

    async fn unstage(&self, id: VolumeId) -> Result<(), VolumeError> {
        let locked = self.lock(id).await;
        // A commit whose outcome was unknown may have named the volume, which then stays.
        self.remove(&locked, STAGED.require(&id, &self.hosts().me()).and(remove_volume(id)))
            .await
            .map(drop)
    }

    async fn remove(&self, locked: &Locked, removal: Transaction) -> Result<bool, VolumeError> {
        let removed = self.catalog().commit(removal).await?;
        if let Some(head) = locked.head.upgrade().filter(|_| removed) {
            head.retire().await?;
        }
        Ok(removed)
    }

    pub async fn resize(
        &self,
        name: &VolumeName,
        size_bytes: u64,
    ) -> Result<Description, VolumeError> {
        let shape = block_shape(size_bytes)?;
        let (_locked, head) = self.lock_head(name).await?;
        let old = head.record().await?.base.shape;
        old.kind().require(Kind::Block, &name.head())?;
        let size_bytes = old.size_bytes();
        if shape.size_bytes() < size_bytes {
            return Err(VolumeError::Shrink { name: name.clone(), size_bytes });
        }
        head.update(|record| record.base.shape = record.base.shape.max(shape)).await?;
        Ok(describe::of_volume(head.id, head.record().await?))
    }

    /// Fails if the volume is attached. Otherwise holds until it may have been written, on any host.
    pub async fn while_unattached(&self, id: VolumeId) -> Result<Transaction, VolumeError> {
        // Read first, so that an attachment is either found or breaks the condition.
        let condition = self.no_new_hold(id).await?;
        _ = self.displace_attachments(id, |attached| attached.reference.label.is_none()).await?;
        Ok(condition)
    }

    /// Reads none of the data, so it works on a damaged volume too.
    pub async fn delete(
        &self,
        reference: &Reference,
        with_checkpoints: bool,
    ) -> Result<(), VolumeError> {
        self.delete_if(reference, with_checkpoints, Transaction::default()).await
    }

    /// Fails as fenced unless `proviso` holds at the commit.
    pub async fn delete_if(
        &self,
        reference: &Reference,
        with_checkpoints: bool,
        proviso: Transaction,
    ) -> Result<(), VolumeError> {
        let name = &reference.volume;
        let id = self.resolve(name).await?;
        let locked = self.lock(id).await;
        let mut delete = proviso.and(self.no_new_hold(id).await?);
        if let Some(label) = &reference.label {
            let (_, exists) = self.find_checkpoint(id, name, label).await?;
            let displace =
                self.displace_attachments(id, |attached| attached.reference == *reference).await?;
            delete = delete.and(exists).and(displace).and(CHECKPOINTS.delete(&(id, label.clone())));
            return if self.catalog().commit(delete).await? {
                Ok(())
            } else {
                Err(LogError::Fenced.into())
            };
        }
        let claim =
            self.context.available_claim(id).await?.ok_or(VolumeError::NotFound(name.head()))?;
        delete = delete
            .and(CLAIMS.require(&id, &claim))
            .and(self.displace_attachments(id, |_| true).await?);
        if !with_checkpoints && self.has_named_checkpoints(id).await? {
            return Err(VolumeError::HasCheckpoints(name.clone()));
        }
        let removed = self
            .remove(&locked, delete.and(NAMES.remove(name, &id)).and(remove_volume(id)))
            .await?;
        if removed { Ok(()) } else { Err(LogError::Fenced.into()) }
    }
}

/// A volume that is being filled. Dropping it discards it.
pub struct Staged {
    device: BlockVolume,
    pub(super) head: Arc<Head>,
    abandon: Abandon,
}

struct Abandon {
    volumes: Volumes,
    id: Option<VolumeId>,
}

impl Drop for Abandon {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let volumes = self.volumes.clone();
            self.volumes.clean_up(move || {
                let volumes = volumes.clone();
                async move { volumes.unstage(id).await }
            });
        }
    }
}

impl Staged {
    pub fn device(&self) -> &BlockVolume {
        &self.device
    }

    /// Makes the volume durable and gives it its name.
    pub async fn commit(self) -> Result<Description, VolumeError> {
        self.commit_as(None).await
    }

    /// The same, for a volume that may hold a container image.
    pub(super) async fn commit_as(
        mut self,
        image: Option<&ImageId>,
    ) -> Result<Description, VolumeError> {
        let (volumes, id) = (&self.abandon.volumes, self.head.id);
        // Upkeep would otherwise find the head retired, and take the claim for a new one.
        let _locked = volumes.lock(id).await;
        self.head.freeze(true).await?;
        let record = self.head.record().await?;
        let claim = self.head.claim;
        self.head.retire().await?;
        let name = NAMES.insert(&record.name, &id).and(STAGED.remove(&id, &volumes.hosts().me()));
        let name =
            name.and(image.iter().map(|image| super::images::mark(image, id, &record)).collect());
        if !volumes
            .catalog()
            .commit(name.and(CLAIMS.replace(&id, &claim, &claim.passed_to(None))))
            .await?
        {
            self.head.verify_claim().await?;
            return Err(VolumeError::Exists(record.name.head()));
        }
        self.abandon.id = None;
        Ok(describe::of_volume(id, record))
    }

    pub async fn abort(mut self) -> Result<(), VolumeError> {
        self.abandon.volumes.unstage(self.head.id).await?;
        self.abandon.id = None;
        Ok(())
    }
}
