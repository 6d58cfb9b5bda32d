//! Changes that mounts must hear of before they count as complete.

use std::collections::BTreeSet;
use std::sync::Arc;

use coppice_posix::layout::VOLUME;
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Changes, Found, Lookup, Priority, Source, Writer};
use futures::future::join_all;

use super::Owner;
use super::delegation::Rival;
use super::session::Session;
use crate::FilesError;

/// The sole right to change the volume. It reads the state with what it has staged.
pub struct Transaction<'a> {
    // Dropped in this order: mounts are told before the next writer starts.
    touched: Touched<'a>,
    writer: Writer<'a>,
    _rival: Rival<'a>,
}

/// Tells mounts of changes even if the transaction ends in an error, having applied some.
struct Touched<'a> {
    owner: &'a Owner,
    author: Option<&'a Session>,
    inodes: BTreeSet<u64>,
}

impl Touched<'_> {
    /// The orders to wait for.
    fn revoke(&mut self) -> Vec<(Arc<Session>, u64)> {
        let inodes = std::mem::take(&mut self.inodes);
        let revoke = |session: Arc<Session>| {
            if self.author.is_some_and(|author| author.id() == session.id()) {
                session.note(|now| inodes.iter().for_each(|inode| now.lease(*inode..inode + 1)));
                return None;
            }
            session.revoke(inodes.iter().copied()).map(|serial| (session, serial))
        };
        self.owner.sessions().into_iter().filter_map(revoke).collect()
    }
}

impl Drop for Touched<'_> {
    fn drop(&mut self) {
        if !self.inodes.is_empty() {
            self.revoke();
        }
    }
}

impl Owner {
    /// For a writer that is no mount. Poll this, and all that uses the transaction, to its end.
    pub async fn begin(&self, priority: Priority) -> Result<Transaction<'_>, FilesError> {
        self.admit(priority).await?;
        let rival = Rival::new(self, true);
        loop {
            if let Some(holder) = self.find_alive(|record| record.is_exclusive).await? {
                return Err(FilesError::CheckedOut(holder.place));
            }
            self.recall().await?;
            let writer = self.volume.writer(priority).await?;
            if !self.state.lock().sessions.values().any(|session| session.record.is_exclusive) {
                return Ok(Transaction::new(self, None, writer, rival));
            }
        }
    }

    async fn admit(&self, priority: Priority) -> Result<(), VolumeError> {
        if priority == Priority::Data { self.volume.require_room().await } else { Ok(()) }
    }

    /// While a session exists, no other can hold the delegation.
    pub(super) async fn begin_for<'a>(
        &'a self,
        author: &'a Session,
        priority: Priority,
    ) -> Result<Transaction<'a>, FilesError> {
        self.admit(priority).await?;
        let (rival, writer) = (Rival::new(self, false), self.volume.writer(priority).await?);
        author.check()?;
        Ok(Transaction::new(self, Some(author), writer, rival))
    }
}

impl<'a> Transaction<'a> {
    fn new(
        owner: &'a Owner,
        author: Option<&'a Session>,
        writer: Writer<'a>,
        rival: Rival<'a>,
    ) -> Self {
        Self { touched: Touched { owner, author, inodes: BTreeSet::new() }, writer, _rival: rival }
    }

    /// Adds changes that are applied whole or not at all. Each must lie within one object.
    pub async fn stage(&mut self, mut changes: Changes) -> Result<(), VolumeError> {
        if let Some(mirror) = self.touched.owner.mirror() {
            mirror.note(&self.writer, &mut changes).await?;
        }
        let objects = changes.changes().map(|change| change.keys().start.object);
        self.touched.inodes.extend(objects.filter(|object| *object != VOLUME));
        self.writer.stage(changes).await
    }

    /// Applies what is staged, and goes on.
    pub async fn apply(&mut self) -> Result<(), VolumeError> {
        self.writer.commit().await
    }

    /// Returns when every mount sees the changes. They are durable after the next barrier.
    pub async fn commit(mut self) -> Result<(), FilesError> {
        self.apply().await?;
        let (owner, orders) = (self.touched.owner, self.touched.revoke());
        drop(self.writer);
        let waits = orders.iter().map(|(session, serial)| owner.enforce(session, *serial));
        join_all(Vec::from_iter(waits)).await.into_iter().collect()
    }
}

impl Source for Transaction<'_> {
    type Error = VolumeError;

    fn resolve(&self, lookup: Lookup) -> impl Future<Output = Result<Found, VolumeError>> + Send {
        self.writer.resolve(lookup)
    }
}
