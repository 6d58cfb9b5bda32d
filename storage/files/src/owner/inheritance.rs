//! What a branch does not take over from the bucket that it came from.

use coppice_posix::layout::{VOLUME, decode, home_key, load, orphan_key, volume as facet};
use coppice_volume::keyed::{Blob, Draft, Key, Priority, Source};

use super::Owner;
use crate::FilesError;

const UPLOADS_PER_RECORD_MAX: usize = 256;

impl Owner {
    /// Drops another volume's unfinished uploads, locks and lifecycle rules.
    pub(super) async fn disown_inheritance(&self) -> Result<(), FilesError> {
        if self.volume.is_frozen() {
            return Ok(());
        }
        let home: Option<u64> = load(&self.volume.view().await, home_key()).await?;
        if home.is_none_or(|home| home == self.identity.volume_id) {
            return Ok(());
        }
        let mut writer = self.volume.writer(Priority::Upkeep).await?;
        let all = Key::of_facet(VOLUME, facet::UPLOADS);
        let mut rest = all.clone();
        while !rest.is_empty() {
            let mut draft = Draft::new(&writer);
            for upload in writer.take(&mut rest, UPLOADS_PER_RECORD_MAX).await? {
                draft.put(orphan_key(decode(VOLUME, upload.value())?), Blob::default());
            }
            draft.clear(all.start.clone()..rest.start.clone());
            writer.stage(draft.into_changes()).await?;
        }
        let mut draft = Draft::new(&writer);
        draft.clear(Key::of_facet(VOLUME, facet::OWN_SETTINGS));
        draft.clear(Key::of_facet(VOLUME, facet::LOCKED));
        draft.remove(home_key());
        writer.stage(draft.into_changes()).await?;
        Ok(writer.commit().await?)
    }
}
