//! Giving a lone mount the right to run ahead, and taking it back.

use std::sync::Arc;
use std::time::Duration;

use coppice_posix::layout::{VOLUME, store, volume as facet};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Draft, Key, Priority};
use tokio::time::Instant;

use super::Owner;
use super::session::Session;
use crate::FilesError;
use crate::protocol::UNAPPLIED_BYTES_MAX;

/// After a write that came from no mount, more are expected for this long.
const OUTSIDER_PAUSE: Duration = Duration::from_secs(3);
/// Well above what a delegate can have answered by the time that it hears of its recall.
const MARGIN_BYTES: u64 = 4 * UNAPPLIED_BYTES_MAX as u64;

pub(super) fn delegate_key() -> Key {
    Key::new(VOLUME, facet::DELEGATE, 0)
}

/// Keeps the delegation from being given.
pub(super) struct Rival<'a> {
    owner: &'a Owner,
    is_outsider: bool,
}

impl<'a> Rival<'a> {
    pub fn new(owner: &'a Owner, is_outsider: bool) -> Self {
        owner.state.lock().rivals += 1;
        Self { owner, is_outsider }
    }
}

impl Drop for Rival<'_> {
    fn drop(&mut self) {
        let mut state = self.owner.state.lock();
        state.rivals -= 1;
        if self.is_outsider {
            state.last_outsider = Some(Instant::now());
        }
    }
}

impl Owner {
    pub(super) fn delegate(&self) -> Option<Arc<Session>> {
        self.state.lock().delegate.clone()
    }

    /// Returns when every operation that the delegate has answered is applied.
    pub(super) async fn drain(&self) -> Result<(), FilesError> {
        let Some(delegate) = self.delegate() else { return Ok(()) };
        self.enforce(&delegate, delegate.order(|_| {})).await
    }

    pub(super) async fn recall(&self) -> Result<(), FilesError> {
        if self.delegate().is_none() {
            return Ok(());
        }
        let _handover = self.handover.lock().await;
        self.recall_in_handover().await
    }

    pub(super) async fn recall_in_handover(&self) -> Result<(), FilesError> {
        let Some(delegate) = self.delegate() else { return Ok(()) };
        self.enforce(&delegate, delegate.order(|now| now.is_delegated = false)).await?;
        self.record_delegate(None).await?;
        self.state.lock().delegate = None;
        Ok(())
    }

    /// On a full disk writes must fail when they are made, and not after the mount has answered them.
    pub(super) fn is_disk_nearly_full(&self) -> bool {
        self.volume.spare_bytes().is_ok_and(|spare| spare < MARGIN_BYTES)
    }

    /// The same holds near the limit on space. Under a rate, a checkpoint would wait long for a delegate.
    pub(super) fn must_not_delegate(&self) -> bool {
        self.is_disk_nearly_full()
            || self.volume.has_rate()
            || self.volume.room_bytes().is_some_and(|room| room < MARGIN_BYTES)
    }

    /// What a delegate has answered is taken past the limit on space. One that streams on and on after
    /// its recall must keep the rest until there is room.
    pub(super) async fn admit_stream(&self, ops: u64, bytes: u64) -> Result<(), VolumeError> {
        self.volume.spend(ops, bytes);
        let room = self.volume.require_room().await;
        let overdraft_bytes = &mut self.state.lock().overdraft_bytes;
        match room {
            Ok(()) => *overdraft_bytes = 0,
            Err(error @ VolumeError::Quota(_)) if *overdraft_bytes >= MARGIN_BYTES => {
                return Err(error);
            }
            Err(_) => *overdraft_bytes += bytes,
        }
        Ok(())
    }

    pub(super) async fn review_delegation(&self) -> Result<(), FilesError> {
        let Ok(_handover) = self.handover.try_lock() else { return Ok(()) };
        let is_unwanted = |delegate: Arc<Session>| {
            let (is_delegated, expiry) = delegate.look(|now| (now.is_delegated, now.expiry));
            // The first is left by a handover that failed half-way.
            (!is_delegated || self.must_not_delegate()) && expiry > Instant::now()
        };
        if self.delegate().is_some_and(is_unwanted) {
            self.recall_in_handover().await?;
        }
        self.offer_in_handover().await
    }

    pub(super) async fn offer_in_handover(&self) -> Result<(), FilesError> {
        let session = {
            let mut state = self.state.lock();
            let is_quiet = state.last_outsider.is_none_or(|last| last.elapsed() >= OUTSIDER_PAUSE);
            let is_free = is_quiet
                && state.rivals == 0
                && state.delegate.is_none()
                && state.sessions.len() == 1;
            let lone =
                state.sessions.values().next().filter(|lone| is_free && !lone.record.read_only);
            let lone =
                lone.filter(|lone| lone.look(|now| !now.is_ended && now.expiry > Instant::now()));
            let Some(lone) = lone.filter(|_| !self.must_not_delegate()).cloned() else {
                return Ok(());
            };
            state.delegate.insert(lone).clone()
        };
        // Durable first: a new owner must know that operations may be on their way.
        self.record_delegate(Some(&session)).await?;
        self.volume.barrier().await?;
        session.order(|now| {
            now.is_delegated = true;
            now.lease(0..u64::MAX);
        });
        Ok(())
    }

    async fn record_delegate(&self, session: Option<&Session>) -> Result<(), FilesError> {
        let mut writer = self.volume.writer(Priority::Upkeep).await?;
        let mut draft = Draft::new(&writer);
        match session.filter(|session| session.check().is_ok()) {
            Some(session) => store(&mut draft, delegate_key(), &session.id()),
            None => draft.remove(delegate_key()),
        }
        writer.stage(draft.into_changes()).await?;
        Ok(writer.commit().await?)
    }
}
