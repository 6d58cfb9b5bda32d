//! Attachments: durable claims on a volume or checkpoint by a front end.

use std::sync::Arc;

use coppice_catalog::Transaction;
use coppice_log::LogError;
use serde::{Deserialize, Serialize};

use super::{Locked, Volumes};
use crate::backing::Backing;
use crate::head::Purpose;
use crate::tables::{ATTACHMENTS, AttachmentRecord, CLAIMS, ENDPOINTS, VolumeId};
use crate::{Account, BlockVolume, HostId, Kind, Reference, VolumeError, VolumeName};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub id: u64,
    pub reference: Reference,
    pub host: HostId,
    /// Where the front end serves it. It means nothing to the engine.
    pub endpoint: String,
    pub read_only: bool,
}

impl Attachment {
    pub(super) fn new(id: u64, record: AttachmentRecord) -> Self {
        let AttachmentRecord { reference, host, endpoint, read_only, .. } = record;
        Self { id, reference, host, endpoint, read_only }
    }
}

/// A device, with what an attachment of it depends on.
pub(super) struct Opened {
    pub backing: Backing,
    pub account: Arc<Account>,
    /// Changes whenever the device may have lost completed writes.
    pub continuity: u64,
    /// Changes whenever the reference comes to mean a state that does not follow from the last.
    pub lineage: u64,
    exists: Transaction,
}

fn remove(volume: VolumeId, id: u64, record: &AttachmentRecord) -> Transaction {
    let endpoint = (record.host, record.endpoint.clone());
    ATTACHMENTS.remove(&(volume, id), record).and(ENDPOINTS.delete(&endpoint))
}

impl Volumes {
    pub async fn attach(
        &self,
        reference: &Reference,
        endpoint: &str,
        read_only: bool,
    ) -> Result<(Attachment, BlockVolume), VolumeError> {
        self.describe(reference).await?.kind.require(Kind::Block, reference)?;
        let (attachment, opened) =
            self.attach_kind(reference, Kind::Block, endpoint, read_only).await?;
        Ok((
            attachment,
            BlockVolume::new(self.context.clone(), opened.backing).charged_to(opened.account),
        ))
    }

    pub(super) async fn attach_kind(
        &self,
        reference: &Reference,
        kind: Kind,
        endpoint: &str,
        read_only: bool,
    ) -> Result<(Attachment, Opened), VolumeError> {
        let (host, read_only) = (self.context.hosts.me(), read_only || reference.label.is_some());
        let volume = self.resolve(&reference.volume).await?;
        let mut locked = self.lock(volume).await;
        let endpoint_key = (host, endpoint.to_owned());
        let mut displace = Transaction::default();
        if reference.label.is_none() {
            self.context.available_claim(volume).await?;
            let competes = |other: &AttachmentRecord| {
                other.reference == *reference
                    && (other.host != host || !read_only && !other.read_only)
            };
            displace = self.displace_attachments(volume, competes).await?;
        }
        if self.catalog().get(&ENDPOINTS, &endpoint_key).await?.is_some() {
            return Err(VolumeError::EndpointTaken(endpoint_key.1));
        }
        let opened = self.open_device(&mut locked, reference, kind, read_only).await?;
        let (continuity, exists) = (opened.continuity, opened.exists.clone());
        let (id, reference, endpoint) =
            (self.catalog().new_id().await?, reference.clone(), endpoint.to_owned());
        let record = AttachmentRecord { reference, host, endpoint, read_only, continuity };
        let insert =
            ATTACHMENTS.put(&(volume, id), &record).and(ENDPOINTS.insert(&endpoint_key, &()));
        if !self
            .catalog()
            .commit(exists.and(displace).and(insert).and(self.add_hold(volume)))
            .await?
        {
            return Err(LogError::Fenced.into());
        }
        if !read_only {
            *locked.slot.loss.lock() = None;
        }
        Ok((Attachment::new(id, record), opened))
    }

    /// Those of this host.
    pub async fn attachments(&self) -> Result<Vec<Attachment>, VolumeError> {
        let all = self.all_attachments().await?.into_iter();
        Ok(all.filter(|attachment| attachment.host == self.context.hosts.me()).collect())
    }

    /// Those of every host.
    pub async fn all_attachments(&self) -> Result<Vec<Attachment>, VolumeError> {
        let records = self.catalog().list(&ATTACHMENTS).await?.into_iter();
        Ok(records.map(|((_, id), record)| Attachment::new(id, record)).collect())
    }

    /// Those of a volume and its checkpoints, on every host.
    pub async fn attachments_of(&self, name: &VolumeName) -> Result<Vec<Attachment>, VolumeError> {
        let records = self.catalog().list_under(&ATTACHMENTS, &self.resolve(name).await?).await?;
        Ok(records.into_iter().map(|(id, record)| Attachment::new(id, record)).collect())
    }

    /// The device of an attachment that an earlier process made, unless writes may be missing from it.
    pub async fn reattach(&self, attachment: &Attachment) -> Result<BlockVolume, VolumeError> {
        let (opened, record) = self.reopen(attachment, Kind::Block).await?;
        if opened.continuity != record.continuity {
            return Err(VolumeError::WritesLost(attachment.reference.clone()));
        }
        Ok(BlockVolume::new(self.context.clone(), opened.backing).charged_to(opened.account))
    }

