//! The attachment that serves a sandbox its disk.

use coppice_engine::{BlockVolume, VolumeError};

use super::Host;
use super::attachments::{User, recorded};
use crate::api::{ApiError, AttachRequest, Protocol, VolumeName};

impl Host {
    pub async fn attach_root_disk(&self, volume: &VolumeName) -> Result<(), ApiError> {
        let (reference, socket) = (volume.head(), self.sandboxes().disk_socket(volume));
        self.let_tcp_writer_leave(&reference).await?;
        let request =
            AttachRequest { protocol: Protocol::VhostUser, socket, read_only: false, boot: false };
        self.0.attachments.attach(&reference, request, User::Sandbox).await.map(drop)
    }

    /// Replaces a failed attachment, unless another writer has had the volume since.
    pub async fn renew_root_disk(&self, volume: &VolumeName) -> Result<(), ApiError> {
        let records = recorded(self.engine(), &volume.head()).await?;
        if !records.iter().any(|record| record.host == self.engine().host_id() && !record.read_only)
        {
            return Err(VolumeError::Displaced(volume.head()).into());
        }
        self.attach_root_disk(volume).await
    }

    /// Fails if the attachment has.
    pub fn root_disk(&self, volume: &VolumeName) -> Result<BlockVolume, ApiError> {
        self.0.attachments.device(&volume.head(), &self.sandboxes().disk_socket(volume))
    }

    /// Fetches what the last boot read, and records this one.
    pub async fn begin_boot(&self, volume: &VolumeName) {
        self.0.attachments.begin_boot(&volume.head(), &self.sandboxes().disk_socket(volume)).await;
    }
}
