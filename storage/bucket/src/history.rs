//! Checkpoints and branches, and keeping the objects that they or an open file still read.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use coppice_posix::layout::store;
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Draft, Key, Lookup, Priority, RUN_BYTES_MAX, Source, Writer};
use tokio::sync::{OwnedRwLockWriteGuard, RwLockReadGuard};
use tokio::time::Instant;

use crate::BucketMirror;
use crate::cache::{SPAN_BYTES, number};
use crate::error::Result;
use crate::layout::{self, Base, FIRST_KEPT, INTENTS, Known, UNLISTED, all, base_key};
use crate::mirror::commit;
use crate::store::Object;

/// While it lives, the source is fit to be checkpointed or branched.
pub struct Stillness {
    _gate: OwnedRwLockWriteGuard<()>,
}

fn kept_object(base: &Base) -> u64 {
    FIRST_KEPT | number(&coppice_posix::layout::encode(base)) >> 2
}

fn kept_keys() -> Range<Key> {
    Key::new(FIRST_KEPT, 0, 0)..Key::end()
}

async fn write_runs(
    writer: &mut Writer<'_>,
    object: u64,
    offset: u64,
    data: Bytes,
) -> std::result::Result<(), VolumeError> {
    for start in (0..data.len()).step_by(RUN_BYTES_MAX) {
        let mut draft = Draft::new(&*writer);
        let run = data.slice(start..data.len().min(start + RUN_BYTES_MAX));
        draft.write(object, offset + start as u64, run);
        writer.stage(draft.into_changes()).await?;
    }
    writer.commit().await
}

impl BucketMirror {
    /// Completes the listing, and starts a new era.
    pub async fn hold_still(&self) -> Result<Stillness> {
        let gate = loop {
            self.list_all().await?;
            let gate = self.gate.clone().write_owned().await;
            if !layout::has_any(&self.volume.view().await, all(UNLISTED)).await? {
                break gate;
            }
        };
        // A file must not be frozen with a base that a request of unknown outcome has replaced.
        let intents = self.volume.view().await.take(&mut all(INTENTS), usize::MAX).await?;
        for item in intents {
            let (key, intent) =
                (layout::text(&item.key.name), layout::value::<layout::Intent>(&item)?);
            if layout::depends_on(&self.volume.view().await, intent.inode, &key).await? {
                self.resolve_doubt(&key).await?;
            }
        }
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        layout::amend_ledger(&mut draft, |ledger| ledger.era += 1).await?;
        let changes = draft.into_changes();
        commit(writer, changes).await?;
        Ok(Stillness { _gate: gate })
    }

    /// Call it within the gate, where no checkpoint is half made.
    async fn has_dependents(&self, era: u64) -> Result<bool> {
        if let Some((_, found)) = self.state.lock().dependents.filter(|(when, _)| *when == era) {
            return Ok(found);
        }
        let family = self.buckets.family(self.link.source).await?;
        let found = family.has_branches || family.has_checkpoints;
        self.state.lock().dependents = Some((era, found));
        Ok(found)
    }

