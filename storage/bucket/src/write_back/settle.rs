//! One dirty inode: first its keys are written, and only then are those that it has left deleted.

use coppice_posix::layout::{store, store_inode};
use coppice_posix::query::{path, sites, try_inode};
use coppice_posix::{FileKind, Inode, ROOT};
use coppice_volume::keyed::{Draft, Key};

use super::Progress;
use crate::attributes::stamp;
use crate::error::Result;
use crate::layout::{self, DIRTY, Dirty, MOVED, OBJECT_BYTES_MAX, Tree, all, by_number};
use crate::mirror::commit;
use crate::{BucketError, BucketMirror};

struct Plan {
    dirty: Dirty,
    wanted: Vec<String>,
    placed: Vec<String>,
}

impl BucketMirror {
    /// The keys that an inode should have in the bucket.
    pub(super) async fn wanted(&self, tree: &impl Tree, number: u64) -> Result<Vec<String>> {
        let Some(inode) = try_inode(tree, number).await? else { return Ok(Vec::new()) };
        let mut keys = Vec::from_iter((number == ROOT && self.link.can_name(0)).then(String::new));
        for site in sites(tree, number, usize::MAX).await? {
            let path = String::from_utf8_lossy(&path(tree, &site).await?).into_owned();
            keys.push(path + if inode.is_directory() { "/" } else { "" });
        }
        let is_implied = inode.is_directory()
            && (inode.size > 0 || number == ROOT)
            && layout::dirty(tree, number).await?.is_none_or(|dirty| !dirty.needs_marker)
            && layout::placed(tree, number).await?.is_empty();
        Ok(if is_implied { Vec::new() } else { keys })
    }

    async fn plan(&self, inode: u64) -> Result<Option<Plan>> {
        loop {
            let view = self.volume.view().await;
            if !layout::has_any(&view, all(MOVED)).await? {
                let Some(dirty) = layout::dirty(&view, inode).await? else { return Ok(None) };
                let (wanted, placed) =
                    (self.wanted(&view, inode).await?, layout::placed(&view, inode).await?);
                return Ok(Some(Plan { dirty, wanted, placed }));
            }
            drop(view);
            self.expand_moves().await?;
        }
    }

    pub(super) async fn settle(&self, inode: u64, insists: bool) -> Result<Progress> {
        let Some(Plan { dirty, wanted, placed }) = self.plan(inode).await? else {
            return Ok(Progress::Done);
        };
        // Any of them may have replaced the object that the file is about to be read from.
        for key in &placed {
            self.resolve_doubt(key).await?;
        }
        for key in &wanted {
            if !self.link.can_name(key.len()) {
                return Err(BucketError::KeyTooLong(self.link.url(key)));
            }
            if self.put(inode, key, dirty.needs_marker, insists).await? == Progress::Again {
                return Ok(Progress::Again);
            }
        }
        for key in placed.iter().filter(|key| !wanted.contains(key)) {
            if self.delete(inode, key, insists).await? == Progress::Again {
                return Ok(Progress::Again);
            }
        }
        self.call_settled(inode, &dirty).await
    }

    async fn call_settled(&self, inode: u64, planned: &Dirty) -> Result<Progress> {
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        let Some(now) = layout::dirty(&draft, inode).await? else { return Ok(Progress::Done) };
        let is_clean = now.serial == planned.serial;
        let count = |ledger: &mut layout::Ledger| {
            ledger.pending_files -= u64::from(is_clean);
            ledger.pending_bytes -= planned.bytes;
        };
        layout::amend_ledger(&mut draft, count).await?;
        let mut had_holes = false;
        if is_clean {
            draft.remove(by_number(DIRTY, inode));
            had_holes = free_copy(&mut draft, inode).await?;
        } else {
            let rest = Dirty { first_ms: self.age_ms(), bytes: now.bytes - planned.bytes, ..now };
            store(&mut draft, by_number(DIRTY, inode), &rest);
        }
        let changes = draft.into_changes();
        commit(writer, changes).await?;
        if had_holes {
            self.outdate(&[inode]);
        }
        Ok(Progress::Done)
    }
}

/// Drops the log's copy of a file that its base holds exactly. Returns whether its inode has changed.
async fn free_copy(draft: &mut Draft<'_, impl Tree>, number: u64) -> Result<bool> {
    let file = try_inode(draft, number).await?.filter(|file| file.kind == FileKind::File);
    let Some((file, base)) = file.zip(layout::base(draft, number).await?) else { return Ok(false) };
    let known = layout::known(draft, &base.key).await?;
    let is_exact = known.is_some_and(|known| {
        (known.inode, known.stamp) == (number, stamp(&file)) && known.base(&base.key) == base
    });
    let is_steady = layout::intent(draft, &base.key).await?.is_none();
    if !is_exact || !is_steady || file.links == 0 || !(1..=OBJECT_BYTES_MAX).contains(&file.size) {
        return Ok(false);
    }
    draft.clear(Key::of_bytes(number, 0..file.size));
    layout::put_bucket_runs(draft, number, file.size);
    let had_holes = file.data_bytes != file.size;
    if had_holes {
        store_inode(draft, number, &Inode { data_bytes: file.size, ..file });
    }
    Ok(had_holes)
}
