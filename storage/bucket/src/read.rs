//! Reading a file whose runs lie partly in the log and partly in one version of an object.

use std::ops::Range;

use bytes::Bytes;
use coppice_files::protocol::SMALL_FILE_BYTES_MAX;
use coppice_posix::query::{self, fill_holes};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Item, Mark};

use crate::cache::Cached;
use crate::error::Result;
use crate::layout::{self, Base};
use crate::{BucketError, BucketMirror};

impl BucketMirror {
    pub(crate) fn cached(&self, base: &Base) -> Cached {
        self.buckets.0.cache.object(&self.link, base)
    }

    /// Short only at the end of the file.
    pub(crate) async fn read_file(&self, inode: u64, bytes: Range<u64>) -> Result<Vec<Bytes>> {
        let mut failed = None;
        loop {
            let view = self.volume.view().await;
            let ((runs, bytes), mark) =
                (query::runs(&view, inode, bytes.clone()).await?, view.mark());
            let is_remote = runs.iter().any(Item::is_in_bucket);
            let base = if is_remote { layout::base(&view, inode).await? } else { None };
            drop(view);
            if let Some((_, error)) = failed.take_if(|(old, _)| *old == base) {
                self.expire_parents(inode).await?;
                return Err(error);
            }
            match &base {
                Some(base) if base.size_bytes <= SMALL_FILE_BYTES_MAX => {
                    self.prefetch_neighbours(inode);
                }
                Some(base) if self.state.lock().kept.is_none() => {
                    self.cached(base).read_ahead_of(&bytes);
                }
                _ => {}
            }
            match (self.load(&runs, mark, base.as_ref(), bytes).await, &base) {
                (Ok(Some(parts)), _) => return Ok(parts),
                (Ok(None), _) => {}
                // It may be write-back that has replaced the object, and then there is a new base.
                (Err(error @ BucketError::Changed(_)), Some(Base { key, .. }))
                    if self.is_source =>
                {
                    self.resolve_doubt(key).await?;
                    failed = Some((base, error));
                }
                (Err(error), _) => return Err(error),
            }
        }
    }

    /// The contents of `bytes`, given the runs in it. `None` if they are out of date.
    pub(crate) async fn load(
        &self,
        runs: &[Item],
        mark: Mark,
        base: Option<&Base>,
        bytes: Range<u64>,
    ) -> Result<Option<Vec<Bytes>>> {
        let stored = Vec::from_iter(runs.iter().filter(|run| !run.is_in_bucket()).cloned());
        let Some(loaded) = self.volume.load(&stored, mark).await? else { return Ok(None) };
        let mut parts = Vec::from_iter(stored.iter().map(|run| run.key.number).zip(loaded));
        for run in runs.iter().filter(|run| run.is_in_bucket()) {
            let base = base.ok_or(VolumeError::MalformedItem(run.key.object))?;
            parts.push((run.key.number, self.read_object(base, run.bytes()).await?));
        }
        parts.sort_by_key(|(offset, _)| *offset);
        Ok(Some(fill_holes(parts.into_iter(), bytes)))
    }

    pub(crate) async fn read_object(&self, base: &Base, bytes: Range<u64>) -> Result<Bytes> {
        if let Some(kept) = self.read_kept(base, &bytes).await? {
            return Ok(kept);
        }
        match self.cached(base).read(bytes.clone()).await {
            // The source keeps an object before it replaces it, so a new pin is sure to have it.
            Err(error @ BucketError::Changed(_)) if !self.is_source => {
                self.pin_kept().await?;
                self.read_kept(base, &bytes).await?.ok_or(error)
            }
            read => read,
        }
    }
}
