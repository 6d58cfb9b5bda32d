//! Queueing what a transaction has changed, in the same log record.

use std::collections::BTreeMap;

use coppice_posix::layout::{VOLUME, inode as facet, store};
use coppice_posix::query::{sites, try_inode};
use coppice_posix::{Inode, ROOT};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Change, Changes, Draft};

use crate::BucketMirror;
use crate::attributes::{is_unusual, stamp};
use crate::layout::{self, DIRTY, Dirty, MOVED, Tree, by_number, value};

/// What a change counts for in the backlog, beside its data.
const CHANGE_BYTES: u64 = 1 << 10;

#[derive(Default)]
struct Touch {
    new: Option<Inode>,
    has_other_names: bool,
    /// The directories in which it has gained a name.
    parents: Vec<u64>,
    written_bytes: u64,
}

impl BucketMirror {
    pub(crate) async fn note_changes(
        &self,
        before: &impl Tree,
        changes: &mut Changes,
    ) -> Result<(), VolumeError> {
        let mut touches = BTreeMap::<u64, Touch>::new();
        for change in changes.changes() {
            let key = change.keys().start;
            let touch = touches.entry(key.object).or_default();
            touch.has_other_names |= key.facet == facet::LINKS;
            match change {
                Change::Put(_) if key.object == VOLUME => {}
                Change::Put(item) if key.facet == facet::INODE => touch.new = Some(value(item)?),
                Change::Put(_) if key.facet == facet::LINKS => touch.parents.push(key.number),
                Change::Put(item) => touch.written_bytes += item.bytes().end - key.number,
                Change::Clear(_) => {}
            }
        }
        let mut draft = Draft::new(before);
        // The transaction may have changed the ledger or the queue itself, and that must stand.
        for change in changes.changes().filter(|change| change.keys().start.object == VOLUME) {
            match change.clone() {
                Change::Put(item) => draft.put_item(item),
                Change::Clear(keys) => draft.clear(keys),
            }
        }
        for (number, touch) in touches {
            self.note_inode(&mut draft, number, touch).await?;
        }
        draft.into_changes().into_changes().for_each(|change| changes.apply(change));
        Ok(())
    }

    async fn note_inode(
        &self,
        draft: &mut Draft<'_, impl Tree>,
        number: u64,
        Touch { new, has_other_names, mut parents, written_bytes }: Touch,
    ) -> Result<(), VolumeError> {
        let Some(new) = new else { return Ok(()) };
        let old = try_inode(draft, number).await?;
        // A name that was made and taken away in one transaction leaves no trace.
        if new.links == 0 && old.as_ref().is_none_or(|old| old.links == 0) {
            return Ok(());
        }
        if !new.is_directory() && old.as_ref().is_some_and(|old| old.permissions != new.permissions)
        {
            draft.put(layout::mode_known_key(number), Default::default());
        }
        let differs = old.as_ref().is_none_or(|old| stamp(old) != stamp(&new));
        if new.is_directory() {
            if old.is_some() && !parents.is_empty() {
                store(draft, by_number(MOVED, number), &self.next_serial());
            }
            let is_emptied = new.size == 0 && number != ROOT;
            if differs || has_other_names || is_emptied {
                let needs_marker = differs && (old.is_some() || is_unusual(&new));
                self.mark_dirty(draft, number, 0, needs_marker).await?;
            }
        } else if differs || has_other_names {
            let is_linked_in = old.as_ref().is_none_or(|old| old.links == 0);
            let bytes = if is_linked_in { new.data_bytes } else { written_bytes };
            self.mark_dirty(draft, number, bytes, false).await?;
        }
        if is_unusual(&new) {
            if old.is_some_and(|old| !is_unusual(&old)) {
                parents.extend(sites(draft, number, 16).await?.iter().map(|site| site.directory));
            }
            for parent in parents {
                self.mark_dirty(draft, parent, 0, true).await?;
            }
        }
        Ok(())
    }

    pub(crate) fn next_serial(&self) -> u64 {
        let mut state = self.state.lock();
        state.serial += 1;
        state.serial.wrapping_add(self.tenure)
    }

    pub(crate) async fn mark_dirty(
        &self,
        draft: &mut Draft<'_, impl Tree>,
        inode: u64,
        written_bytes: u64,
        needs_marker: bool,
    ) -> Result<(), VolumeError> {
        let (old, now_ms) = (layout::dirty(draft, inode).await?, self.age_ms());
        let added_bytes = written_bytes + if old.is_none() { CHANGE_BYTES } else { 0 };
        let recent = old.as_ref().filter(|old| old.tenure == self.tenure);
        let dirty = Dirty {
            tenure: self.tenure,
            serial: self.next_serial(),
            first_ms: recent.map_or(now_ms, |old| old.first_ms),
            last_ms: now_ms,
            bytes: old.as_ref().map_or(0, |old| old.bytes) + added_bytes,
            needs_marker: needs_marker || old.as_ref().is_some_and(|old| old.needs_marker),
        };
        store(draft, by_number(DIRTY, inode), &dirty);
        let count = |ledger: &mut layout::Ledger| {
            ledger.pending_files += u64::from(old.is_none());
            ledger.pending_bytes += added_bytes;
        };
        layout::amend_ledger(draft, count).await.map(drop)
    }
}
