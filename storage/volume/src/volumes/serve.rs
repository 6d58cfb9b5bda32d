//! The one attachment through which a host serves a file volume to all its mounts and gateways.

use super::{Attachment, Volumes};
use crate::keyed::KeyedVolume;
use crate::tables::CLAIMS;
use crate::{Kind, Reference, VolumeError, VolumeName};

const ENDPOINT_PREFIX: &str = "files:";

pub struct Served {
    pub attachment: Attachment,
    pub volume: KeyedVolume,
    /// Changes whenever completed writes may have been lost.
    pub continuity: u64,
    /// Changes with a restore, or when a checkpoint's label passes to another state.
    pub lineage: u64,
    pub bucket_source: Option<u64>,
}

impl Attachment {
    pub fn is_of_files(&self) -> bool {
        self.endpoint.starts_with(ENDPOINT_PREFIX)
    }
}

impl Volumes {
    /// Attaches a file volume, or takes up the attachment that this host has. It fails with
    /// [`VolumeError::OwnedElsewhere`] if another host that is alive serves it.
    pub async fn serve_files(&self, reference: &Reference) -> Result<Served, VolumeError> {
        let super::Description { kind, bucket_source, .. } = self.describe(reference).await?;
        kind.require(Kind::Files, reference)?;
        let mut own = None;
        for attachment in self.attachments_of(&reference.volume).await? {
            if attachment.reference == *reference && attachment.host == self.hosts().me() {
                own = Some(attachment);
            } else if attachment.reference == *reference
                && reference.label.is_none()
                && let Err(error) = self.context.require_gone(attachment.host).await
            {
                self.yield_claim(&reference.volume).await?;
                return Err(error);
            }
        }
        let (attachment, opened) = match own {
            Some(own) => (own.clone(), self.reopen(&own, Kind::Files).await?.0),
            None => {
                let endpoint = format!("{ENDPOINT_PREFIX}{reference}");
                self.attach_kind(reference, Kind::Files, &endpoint, false).await?
            }
        };
        if reference.label.is_none() {
            // From here on it is the mounts that know whether anything is missing.
            *self.lock(self.resolve(&reference.volume).await?).await.slot.loss.lock() = None;
        }
        let volume = KeyedVolume::new(self.context.clone(), opened.backing, opened.account);
        if reference.label.is_none() {
            // A count, so that a mount can be trusted to run ahead at once. A write meets any failure again.
            _ = volume.require_room().await;
        }
        Ok(Served {
            attachment,
            volume,
            continuity: opened.continuity,
            lineage: opened.lineage,
            bucket_source,
        })
    }

    /// A takeover that failed half-way leaves the claim here, and the attachment with a host that may
    /// have come back. Each would name the other as the owner for ever.
    async fn yield_claim(&self, name: &VolumeName) -> Result<(), VolumeError> {
        let claim = self.catalog().get(&CLAIMS, &self.resolve(name).await?).await?;
        if claim.is_some_and(|claim| claim.owner == Some(self.hosts().me())) {
            self.release(name).await?;
        }
        Ok(())
    }
}
