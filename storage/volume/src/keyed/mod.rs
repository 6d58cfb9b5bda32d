//! Volumes of ordered keys, each with a small value or a run of bytes. File volumes are built on them.
//!
//! Nothing here knows what the keys mean. One transaction is one log record.

mod blob;
mod edit;
mod item;
mod key;
mod read;
mod source;
mod write;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use blob::Blob;
use coppice_tree::Diff;
pub use edit::Edit;
pub use item::{Content, Item, Place};
pub use key::{DATA, Key, NAME_BYTES_MAX};
pub use read::{Mark, View, zeroes};
pub use source::{Change, Changes, Draft, Found, Lookup, Source};
use tokio::sync::RwLock;
use tokio::time::timeout;
pub use write::{Priority, RUN_BYTES_MAX, Writer};

use crate::backing::Backing;
use crate::context::Context;
use crate::{Account, VolumeError};

const THROTTLE_TIME_MAX: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct KeyedVolume {
    context: Arc<Context>,
    backing: Backing,
    account: Arc<Account>,
    /// Held for writing while a record is applied, so that a view sees all of it or none.
    stillness: Arc<RwLock<()>>,
}

impl KeyedVolume {
    pub(crate) fn new(context: Arc<Context>, backing: Backing, account: Arc<Account>) -> Self {
        Self { context, backing, account, stillness: Arc::default() }
    }

    /// Waits a while for the quota's rates to allow a client's request. If they have not, nothing is
    /// spent, and whoever knows that the client is still allowed asks again. Hold no view or writer.
    #[must_use]
    pub async fn throttle(&self, ops: u64, bytes: u64) -> bool {
        if !self.account.has_rate() {
            return true;
        }
        let runtime = self.context.runtime();
        // A fixed time could fall in step with the rate, and favour one client for ever.
        let [chance] = runtime.random_bytes();
        let patience = THROTTLE_TIME_MAX.mul_f32(0.5 + f32::from(chance) / 512.0);
        Box::pin(timeout(patience, self.account.throttle(runtime, ops, bytes))).await.is_ok()
    }

    /// Counts against the rates what cannot wait for them.
    pub fn spend(&self, ops: u64, bytes: u64) {
        self.account.spend(ops, bytes);
    }

    pub fn has_rate(&self) -> bool {
        self.account.has_rate()
    }

    /// Fails if the quota has no room for a client's change. Hold no view or writer.
    pub async fn require_room(&self) -> Result<(), VolumeError> {
        if !self.account.is_limited() {
            return Ok(());
        }
        Box::pin(self.context.require_room(&self.account)).await
    }

    /// The least that the quota leaves. `None` if it does not limit space.
    pub fn room_bytes(&self) -> Option<u64> {
        self.account.room_bytes()
    }

    /// The same, but counted afresh if it is scarce. Hold no view or writer.
    pub async fn shown_room_bytes(&self) -> Option<u64> {
        Box::pin(self.context.shown_room_bytes(&self.account)).await
    }

    /// The disk space that data may still take in the volume's zones.
    pub fn spare_bytes(&self) -> Result<u64, VolumeError> {
        Ok(match self.backing.head() {
            Some(head) => head.spare_bytes()?,
            None => self.context.segments.spare_bytes(&coppice_log::ZoneSet::default())?,
        })
    }

    pub fn is_frozen(&self) -> bool {
        self.backing.head().is_none()
    }

    /// Why the volume has stopped for good, if it has: a failed sync, or a takeover.
    pub fn failure(&self) -> Option<VolumeError> {
        self.backing.failure()
    }

    /// Asks the catalog whether this host still owns the volume.
    pub async fn verify_claim(&self) -> Result<(), VolumeError> {
        let Some(head) = self.backing.head() else { return Ok(()) };
        head.check()?;
        Ok(head.verify_claim().await?)
    }

    /// Makes durable all that a view can see.
    pub async fn barrier(&self) -> Result<(), VolumeError> {
        let Some(head) = self.backing.head() else { return Ok(()) };
        head.barrier().await
    }

    /// Roughly: as of the last fold, and all that was written since.
    pub fn data_bytes(&self) -> u64 {
        let stack = self.backing.snapshot().stack();
        let unfolded = stack.tail_bytes() + self.backing.head().map_or(0, |head| head.tail_bytes());
        stack.root.map_or(0, |root| root.data_bytes()) + unfolded
    }
}

/// The keys at which two states differ, in order.
pub struct ItemChanges {
    context: Arc<Context>,
    diff: Diff<Item>,
}

impl ItemChanges {
    pub(crate) fn new(context: Arc<Context>, diff: Diff<Item>) -> Self {
        Self { context, diff }
    }

    pub async fn next(&mut self) -> Result<Option<Range<Key>>, VolumeError> {
        Ok(self.diff.next(&self.context.forest.items).await?)
    }
}
