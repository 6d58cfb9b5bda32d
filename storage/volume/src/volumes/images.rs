//! Imports of one container image share their data.
//!
//! Each such volume starts with a checkpoint whose label names the image, and a later import starts
//! from any of those. So what is kept for sharing shows in `list`, and goes with its last volume.

use coppice_catalog::Transaction;
pub use coppice_types::ImageId;

use super::{Description, Volumes, describe};
use crate::tables::{CHECKPOINTS, CheckpointRecord, NAMES, State, VolumeId, VolumeRecord};
use crate::{VolumeError, VolumeName};

/// Says that a volume which is about to appear holds this image.
pub(super) fn mark(image: &ImageId, id: VolumeId, volume: &VolumeRecord) -> Transaction {
    let record = CheckpointRecord { state: volume.base, created_unix_ms: volume.created_unix_ms };
    CHECKPOINTS.put(&(id, image.label()), &record)
}

impl Volumes {
    pub async fn reuse_image(
        &self,
        name: &VolumeName,
        image: &ImageId,
        size_bytes: u64,
    ) -> Result<Option<Description>, VolumeError> {
        let fits = |earlier_bytes| earlier_bytes == size_bytes;
        // Each further round follows the deletion of what was found.
        while let Some((state, exists)) = self.find_image(image, fits).await? {
            let new = self.new_volume(name).await?;
            let record = new.record(state, None);
            let insert = exists.and(new.insert(&record)).and(mark(image, new.id, &record));
            if self.catalog().commit(insert).await? {
                return Ok(Some(describe::of_volume(new.id, record)));
            }
            if self.catalog().get(&NAMES, name).await?.is_some() {
                return Err(new.name_taken());
            }
        }
        Ok(None)
    }

    /// An earlier import in the same zones whose size fits, and the conditions under which it still exists.
    pub(super) async fn find_image(
        &self,
        image: &ImageId,
        fits: impl Fn(u64) -> bool,
    ) -> Result<Option<(State, Transaction)>, VolumeError> {
        let label = image.label();
        for earlier in self.list().await? {
            if earlier.reference.label.as_ref() != Some(&label) || !fits(earlier.size_bytes) {
                continue;
            }
            let (id, holder) = (VolumeId(earlier.volume_id), &earlier.reference.volume);
            if self.zones_of(id).await?.as_ref() != Some(&self.zones) {
                continue;
            }
            match self.find_checkpoint(id, holder, &label).await {
                Err(VolumeError::NotFound(_)) => {}
                found => return found.map(|(checkpoint, exists)| Some((checkpoint.state, exists))),
            }
        }
        Ok(None)
    }

    /// Whether it has any that someone asked for.
    pub(super) async fn has_named_checkpoints(&self, id: VolumeId) -> Result<bool, VolumeError> {
        let checkpoints = self.catalog().list_under(&CHECKPOINTS, &id).await?;
        Ok(checkpoints.iter().any(|(label, _)| !label.marks_image()))
    }
}
