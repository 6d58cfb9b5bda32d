//! One open volume or checkpoint whose files come from a bucket.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_files::protocol::Fetch;
use coppice_files::{FilesError, Mirror, Owner};
use coppice_posix::layout::store;
use coppice_posix::{Operation, ROOT};
use coppice_runtime::Runtime;
use coppice_volume::keyed::{Changes, Draft, Found, Key, KeyedVolume, Priority, View, Writer};
use coppice_volume::{Pinned, VolumeError};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::Instant;

use crate::layout::{self, LEDGER, UNLISTED, by_number};
use crate::link::Link;
use crate::listing::{Scanner, Written};
use crate::locks::Locks;
use crate::prefetch::Streak;
use crate::write_back::Schedule;
use crate::{BucketError, Buckets};

/// A pin keeps its volume's old data alive, so it is not held for long.
const PIN_TIME_MAX: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct BucketMirror(Arc<Shared>);

/// Locks are taken in the order of the fields, and the volume's writer last.
pub struct Shared {
    pub(crate) buckets: Buckets,
    pub(crate) link: Arc<Link>,
    pub(crate) volume: KeyedVolume,
    owner: Weak<Owner>,
    /// Only the source lists and writes back.
    pub(crate) is_source: bool,
    pub(crate) tenure: u64,
    opened: Instant,
    pub(crate) passing: tokio::sync::Mutex<()>,
    pub(crate) expanding: tokio::sync::Mutex<()>,
    pub(crate) directories: Locks<u64>,
    pub(crate) scanner: tokio::sync::Mutex<Scanner>,
    pub(crate) keys: Locks<String>,
    /// Held for writing during a checkpoint, and for reading while an object is replaced or a
    /// directory is added.
    pub(crate) gate: Arc<RwLock<()>>,
    pub(crate) state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub serial: u64,
    /// By directory, until when its listing is believed. Mounts cache the entries of no others.
    pub fresh: BTreeMap<u64, Instant>,
    /// Counts the calls of `refresh`, which a listing that began earlier does not satisfy.
    pub refreshes: u64,
    pub written: Written,
    pub streak: Streak,
    pub schedule: Schedule,
    /// An era, and whether any checkpoint or branch existed in it.
    pub dependents: Option<(u64, bool)>,
    pub kept: Option<(Arc<Pinned>, Instant)>,
    pub read_error: Option<String>,
}

impl Deref for BucketMirror {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl BucketMirror {
    pub(crate) async fn open(
        buckets: Buckets,
        link: Arc<Link>,
        owner: &Arc<Owner>,
    ) -> Result<Self, VolumeError> {
        let volume = owner.volume().clone();
        let is_source = owner.volume_id() == link.source && !volume.is_frozen();
        if is_source && !layout::has(&volume.view().await, by_number(LEDGER, 0)).await? {
            let mut writer = volume.writer(Priority::Upkeep).await?;
            let mut draft = Draft::new(&writer);
            layout::amend_ledger(&mut draft, |_| {}).await?;
            store(&mut draft, by_number(UNLISTED, ROOT), &"");
            writer.stage(draft.into_changes()).await?;
            writer.commit().await?;
        }
        Ok(Self(Arc::new(Shared {
            tenure: u64::from_le_bytes(buckets.runtime().random_bytes()),
            opened: Instant::now(),
            owner: Arc::downgrade(owner),
            buckets,
            link,
            volume,
            is_source,
            passing: Default::default(),
            expanding: Default::default(),
            directories: Default::default(),
            scanner: Default::default(),
            keys: Default::default(),
            gate: Default::default(),
            state: Default::default(),
        })))
    }

    /// `None` for a volume that has no bucket.
    pub fn of(owner: &Owner) -> Option<Self> {
        (&**owner.mirror()? as &dyn Any).downcast_ref().cloned()
    }

    pub fn is_source(&self) -> bool {
        self.is_source
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        self.buckets.runtime()
    }

