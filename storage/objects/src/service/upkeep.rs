//! Work that goes through a whole bucket, and how the buckets that need it are found.

use std::collections::BTreeSet;
use std::time::Duration;

use coppice_catalog::{Table, Transaction};
use coppice_files::{FilesError, Target};
use coppice_volume::VolumeError;
use coppice_volume::keyed::Priority;
use coppice_volume::tables::{VOLUMES, VolumeId};
use futures::FutureExt;
use tokio::time::{Instant, sleep};

use super::{Bucket, Objects};
use crate::editor::Editor;
use crate::listing::AllKeys;
use crate::path::Path;
use crate::request::Got;
use crate::{
    Gateway, ObjectError, Reply, Result, Scope, Settings, Time, lifecycle, listing, record, uploads,
};

/// The volumes that have ever had Object Lock, and lifecycle rules: a restore can bring either back.
const WITH_LOCKS: Table<VolumeId, ()> = Table::new("object-lock");
const WITH_RULES: Table<VolumeId, ()> = Table::new("lifecycle");
const TICK: Duration = Duration::from_secs(5);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);
/// Writers wait while a step is read.
const KEYS_PER_STEP: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    Locks,
    Rules,
}

impl Objects {
    pub(super) async fn mark(&self, target: &Target, mark: Mark) -> Result<()> {
        let table = if mark == Mark::Locks { WITH_LOCKS } else { WITH_RULES };
        let marked = self.0.catalog.commit(table.put(&VolumeId(target.volume_id), &())).await;
        Ok(marked.map(drop).map_err(VolumeError::from)?)
    }

    /// A condition that holds until the volume is given Object Lock. `None` if it has ever had it.
    pub async fn while_lockless(
        &self,
        id: VolumeId,
    ) -> std::result::Result<Option<Transaction>, VolumeError> {
        let mark = self.0.catalog.get(&WITH_LOCKS, &id).await?;
        Ok(mark.is_none().then(|| WITH_LOCKS.require_absent(&id)))
    }

    /// A client that still reads a deleted object must not keep its bucket from being deleted.
    pub async fn end_downloads_if_empty(
        &self,
        volume_id: u64,
    ) -> std::result::Result<(), VolumeError> {
        for (handle, owner) in self.0.transfers.downloads_from(volume_id) {
            if !listing::is_empty(&owner.volume().view().await).await? {
                break;
            }
            self.0.transfers.remove(handle);
        }
        Ok(())
    }

    /// Ends forgotten transfers and applies lifecycle rules. Never returns.
    pub async fn run(self) {
        let forgetting = async {
            loop {
                sleep(TICK).await;
                self.0.transfers.remove_idle();
            }
        };
        let expiring = async {
            loop {
                sleep(TICK).await;
                let start = Instant::now();
                self.expire_all(self.now()).await;
                sleep(EXPIRY_INTERVAL.saturating_sub(start.elapsed())).await;
            }
        };
        tokio::join!(biased; forgetting, expiring);
    }

    /// Notes who has asked for the transfer that a reply begins, if it begins one.
    pub fn note_gateway(&self, reply: &Reply, gateway: Gateway) {
        if let Reply::Stage(handle) | Reply::Get(Got { rest: Some(handle), .. }) = reply {
            self.0.transfers.note_gateway(*handle, gateway);
        }
    }

    /// The other hosts that have transfers under way on a volume or its checkpoints.
    pub fn gateways_of(&self, volume_id: u64) -> BTreeSet<Gateway> {
        self.0.transfers.gateways_of(volume_id)
    }

    pub fn end_transfers_of(&self, gateway: Gateway) {
        self.0.transfers.remove_those_of(gateway);
    }

    pub(super) fn expire_soon(&self, target: &Target) {
        let (objects, target) = (self.clone(), target.clone());
        self.0.runtime.spawn(async move { objects.expire(&target, objects.now()).await }.boxed());
    }

    /// Applies the rules as of `now`, in each volume that no other host has open.
    pub async fn expire_all(&self, now: Time) {
        match self.volumes_with_rules().await {
            Ok(targets) => {
                for target in targets {
                    self.expire(&target, now).boxed().await;
                }
            }
            Err(error) => tracing::warn!(%error, "cannot find the buckets with lifecycle rules"),
        }
    }

