//! When someone else has changed a key too. Their object is never touched.

use bytes::Bytes;
use coppice_posix::layout::store;
use coppice_posix::query::{path, sites, walk};
use coppice_posix::{NAME_BYTES_MAX, Operation, ROOT, RenameMode, Site, apply};
use coppice_volume::keyed::Draft;

use super::Progress;
use super::put::Snapshot;
use crate::error::Result;
use crate::layout::{self, CONFLICTS, Tree, by_number, text};
use crate::mirror::commit;
use crate::status::REPORTS_MAX;
use crate::{BucketError, BucketMirror, Conflict, ConflictKind};

async fn site_at(tree: &impl Tree, inode: u64, key: &str) -> Result<Option<Site>> {
    for site in sites(tree, inode, usize::MAX).await? {
        if path(tree, &site).await? == key.as_bytes() {
            return Ok(Some(site));
        }
    }
    Ok(None)
}

impl BucketMirror {
    async fn add_conflict(
        &self,
        draft: &mut Draft<'_, impl Tree>,
        key: &str,
        kind: ConflictKind,
        kept_as: Option<String>,
    ) -> Result<()> {
        tracing::warn!(
            url = self.link.url(key),
            ?kind,
            kept_as,
            "a write conflicts with the bucket"
        );
        let count = layout::amend_ledger(draft, |ledger| ledger.conflicts += 1).await?.conflicts;
        let conflict =
            Conflict { key: key.into(), kind, kept_as, unix_ms: self.runtime().unix_millis() };
        store(draft, by_number(CONFLICTS, count), &conflict);
        draft.remove(by_number(CONFLICTS, count.saturating_sub(REPORTS_MAX as u64)));
        Ok(())
    }

    pub(super) async fn report_conflict(&self, key: &str, kind: ConflictKind) -> Result<()> {
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        self.add_conflict(&mut draft, key, kind, None).await?;
        let changes = draft.into_changes();
        Ok(commit(writer, changes).await?)
    }

    /// Leaves a key to whoever has changed it. The next listing shows what it holds.
    pub(super) async fn drop_key(&self, key: &str, conflict: Option<ConflictKind>) -> Result<()> {
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        layout::forget(&mut draft, key).await?;
        let mut above = Vec::new();
        if let Some(kind) = conflict {
            self.add_conflict(&mut draft, key, kind, None).await?;
            for end in key.match_indices('/').map(|(slash, _)| slash).chain([0]) {
                above.extend(walk(&draft, ROOT, &key.as_bytes()[..end]).await?);
            }
        }
        self.state.lock().written.add(key);
        let changes = draft.into_changes();
        commit(writer, changes).await?;
        above.into_iter().for_each(|(directory, _)| self.expire(directory));
        Ok(())
    }

    /// Someone else's object is at the file's key, so the file moves aside.
    pub(super) async fn give_way(&self, inode: u64, key: &str) -> Result<Progress> {
        self.move_aside(inode, key, key).await
    }

    /// Takes the file's name at `key` away, because of what has happened at `theirs`. The file gets
    /// another, unless it holds nothing but the bytes that they have replaced.
    async fn move_aside(&self, inode: u64, key: &str, theirs: &str) -> Result<Progress> {
        let writer = self.writer().await?;
        // Nothing can change while the writer is held.
        let (snapshot, site) = (self.snapshot(inode).await?, site_at(&writer, inode, key).await?);
        let Some((snapshot, site)) = snapshot.zip(site) else { return Ok(Progress::Again) };
        let mut draft = Draft::new(&writer);
        let upload = layout::intent(&draft, key).await?.and_then(|intent| intent.upload);
        if key == theirs {
            layout::forget(&mut draft, key).await?;
            self.state.lock().written.add(key);
        }
        let is_spent = snapshot.is_its_base() && layout::depends_on(&draft, inode, theirs).await?;
        let operation = if is_spent {
            self.add_conflict(&mut draft, key, ConflictKind::ChangeDropped, None).await?;
            Operation::Unlink { site: site.clone(), is_directory: false }
        } else if key == theirs {
            let (name, suffix) =
                (text(&site.name), hex::encode(self.runtime().random_bytes::<4>()));
            let suffix = format!(".conflict-{suffix}");
            let aside = [&name[..name.floor_char_boundary(NAME_BYTES_MAX - suffix.len())], &suffix]
                .concat();
            let kept_as = [&key[..key.len() - name.len()], &aside].concat();
            self.add_conflict(&mut draft, key, ConflictKind::BothWrote, Some(kept_as)).await?;
            let to = Site::new(site.directory, &*aside);
            Operation::Rename { from: site.clone(), to, mode: RenameMode::NoReplace }
        } else {
            return Ok(Progress::Again);
        };
        apply(&mut draft, &operation, Bytes::new(), self.runtime().now().into()).await?;
        let mut changes = draft.into_changes();
        self.note_changes(&writer, &mut changes).await?;
        let committed = commit(writer, changes).await;
        self.expire(site.directory);
        self.outdate(&[inode]);
        committed?;
        if let Some(upload) = upload.filter(|_| key == theirs) {
            self.abort_upload(key, &upload).await;
        }
        Ok(Progress::Again)
    }

    /// The file could not be written to `key`, as its base could not be read.
    pub(super) async fn mourn_base(&self, snapshot: &Snapshot, key: &str) -> Result<Progress> {
        let Some(base) = &snapshot.base else { return Ok(Progress::Again) };
        // Some stores say the same of a missing bucket as of a missing object.
        self.link.probe().await?;
        if self.look(&base.key).await?.is_some_and(|object| object.tag == base.tag) {
            return Ok(Progress::Again);
        }
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        layout::rebase_away(&mut draft, snapshot.number, &base.key).await?;
        let is_lost = layout::base(&draft, snapshot.number).await?.as_ref() == Some(base)
            && layout::depends_on(&draft, snapshot.number, &base.key).await?;
        let changes = draft.into_changes();
        commit(writer, changes).await?;
        match () {
            () if !is_lost => Ok(Progress::Again),
            () if snapshot.is_its_base() => self.move_aside(snapshot.number, key, &base.key).await,
            () => Err(BucketError::Stranded(self.link.url(key))),
        }
    }
}