    /// Returns when no checkpoint or branch needs what the key holds, nor can come to.
    pub(crate) async fn enter_gate(
        &self,
        key: &str,
        doomed: Option<(&Known, &Object)>,
    ) -> Result<RwLockReadGuard<'_, ()>> {
        let doomed = doomed.filter(|(known, object)| known.size_bytes > 0 && !object.is_versioned);
        loop {
            let gate = self.gate.read().await;
            let Some((known, _)) = doomed else { return Ok(gate) };
            let (base, view) = (known.base(key), self.volume.view().await);
            let era = layout::ledger(&view).await?.era;
            let is_kept = layout::base(&view, kept_object(&base)).await?.as_ref() == Some(&base);
            drop(view);
            if is_kept {
                // An earlier attempt may have ended before its barrier.
                self.volume.barrier().await?;
                return Ok(gate);
            }
            if known.era == era || !self.has_dependents(era).await? {
                return Ok(gate);
            }
            drop(gate);
            self.keep(&base).await?;
        }
    }

    async fn keep(&self, base: &Base) -> Result<()> {
        let (object, cached) = (kept_object(base), self.cached(base));
        for start in (0..base.size_bytes).step_by(SPAN_BYTES as usize) {
            let bytes = start..base.size_bytes.min(start + SPAN_BYTES);
            cached.fetch_ahead(bytes.start..bytes.end + SPAN_BYTES);
            let data = cached.read(bytes).await?;
            write_runs(&mut self.volume.writer(Priority::Data).await?, object, start, data).await?;
        }
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        store(&mut draft, base_key(object), base);
        let changes = draft.into_changes();
        Ok(commit(writer, changes).await?)
    }

    pub async fn keeps_objects(&self) -> Result<bool> {
        Ok(layout::has_any(&self.volume.view().await, kept_keys()).await?)
    }

    /// Call it within a pass.
    pub(crate) async fn drop_unneeded_kept(&self) -> Result<()> {
        if !self.keeps_objects().await? {
            return Ok(());
        }
        let _gate = self.gate.read().await;
        let era = layout::ledger(&self.volume.view().await).await?.era;
        if !self.has_dependents(era).await? {
            let writer = self.writer().await?;
            let mut draft = Draft::new(&writer);
            draft.clear(kept_keys());
            let changes = draft.into_changes();
            commit(writer, changes).await?;
        }
        Ok(())
    }

    pub(crate) async fn pin_kept(&self) -> Result<()> {
        let pinned = self.buckets.pin_kept(&self.link).await?;
        self.state.lock().kept = pinned.map(|pinned| (Arc::new(pinned), Instant::now()));
        Ok(())
    }

    /// `None` unless the last pin has the object.
    pub(crate) async fn read_kept(&self, base: &Base, bytes: &Range<u64>) -> Result<Option<Bytes>> {
        let Some((pinned, _)) = self.state.lock().kept.clone() else { return Ok(None) };
        let (volume, object) = (pinned.keyed(), kept_object(base));
        loop {
            let view = volume.view().await;
            if layout::base(&view, object).await?.as_ref() != Some(base) {
                return Ok(None);
            }
            let found = view.resolve(Lookup::new(Key::of_bytes(object, bytes.clone()))).await?;
            if let Some(parts) = volume.load(&found.entries, view.mark()).await? {
                let data = coppice_files::protocol::join(parts);
                let is_whole = data.len() as u64 == bytes.end - bytes.start;
                return if is_whole {
                    Ok(Some(data))
                } else {
                    Err(VolumeError::MalformedItem(object).into())
                };
            }
        }
    }

    /// Stores in the log what a file reads from `base`, for as long as that is its base.
    pub(crate) async fn copy_in(&self, inode: u64, base: &Base) -> Result<()> {
        let mut start = 0;
        loop {
            let view = self.volume.view().await;
            let next = layout::first_in_bucket(&view, inode, start..base.size_bytes).await?;
            drop(view);
            let Some(run) = next else { return Ok(()) };
            let bytes = run.start..run.end.min(run.start + SPAN_BYTES);
            let data = self.read_object(base, bytes.clone()).await?;
            let mut writer = self.volume.writer(Priority::Data).await?;
            if layout::base(&writer, inode).await?.as_ref() != Some(base) {
                return Ok(());
            }
            // Writes may have landed meanwhile, and must stay.
            let found = writer.resolve(Lookup::new(Key::of_bytes(inode, bytes.clone()))).await?;
            for run in found.entries.iter().filter(|run| run.is_in_bucket()).map(|run| run.bytes())
            {
                let part = (run.start - bytes.start) as usize..(run.end - bytes.start) as usize;
                write_runs(&mut writer, inode, run.start, data.slice(part)).await?;
            }
            start = bytes.end;
        }
    }
}
