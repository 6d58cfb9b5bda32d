//! All the segments of an installation: making, sealing, reading, compacting and deleting them.

mod compact;
mod kept;
mod open;
mod read;
mod space;
mod verify;

use std::collections::BTreeSet;
use std::sync::Arc;

use coppice_catalog::{Catalog, Transaction};
use coppice_disk::{Appender, Disk, FileId};
use coppice_runtime::{Budget, Cache, Runtime};
use parking_lot::Mutex;

use crate::crypto::SegmentKey;
use crate::{
    KeyId, LogError, MasterKey, Placement, SEGMENTS, SegmentId, SegmentRecord, SegmentState,
};
pub use kept::KeptRanges;
use open::OpenSegment;
use space::Allowance;
pub use space::Priority;

#[derive(Clone, Copy, Debug)]
pub struct SegmentLimits {
    /// A segment is sealed rather than grow past this, unless one record is larger.
    pub segment_bytes: u32,
    /// Disk space that users' writes leave to folding, cleaning and the catalog.
    pub reserve_bytes: u64,
    /// Memory for records on their way to the disk.
    pub queue_bytes: u64,
    /// Memory for segments that are open for reading. It bounds their descriptors too.
    pub open_bytes: u64,
}

#[derive(Clone)]
pub struct Segments(Arc<Shared>);

struct Shared {
    runtime: Runtime,
    disk: Arc<dyn Disk>,
    catalog: Catalog,
    master_key: MasterKey,
    limits: SegmentLimits,
    queue: Budget,
    allowance: Allowance,
    open: Cache<SegmentId, OpenSegment>,
    /// Files that exist before the catalog names them.
    unlisted: Mutex<BTreeSet<FileId>>,
}

/// A segment that has just been made, with the only means to write it.
pub(crate) struct NewSegment {
    pub key: SegmentKey,
    pub master_key: KeyId,
    pub appender: Arc<dyn Appender>,
}

/// Keeps [`Segments::remove_strays`] away from a new file.
struct Unlisted<'a> {
    segments: &'a Shared,
    file: FileId,
}

impl Drop for Unlisted<'_> {
    fn drop(&mut self) {
        self.segments.unlisted.lock().remove(&self.file);
    }
}

impl Segments {
    pub fn new(
        runtime: Runtime,
        disk: Arc<dyn Disk>,
        catalog: Catalog,
        master_key: MasterKey,
        limits: SegmentLimits,
    ) -> Self {
        Self(Arc::new(Shared {
            allowance: Allowance::new(disk.clone(), limits.reserve_bytes),
            queue: Budget::new(limits.queue_bytes),
            open: coppice_runtime::cache(limits.open_bytes, 4 * open::DESCRIPTOR_WEIGHT_BYTES),
            unlisted: Mutex::default(),
            runtime,
            disk,
            catalog,
            master_key,
            limits,
        }))
    }

    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    pub fn catalog(&self) -> &Catalog {
        &self.0.catalog
    }

    pub fn limits(&self) -> &SegmentLimits {
        &self.0.limits
    }

    pub(crate) fn disk(&self) -> &dyn Disk {
        &*self.0.disk
    }

    pub(crate) fn queue(&self) -> &Budget {
        &self.0.queue
    }

    pub(crate) fn allowance(&self) -> &Allowance {
        &self.0.allowance
    }

    /// Whether users' writes are being refused for want of space, or are about to be.
    pub fn is_short_of_space(&self) -> bool {
        self.0.allowance.is_short()
    }

    pub(crate) async fn record(&self, segment: SegmentId) -> Result<SegmentRecord, LogError> {
        self.catalog().get(&SEGMENTS, &segment).await?.ok_or(LogError::Gone(segment))
    }

    async fn create_file(&self) -> Result<(Unlisted<'_>, Arc<dyn Appender>), LogError> {
        let file = self.catalog().new_id().await?;
        self.0.unlisted.lock().insert(file);
        let unlisted = Unlisted { segments: &self.0, file };
        Ok((unlisted, self.disk().create(file).await?))
    }

    /// Makes a segment. `protect` lists it in a log in the same transaction, under the writer's fence.
    pub(crate) async fn create(
        &self,
        protect: impl FnOnce(SegmentId) -> Transaction,
    ) -> Result<NewSegment, LogError> {
        let (unlisted, appender) = self.create_file().await?;
        let segment = SegmentId(unlisted.file);
        let record = SegmentRecord {
            master_key: self.0.master_key.id(),
            salt: self.runtime().random_bytes(),
            placement: Placement::Local(unlisted.file),
            state: SegmentState::Open,
        };
        if !self.catalog().commit(SEGMENTS.put(&segment, &record).and(protect(segment))).await? {
            return Err(LogError::Fenced);
        }
        let key = self.0.master_key.segment_key(segment, record.salt);
        Ok(NewSegment { key, master_key: record.master_key, appender })
    }

    /// Fixes the length of a segment that is durable up to there.
    pub(crate) async fn seal(&self, segment: SegmentId, length: u32) -> Result<(), LogError> {
        let record = self.record(segment).await?;
        if record.state != (SegmentState::Sealed { length }) {
            let open = record.state == SegmentState::Open;
            if !open || !self.catalog().commit(record.seal(segment, length)).await? {
                return Err(LogError::Fenced);
            }
        }
        self.trim(segment, &record, length).await;
        Ok(())
    }

    /// Frees what lies past the length at which a segment has been sealed.
    pub(crate) async fn trim(&self, segment: SegmentId, record: &SegmentRecord, length: u32) {
        if let Err(error) = self.disk().truncate(record.file(), length.into()).await {
            tracing::warn!(segment = segment.0, %error, "could not free a segment's prewritten space");
        }
    }

    /// Seals an open segment that no log lists. Only its synced part can be in use.
    pub async fn seal_abandoned(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Result<(), LogError> {
        let length = self.disk().settle(record.file()).await?;
        self.seal(segment, u32::try_from(length).unwrap_or(u32::MAX)).await
    }

    /// Deletes segments that nothing reaches, unless one of them has changed since it was seen.
    pub async fn delete(&self, dead: &[(SegmentId, SegmentRecord)]) -> Result<(), LogError> {
        let removal = dead.iter().map(|(segment, record)| SEGMENTS.remove(segment, record));
        if self.catalog().commit(removal.collect()).await? {
            for (segment, record) in dead {
                self.0.open.remove(segment);
                self.disk().remove(record.file()).await?;
            }
        }
        Ok(())
    }

    /// Removes the files that crashes and failures have left outside the catalog.
    pub async fn remove_strays(&self) -> Result<(), LogError> {
        // In this order: a file is unlisted from before it exists until after the catalog has it.
        let mut strays: BTreeSet<FileId> = self.disk().list().await?.into_iter().collect();
        strays = &strays - &self.0.unlisted.lock();
        for (_, record) in self.catalog().list(&SEGMENTS).await? {
            strays.remove(&record.file());
        }
        for file in strays {
            self.disk().remove(file).await?;
        }
        Ok(())
    }
}