    pub(super) async fn reopen(
        &self,
        attachment: &Attachment,
        kind: Kind,
    ) -> Result<(Opened, AttachmentRecord), VolumeError> {
        let Attachment { id, reference, read_only, .. } = attachment;
        let volume = self.resolve(&reference.volume).await?;
        let mut locked = self.lock(volume).await;
        let key = (volume, *id);
        let recorded = async || {
            let record = self.catalog().get(&ATTACHMENTS, &key).await?;
            record.ok_or_else(|| VolumeError::Displaced(reference.clone()))
        };
        recorded().await?;
        let opened = self.open_device(&mut locked, reference, kind, *read_only).await?;
        // Read after the claim: another host that wrote in between has removed it.
        Ok((opened, recorded().await?))
    }

    /// Makes the attachment's writes durable and ends it. Its front end must have stopped, or its
    /// host be gone.
    pub async fn detach(&self, attachment: &Attachment) -> Result<(), VolumeError> {
        let volume = match self.resolve(&attachment.reference.volume).await {
            Err(VolumeError::NotFound(_)) => return Ok(()),
            resolved => resolved?,
        };
        let mut locked = self.lock(volume).await;
        let Some(record) = self.catalog().get(&ATTACHMENTS, &(volume, attachment.id)).await? else {
            return Ok(());
        };
        let is_of_head = record.reference.label.is_none();
        if record.host != self.context.hosts.me() {
            self.context.require_gone(record.host).await?;
            if is_of_head {
                // It may only be frozen, and must not write on without an attachment.
                self.try_head(&mut locked, Purpose::Command).await?;
            }
        } else if let Some(head) =
            locked.head.upgrade().filter(|head| !record.read_only && head.check().is_ok())
        {
            // A head that has stopped has told its clients so, and detaching is the way out.
            head.barrier().await?;
            // All is durable, and the head goes on trying by itself.
            _ = head.freeze(true).await;
        }
        self.catalog().commit(remove(volume, attachment.id, &record)).await?;
        if is_of_head {
            // A claim that is left behind is given up when another host asks for it.
            _ = self.release_locked(&mut locked).await;
        }
        Ok(())
    }

    pub(super) async fn has_writer(&self, volume: VolumeId) -> Result<bool, VolumeError> {
        let records = self.catalog().list_under(&ATTACHMENTS, &volume).await?;
        Ok(records.iter().any(|(_, record)| !record.read_only))
    }

    /// Gives up this host's claim on a volume, which fails if it is attached.
    pub async fn release(&self, name: &VolumeName) -> Result<(), VolumeError> {
        self.release_locked(&mut self.lock(self.resolve(name).await?).await).await
    }

    async fn release_locked(&self, locked: &mut Locked) -> Result<(), VolumeError> {
        let (id, me) = (locked.slot.id, self.context.hosts.me());
        let is_served_here =
            |other: &AttachmentRecord| other.host == me && other.reference.label.is_none();
        _ = self.displace_attachments(id, is_served_here).await?;
        let head = self.try_head(locked, Purpose::Command).await?;
        if let Some(head) = head.filter(|head| head.claim.owner.is_some()) {
            // With nothing to replay, the next owner's first read is quick.
            _ = self.context.fold(&head.freeze(true).await?).await;
            head.retire().await?;
            self.catalog()
                .commit(CLAIMS.replace(&id, &head.claim, &head.claim.passed_to(None)))
                .await?;
        }
        Ok(())
    }

    async fn open_device(
        &self,
        locked: &mut Locked,
        reference: &Reference,
        kind: Kind,
        read_only: bool,
    ) -> Result<Opened, VolumeError> {
        let (id, not_found) = (locked.slot.id, || VolumeError::NotFound(reference.clone()));
        let account = self.context.accounts.of_volume(self.catalog(), id).await?;
        let Some(label) = &reference.label else {
            let head = self.try_head(locked, Purpose::Serve).await?.ok_or_else(not_found)?;
            head.verify_claim().await?;
            let record = head.record().await?;
            record.base.shape.kind().require(kind, reference)?;
            return Ok(Opened {
                exists: CLAIMS.require(&id, &head.claim),
                backing: Backing::Head { head, read_only },
                account,
                continuity: record.continuity,
                lineage: record.restores,
            });
        };
        let (checkpoint, exists) = self.find_checkpoint(id, &reference.volume, label).await?;
        checkpoint.state.shape.kind().require(kind, reference)?;
        let snapshot = self.context.snapshots.load(checkpoint.state.snapshot).await?;
        self.context.fold_later(snapshot.clone());
        let size_bytes = checkpoint.state.shape.size_bytes();
        Ok(Opened {
            lineage: snapshot.id.0,
            backing: Backing::Frozen { snapshot, size_bytes },
            account,
            continuity: 0,
            exists,
        })
    }

    /// The changes that end the attachments that `conflict` and whose hosts are gone. Fails if
    /// another one conflicts.
    pub(super) async fn displace_attachments(
        &self,
        volume: VolumeId,
        conflicts: impl Fn(&AttachmentRecord) -> bool,
    ) -> Result<Transaction, VolumeError> {
        let mut displace = Transaction::default();
        for (id, record) in self.catalog().list_under(&ATTACHMENTS, &volume).await? {
            if !conflicts(&record) {
                continue;
            }
            let is_here = record.host == self.context.hosts.me();
            if is_here || self.context.hosts.absence(record.host).await?.is_none() {
                let AttachmentRecord { reference, endpoint, host, .. } = record;
                let endpoint = if host == HostId::SOLE {
                    endpoint
                } else {
                    format!("{endpoint} on host {host}")
                };
                return Err(VolumeError::Attached { reference, endpoint });
            }
            displace = displace.and(remove(volume, id, &record));
        }
        Ok(displace)
    }
}