    /// Removes the marks of deleted volumes on the way.
    async fn volumes_with_rules(&self) -> std::result::Result<Vec<Target>, VolumeError> {
        let (catalog, mut targets) = (&self.0.catalog, Vec::new());
        for (table, has_rules) in [(WITH_LOCKS, false), (WITH_RULES, true)] {
            for (id, ()) in catalog.list(&table).await? {
                match catalog.get(&VOLUMES, &id).await? {
                    None => drop(catalog.commit(table.delete(&id)).await?),
                    Some(volume) if has_rules => {
                        targets.push(Target { reference: volume.name.head(), volume_id: id.0 });
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(targets)
    }

    async fn expire(&self, target: &Target, now: Time) {
        let expired = match self.0.files.open(target).await {
            Ok(owner) => Bucket { objects: self, target, owner: &owner }.expire(now).await,
            Err(FilesError::Volume(VolumeError::OwnedElsewhere(_))) => Ok(()),
            Err(error) => Err(error.into()),
        };
        match expired {
            Ok(()) | Err(ObjectError::NoSuchBucket) => {}
            Err(error) => {
                tracing::warn!(bucket = %target.reference, %error, "cannot apply lifecycle rules")
            }
        }
    }
}

impl Bucket<'_> {
    async fn edit_at(&self, now: Time) -> Result<Editor<'_>> {
        Editor::begin(self.owner, self.target.volume_id, Priority::Upkeep, || now).await
    }

    /// Only what is due takes a transaction, which would recall a mount's delegation.
    async fn expire(&self, now: Time) -> Result<()> {
        let mut from = Some(Vec::new());
        while let Some(mut next) = from.take() {
            let (view, mut keys, mut due) = (self.owner.view().await?, AllKeys::new(), Vec::new());
            let settings = Settings::load(&view, self.target.volume_id).await?;
            if settings.rules.is_empty() {
                return Ok(());
            }
            for _ in 0..KEYS_PER_STEP {
                from = None;
                let Some(key) = keys.next(&view, &next).await? else { break };
                next = [key.as_bytes(), &[1]].concat();
                from = Some(next.clone());
                if lifecycle::chore(&view, &settings, &Path::parse(&key)?, now).await?.is_some() {
                    due.push(key);
                }
            }
            drop(view);
            if !due.is_empty() {
                let mut editor = self.edit_at(now).await?;
                for key in due {
                    while editor.do_chore(&Path::parse(&key)?).await? {}
                }
                editor.tree.commit().await?;
            }
            tokio::task::yield_now().await;
        }
        self.abort_old_uploads(now).await
    }

    async fn abort_old_uploads(&self, now: Time) -> Result<()> {
        let (mut scope, mut after) = (Scope { count: KEYS_PER_STEP, ..Scope::default() }, None);
        loop {
            let view = self.owner.view().await?;
            let settings = Settings::load(&view, self.target.volume_id).await?;
            let page = uploads::list(&view, &settings, &scope, after).await?;
            drop(view);
            for (key, upload) in page.entries.into_iter().filter_map(|(key, it)| Some((key, it?))) {
                if upload.expiry.is_some_and(|due| due.time <= now) {
                    let mut editor = self.edit_at(now).await?;
                    match editor.abort_upload(&key, upload.id, None).await {
                        Ok(()) | Err(ObjectError::NoSuchUpload) => editor.tree.commit().await?,
                        Err(error) => return Err(error),
                    }
                }
                (scope.marker, after) = (key, Some(upload.id));
            }
            if !page.is_truncated {
                return Ok(());
            }
        }
    }

    /// Gives a body to what was uploaded before versioning began, or a mount could overwrite it.
    pub(super) async fn keep_earlier_uploads(&self) -> Result<()> {
        let mut scope = Scope { count: KEYS_PER_STEP, ..Scope::default() };
        loop {
            let mut editor = self.edit(Priority::Upkeep).await?;
            let page = listing::keys(&editor.tree, &scope).await?;
            for (key, _) in page.entries {
                let path = Path::parse(&key)?;
                if record::shown(&editor.tree, &path).await?.is_some_and(|shown| shown.is_intact) {
                    editor.catch_up(&path).await?;
                }
                scope.marker = key;
            }
            editor.tree.commit().await?;
            if !page.is_truncated {
                return Ok(());
            }
        }
    }
}
