//! Requests whose outcome may never be heard, after a timeout, a crash or a takeover.

use std::time::Duration;

use coppice_volume::keyed::Draft;
use tokio::time::Instant;

use super::Progress;
use crate::attributes::has_token;
use crate::error::Result;
use crate::layout::{self, Intent, Known};
use crate::link::Action;
use crate::mirror::commit;
use crate::store::{Object, StoreError};
use crate::{BucketError, BucketMirror};

const LOOK_AGE_MAX: Duration = Duration::from_millis(500);

impl BucketMirror {
    /// Adopts the object at `key` if an earlier request of this volume has made it.
    pub(crate) async fn resolve_doubt(&self, key: &str) -> Result<()> {
        if layout::intent(&self.volume.view().await, key).await?.is_some() {
            self.look(key).await?;
        }
        Ok(())
    }

    /// What the key holds now. If this volume has put it there, it is known afterwards.
    pub(super) async fn look(&self, key: &str) -> Result<Option<Object>> {
        let Some(object) = self.link.head(key).await? else { return Ok(None) };
        let is_ours = |intent: &Intent| has_token(&object, &intent.token);
        if layout::intent(&self.volume.view().await, key).await?.as_ref().is_some_and(is_ours) {
            let this = self.clone();
            let (key, object) = (key.to_owned(), object.clone());
            self.runtime().complete(async move { this.adopt(&key, &object).await }).await?;
        }
        Ok(Some(object))
    }

    async fn adopt(&self, key: &str, object: &Object) -> Result<()> {
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        let intent = layout::intent(&draft, key).await?;
        let Some(Intent { inode, .. }) = intent.filter(|it| has_token(object, &it.token)) else {
            return Ok(());
        };
        // Which state of the file it holds is not known, so it will be written again.
        // Nor is it known whether a checkpoint that is being made will reach it.
        let (tag, size_bytes) = (object.tag.clone(), object.size_bytes);
        let known = Known { inode, tag, size_bytes, era: 0, stamp: 0 };
        layout::record_object(&mut draft, key, &known).await?;
        self.state.lock().written.add(key);
        let changes = draft.into_changes();
        Ok(commit(writer, changes).await?)
    }

    /// Records what is about to be tried. An inode keeps its token until a request has succeeded.
    pub(super) async fn intend(
        &self,
        inode: u64,
        key: &str,
        upload: Option<String>,
    ) -> Result<Intent> {
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        let (known, old) = (layout::known(&draft, key).await?, layout::intent(&draft, key).await?);
        let fresh = || hex::encode(self.runtime().random_bytes::<12>());
        let token = old
            .as_ref()
            .filter(|old| old.inode == inode)
            .map_or_else(fresh, |old| old.token.clone());
        let intent = Intent { inode, token, upload };
        layout::record(&mut draft, key, known.as_ref(), Some(&intent)).await?;
        let changes = draft.into_changes();
        commit(writer, changes).await?;
        if let Some(abandoned) = old.and_then(|old| old.upload) {
            self.abort_upload(key, &abandoned).await;
        }
        Ok(intent)
    }

    /// Its parts cost money until they are gone, but no data depends on that.
    pub(super) async fn abort_upload(&self, key: &str, upload: &str) {
        let full = &self.link.full_key(key);
        let abort =
            |store: super::upload::Client| async move { store.abort_upload(full, upload).await };
        _ = self.link.request(Action::Delete, key, 0, abort).await;
    }

    /// Before a request that changes a key, which must never be ahead of the log. Some stores ignore
    /// conditions, so it fails with `Changed` unless the key had `tag` a moment ago.
    pub(super) async fn stand_by_intent(
        &self,
        key: &str,
        tag: Option<&str>,
        looked: Instant,
    ) -> Result<()> {
        self.volume.barrier().await?;
        if looked.elapsed() > LOOK_AGE_MAX
            && self.link.head(key).await?.as_ref().map(|object| &*object.tag) != tag
        {
            return Err(BucketError::Changed(self.link.url(key)));
        }
        Ok(())
    }

    /// Before each attempt at such a request: a host that has lost the volume must make none.
    pub(super) async fn confirm_claim(&self) -> std::result::Result<(), StoreError> {
        self.volume.verify_claim().await.map_err(|error| StoreError::Refused(error.to_string()))
    }

    /// Frees `holder` from the object at `key`, which is about to go.
    pub(super) async fn release(&self, holder: u64, key: &str, insists: bool) -> Result<Progress> {
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        layout::rebase_away(&mut draft, holder, key).await?;
        let is_needed = layout::depends_on(&draft, holder, key).await?;
        let base = layout::base(&draft, holder).await?.filter(|_| is_needed);
        let changes = draft.into_changes();
        commit(writer, changes).await?;
        match base {
            // It may be about to get a new key, or to be closed.
            Some(_) if !insists => return Ok(Progress::Again),
            Some(base) => self.copy_in(holder, &base).await?,
            None => {}
        }
        Ok(Progress::Done)
    }

    /// Records that a request has succeeded: the key now holds this, or nothing.
    pub(super) async fn conclude(&self, key: &str, known: Option<Known>) -> Result<()> {
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        match known {
            Some(known) => {
                let era = layout::ledger(&draft).await?.era;
                layout::record_object(&mut draft, key, &Known { era, ..known }).await?;
            }
            None => layout::record(&mut draft, key, None, None).await?,
        }
        self.state.lock().written.add(key);
        let changes = draft.into_changes();
        Ok(commit(writer, changes).await?)
    }
}
