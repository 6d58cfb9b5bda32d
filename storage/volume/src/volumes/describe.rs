use std::collections::BTreeMap;

pub use coppice_types::Description;

use super::Volumes;
use crate::tables::{CHECKPOINTS, CheckpointRecord, STAGED, VOLUMES, VolumeId, VolumeRecord};
use crate::{Reference, VolumeError};

pub(super) fn of_volume(id: VolumeId, record: VolumeRecord) -> Description {
    Description {
        reference: record.name.head(),
        volume_id: id.0,
        kind: record.base.shape.kind(),
        size_bytes: record.base.shape.size_bytes(),
        created_unix_ms: record.created_unix_ms,
        origin: record.origin,
        bucket_source: record.base.shape.bucket_source(),
    }
}

pub(super) fn of_checkpoint(
    id: VolumeId,
    reference: Reference,
    record: &CheckpointRecord,
) -> Description {
    Description {
        reference,
        volume_id: id.0,
        kind: record.state.shape.kind(),
        size_bytes: record.state.shape.size_bytes(),
        created_unix_ms: record.created_unix_ms,
        origin: None,
        bucket_source: record.state.shape.bucket_source(),
    }
}

impl Volumes {
    pub async fn describe(&self, reference: &Reference) -> Result<Description, VolumeError> {
        let id = self.resolve(&reference.volume).await?;
        if let Some(label) = &reference.label {
            let (record, _) = self.find_checkpoint(id, &reference.volume, label).await?;
            return Ok(of_checkpoint(id, reference.clone(), &record));
        }
        let record = self.catalog().get(&VOLUMES, &id).await?;
        let record = record.ok_or_else(|| VolumeError::NotFound(reference.clone()))?;
        Ok(of_volume(id, record))
    }

    /// Volumes by name, each followed by its checkpoints from oldest to newest.
    pub async fn list(&self) -> Result<Vec<Description>, VolumeError> {
        let tables = [VOLUMES.prefix(), STAGED.prefix(), CHECKPOINTS.prefix()];
        let [volumes, staged, checkpoints] = self.catalog().scan(tables).await?;
        let mut volumes = BTreeMap::from_iter(VOLUMES.decode_rows(volumes)?);
        for (id, _) in STAGED.decode_rows(staged)? {
            volumes.remove(&id);
        }
        let mut all = Vec::new();
        for ((id, label), record) in CHECKPOINTS.decode_rows(checkpoints)? {
            let reference = volumes.get(&id).map(|volume| volume.name.at(&label));
            all.extend(reference.map(|found| of_checkpoint(id, found, &record)));
        }
        all.extend(volumes.into_iter().map(|(id, record)| of_volume(id, record)));
        all.sort_by_cached_key(Description::rank);
        Ok(all)
    }
}
