//! Attachments: durable claims on a volume or checkpoint by a front end.

use coppice_catalog::Transaction;
use serde::{Deserialize, Serialize};

use super::{Locked, Volumes};
use crate::tables::{ATTACHMENTS, AttachmentRecord, ENDPOINTS, VolumeId};
use crate::{BlockVolume, Reference, VolumeError};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub id: u64,
    pub reference: Reference,
    /// Where the front end serves it. It means nothing to the engine.
    pub endpoint: String,
    pub read_only: bool,
}

impl Attachment {
    fn new(id: u64, record: AttachmentRecord) -> Self {
        let AttachmentRecord { reference, endpoint, read_only, .. } = record;
        Self { id, reference, endpoint, read_only }
    }
}

impl Volumes {
    pub async fn attach(
        &self,
        reference: &Reference,
        endpoint: &str,
        read_only: bool,
    ) -> Result<(Attachment, BlockVolume), VolumeError> {
        let read_only = read_only || reference.label.is_some();
        let volume = self.resolve(&reference.volume).await?;
        let mut locked = self.lock(volume).await;
        if !read_only {
            self.refuse_attached(volume, |other| !other.read_only).await?;
        }
        let (device, continuity) = self.open_device(&mut locked, reference, read_only).await?;
        let (id, endpoint) = (self.catalog().new_id().await?, endpoint.to_owned());
        let record =
            AttachmentRecord { reference: reference.clone(), endpoint, read_only, continuity };
        let insert =
            ATTACHMENTS.put(&(volume, id), &record).and(ENDPOINTS.insert(&record.endpoint, &()));
        if !self.catalog().commit(insert).await? {
            return Err(VolumeError::EndpointTaken(record.endpoint));
        }
        Ok((Attachment::new(id, record), device))
    }

    pub async fn attachments(&self) -> Result<Vec<Attachment>, VolumeError> {
        let records = self.catalog().list(&ATTACHMENTS).await?;
        Ok(records.into_iter().map(|((_, id), record)| Attachment::new(id, record)).collect())
    }

    /// The device of an attachment that an earlier process made, unless writes may be missing from it.
    pub async fn reattach(&self, attachment: &Attachment) -> Result<BlockVolume, VolumeError> {
        let Attachment { id, reference, read_only, .. } = attachment;
        let volume = self.resolve(&reference.volume).await?;
        let mut locked = self.lock(volume).await;
        let record = self.catalog().get(&ATTACHMENTS, &(volume, *id)).await?;
        let record = record.ok_or_else(|| VolumeError::NotFound(reference.clone()))?;
        let (device, continuity) = self.open_device(&mut locked, reference, *read_only).await?;
        if continuity != record.continuity {
            return Err(VolumeError::WritesLost(reference.clone()));
        }
        Ok(device)
    }

    /// Makes the attachment's writes durable and ends it. Its front end must have stopped.
    pub async fn detach(&self, attachment: &Attachment) -> Result<(), VolumeError> {
        let volume = self.resolve(&attachment.reference.volume).await?;
        let locked = self.lock(volume).await;
        let Some(record) = self.catalog().get(&ATTACHMENTS, &(volume, attachment.id)).await? else {
            return Ok(());
        };
        // A head that has stopped has told its clients so, and detaching is the way out.
        if let Some(head) =
            locked.head.upgrade().filter(|head| !record.read_only && head.check().is_ok())
        {
            head.barrier().await?;
            // All is durable, and the head goes on trying by itself.
            _ = head.freeze(true).await;
        }
        let removal: Transaction = ATTACHMENTS.delete(&(volume, attachment.id));
        self.catalog().commit(removal.and(ENDPOINTS.delete(&record.endpoint))).await?;
        Ok(())
    }

    /// The device, and a number that changes whenever it may have lost completed writes.
    async fn open_device(
        &self,
        locked: &mut Locked,
        reference: &Reference,
        read_only: bool,
    ) -> Result<(BlockVolume, u64), VolumeError> {
        let not_found = || VolumeError::NotFound(reference.clone());
        let Some(label) = &reference.label else {
            let head = self.try_head(locked).await?.ok_or_else(not_found)?;
            let continuity = head.record().await?.continuity;
            return Ok((BlockVolume::of_head(head, read_only), continuity));
        };
        let id = locked.slot.id;
        if self.resolve(&reference.volume).await? != id {
            return Err(not_found());
        }
        let (checkpoint, _) = self.find_checkpoint(id, &reference.volume, label).await?;
        let snapshot = self.context.snapshots.load(checkpoint.state.snapshot).await?;
        let size_bytes = checkpoint.state.shape.size_bytes();
        Ok((BlockVolume::frozen(self.context.clone(), snapshot, size_bytes), 0))
    }

    /// Fails if the volume, which must be locked, has an attachment that `conflicts`.
    pub(super) async fn refuse_attached(
        &self,
        volume: VolumeId,
        conflicts: impl Fn(&AttachmentRecord) -> bool,
    ) -> Result<(), VolumeError> {
        let records = self.catalog().list_under(&ATTACHMENTS, &volume).await?;
        match records.into_iter().find(|(_, record)| conflicts(record)) {
            Some((_, AttachmentRecord { reference, endpoint, .. })) => {
                Err(VolumeError::Attached { reference, endpoint })
            }
            None => Ok(()),
        }
    }
}
