//! Deleting a key that its inode has left.

use coppice_posix::query::walk;
use coppice_posix::{FileKind, ROOT};
use coppice_volume::keyed::Draft;
use tokio::time::Instant;

use super::Progress;
use super::upload::Client;
use crate::error::Result;
use crate::layout::{self, MOVED, all};
use crate::link::Action;
use crate::mirror::commit;
use crate::{BucketError, BucketMirror, ConflictKind};

impl BucketMirror {
    /// Not while the inode is missing from the bucket, nor while a file is about to take the key.
    async fn may_delete(&self, inode: u64, key: &str) -> Result<bool> {
        let view = self.volume.view().await;
        for wanted in self.wanted(&view, inode).await? {
            let is_there = self.link.can_name(wanted.len())
                && layout::known(&view, &wanted).await?.is_some_and(|known| known.inode == inode);
            if wanted == key || !is_there && !wanted.ends_with('/') {
                return Ok(false);
            }
        }
        let occupant = walk(&view, ROOT, key.as_bytes()).await?;
        let is_taken =
            !key.ends_with('/') && occupant.is_some_and(|(_, kind)| kind != FileKind::Directory);
        Ok(!is_taken && !layout::has_any(&view, all(MOVED)).await?)
    }

    pub(super) async fn delete(&self, inode: u64, key: &str, insists: bool) -> Result<Progress> {
        let _turn = self.keys.lock(key.into()).await;
        if !layout::has(
            &self.volume.view().await,
            layout::by_number(layout::PLACED, inode).named(key),
        )
        .await?
        {
            return Ok(Progress::Done);
        }
        if !self.may_delete(inode, key).await? {
            return Ok(Progress::Again);
        }
        let (present, looked) = (self.look(key).await?, Instant::now());
        let known = layout::known(&self.volume.view().await, key).await?;
        let Some(known) = known.filter(|known| known.inode == inode) else {
            return self.drop_intent(inode, key).await.map(|()| Progress::Done);
        };
        let Some(object) = present.as_ref().filter(|object| object.tag == known.tag) else {
            self.drop_key(
                key,
                present.is_some_and(|_| !key.ends_with('/')).then_some(ConflictKind::DeletedHere),
            )
            .await?;
            return Ok(Progress::Done);
        };
        self.intend(inode, key, None).await?;
        if self.release(inode, key, insists).await? == Progress::Again {
            return Ok(Progress::Again);
        }
        let deleted = async {
            let _gate = self.enter_gate(key, Some((&known, object))).await?;
            self.stand_by_intent(key, Some(&known.tag), looked).await?;
            let (full, tag) = (&self.link.full_key(key), &known.tag);
            let delete = |store: Client| async move {
                self.confirm_claim().await?;
                store.delete(full, tag).await
            };
            self.link.request(Action::Delete, key, 0, delete).await?;
            self.conclude(key, None).await
        };
        match deleted.await {
            Err(BucketError::Changed(_)) => Ok(Progress::Again),
            deleted => deleted.map(|()| Progress::Done),
        }
    }

    /// For a key that the inode never reached.
    async fn drop_intent(&self, inode: u64, key: &str) -> Result<()> {
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        let intent = layout::intent(&draft, key).await?.filter(|intent| intent.inode == inode);
        let Some(intent) = intent else { return Ok(()) };
        let known = layout::known(&draft, key).await?;
        layout::record(&mut draft, key, known.as_ref(), None).await?;
        let changes = draft.into_changes();
        commit(writer, changes).await?;
        if let Some(upload) = intent.upload {
            self.abort_upload(key, &upload).await;
        }
        Ok(())
    }
}