    pub(crate) fn owner(&self) -> Result<Arc<Owner>, FilesError> {
        self.owner.upgrade().ok_or(FilesError::NewTenure)
    }

    pub(crate) fn age_ms(&self) -> u64 {
        self.opened.elapsed().as_millis() as u64
    }

    pub(crate) fn outdate(&self, inodes: &[u64]) {
        self.owner.upgrade().inspect(|owner| owner.outdate(inodes));
    }

    /// For records that must go on when the disk is nearly full, as they lead to freeing it.
    pub(crate) async fn writer(&self) -> Result<Writer<'_>, VolumeError> {
        self.volume.writer(Priority::Upkeep).await
    }

    /// A mount gets only an error number, so the cause is kept for `info`.
    pub(crate) fn report(&self, error: BucketError) -> FilesError {
        if !matches!(error, BucketError::Files(_)) {
            let message = error.to_string();
            if self.state.lock().read_error.replace(message.clone()) != Some(message) {
                tracing::warn!(%error, "cannot use a bucket");
            }
        }
        error.into()
    }
}

/// Applies one last transaction.
pub(crate) async fn commit(mut writer: Writer<'_>, changes: Changes) -> Result<(), VolumeError> {
    writer.stage(changes).await?;
    writer.commit().await
}

#[async_trait]
impl Mirror for BucketMirror {
    async fn reveal(&self, directory: u64) -> Result<(), FilesError> {
        self.freshen(directory, false).await.map_err(|error| self.report(error))
    }

    fn is_revealed(&self, directory: u64) -> bool {
        !self.is_source || self.is_fresh(directory)
    }

    async fn admit_write(&self, new_key_bytes: Option<usize>) -> Result<(), FilesError> {
        if self.is_source && new_key_bytes.is_some_and(|bytes| !self.link.can_name(bytes)) {
            return Err(FilesError::Refused(coppice_posix::Refusal::NameTooLong));
        }
        Ok(self.admit(new_key_bytes.is_some()).await?)
    }

    async fn localise(&self, inode: u64) -> Result<(), FilesError> {
        let base = layout::base(&self.volume.view().await, inode).await?;
        let Some(base) = base else { return Ok(()) };
        self.copy_in(inode, &base).await.map_err(|error| self.report(error))
    }

    async fn headers(&self, inode: u64) -> Result<Option<Vec<(String, String)>>, FilesError> {
        self.object_headers(inode).await.map_err(|error| self.report(error))
    }

    async fn prepare_fetch(&self, fetch: &Fetch) -> Result<(), FilesError> {
        self.bring_in(fetch).await.map_err(|error| self.report(error))
    }

    async fn screen(
        &self,
        view: &View<'_>,
        fetch: &Fetch,
        found: &mut Found,
    ) -> Result<Vec<Range<Key>>, VolumeError> {
        self.screen_page(view, fetch, found).await
    }

    async fn prepare(&self, operation: &Operation) -> Result<(), FilesError> {
        self.prepare_operation(operation).await.map_err(|error| self.report(error))
    }

    async fn note(&self, before: &Writer<'_>, changes: &mut Changes) -> Result<(), VolumeError> {
        if self.is_source { self.note_changes(before, changes).await } else { Ok(()) }
    }

    async fn read(&self, inode: u64, bytes: Range<u64>) -> Result<Vec<Bytes>, FilesError> {
        self.read_file(inode, bytes).await.map_err(|error| self.report(error))
    }

    fn tend(&self) {
        self.state.lock().kept.take_if(|(_, since)| since.elapsed() > PIN_TIME_MAX);
        if self.is_source {
            self.expire_listings();
            self.start_pass();
        }
    }

    async fn is_behind(&self) -> Result<bool, VolumeError> {
        if !self.is_source || self.state.lock().schedule.is_discarding() {
            return Ok(false);
        }
        Ok(layout::ledger(&self.volume.view().await).await?.pending_files > 0)
    }
}
