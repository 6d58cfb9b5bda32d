//! How sessions begin and end. They are stored, so that a new owner knows whom to wait for.

use std::sync::Arc;
use std::time::Duration;

use coppice_posix::layout::{VOLUME, decode, load, store, volume as facet};
use coppice_posix::release_locks;
pub use coppice_types::Mount;
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Draft, Key, Priority, Source};
use futures::FutureExt;
use futures::future::join_all;
use tokio::time::{Instant, sleep_until};

use super::Owner;
use super::delegation::{Rival, delegate_key};
use super::operations::{Progress, progress_key};
use super::session::{Record, Session, Standing};
use crate::FilesError;
use crate::protocol::{Identity, Join, Ticket};

const SESSIONS_MAX: usize = 1024;
const PLACE_CHARACTERS_MAX: usize = 256;
/// A silent mount that holds nobody up keeps its session for this long.
const SILENCE_MAX: Duration = Duration::from_secs(3600);

fn session_key(session: u64) -> Key {
    Key::new(VOLUME, facet::SESSIONS, session)
}

impl Owner {
    pub fn mounts(&self) -> Vec<Mount> {
        let describe = |session: Arc<Session>| Mount {
            place: session.record.place.clone(),
            read_only: session.record.read_only,
            exclusive: session.record.is_exclusive,
            delegated: session.look(|now| now.is_delegated) && self.mirror().is_none(),
            responsive: session.look(|now| now.expiry > Instant::now()),
        };
        self.sessions().into_iter().map(describe).collect()
    }

    pub(super) async fn recover_sessions(&self) -> Result<(), FilesError> {
        if self.volume.is_frozen() {
            return Ok(());
        }
        let (view, mut inherited) = (self.volume.view().await, Vec::new());
        let delegate: Option<u64> = load(&view, delegate_key()).await?;
        for item in view.take(&mut Key::of_facet(VOLUME, facet::SESSIONS), usize::MAX).await? {
            let (id, record): (u64, Record) = (item.key.number, decode(VOLUME, item.value())?);
            if (record.volume_id, record.lineage)
                != (self.identity.volume_id, self.identity.lineage)
            {
                inherited.push(id);
                continue;
            }
            let progress: Progress = load(&view, progress_key(id)).await?.unwrap_or_default();
            let (session, mut state) =
                (Arc::new(Session::new(record, progress.applied)), self.state.lock());
            if delegate == Some(id) {
                session.note(|now| now.is_delegated = true);
                state.delegate = Some(session.clone());
            }
            session.note(|now| now.lease(0..u64::MAX));
            state.sessions.insert(id, session);
        }
        drop(view);
        for id in inherited {
            self.erase_session(id).await?;
        }
        Ok(())
    }

    pub(super) fn session(&self, ticket: &Ticket) -> Result<Arc<Session>, FilesError> {
        let session = self.state.lock().sessions.get(&ticket.session).cloned();
        session.filter(|session| session.record.ticket == *ticket).ok_or(FilesError::Fenced)
    }

    pub(super) async fn join(
        &self,
        ticket: Ticket,
        applied: u64,
        join: Join,
    ) -> Result<Identity, FilesError> {
        if join.resumes.is_some_and(|identity| identity != self.identity) {
            return Err(FilesError::Fenced);
        }
        let (rival, handover) = (Rival::new(self, false), self.handover.lock().await);
        if self.state.lock().sessions.contains_key(&ticket.session) {
            // The reply was lost, perhaps before the session was durable.
            self.volume.barrier().await?;
            return self.session(&ticket).map(|_| self.identity);
        }
        if self.state.lock().ended.contains(&ticket.session) {
            return Err(FilesError::Fenced);
        }
        let read_only = join.read_only || self.volume.is_frozen();
        let is_exclusive = join.is_exclusive && !read_only;
        let excludes =
            |other: &Record| !read_only && !other.read_only && (is_exclusive || other.is_exclusive);
        if let Some(Record { is_exclusive, place, .. }) = self.find_alive(excludes).await? {
            return Err(if is_exclusive {
                FilesError::CheckedOut(place)
            } else {
                FilesError::HasWriter(place)
            });
        }
        if self.sessions().len() >= SESSIONS_MAX
            && self.find_alive(|_| true).await?.is_some()
            && self.sessions().len() >= SESSIONS_MAX
        {
            return Err(FilesError::TooManyMounts(SESSIONS_MAX));
        }
        self.recall_in_handover().await?;

        let place =
            join.place.chars().filter(|it| !it.is_control()).take(PLACE_CHARACTERS_MAX).collect();
        let Identity { volume_id, lineage, .. } = self.identity;
        let record = Record { ticket, volume_id, lineage, read_only, is_exclusive, place };
        let session = Arc::new(Session::new(record, applied));
        if !self.volume.is_frozen() {
            let mut writer = self.volume.writer(Priority::Upkeep).await?;
            let mut draft = Draft::new(&writer);
            store(&mut draft, session_key(ticket.session), &session.record);
            store(&mut draft, progress_key(ticket.session), &Progress::at(applied));
            writer.stage(draft.into_changes()).await?;
            writer.commit().await?;
        }
        self.state.lock().sessions.insert(ticket.session, session);
        drop(rival);
        self.offer_in_handover().await?;
        drop(handover);
        self.volume.barrier().await?;
        Ok(self.identity)
    }

    /// One of the chosen sessions that answers. Those that are silent are ended.
    pub(super) async fn find_alive(
        &self,
        is_chosen: impl Fn(&Record) -> bool,
    ) -> Result<Option<Record>, FilesError> {
        let chosen = self.sessions().into_iter().filter(|session| is_chosen(&session.record));
        let ask = |session: Arc<Session>| async move {
            self.enforce(&session, session.order(|_| {})).await?;
            Ok(session.check().ok().map(|()| session.record.clone()))
        };
        let answers: Result<Vec<_>, FilesError> =
            join_all(Vec::from_iter(chosen.map(ask))).await.into_iter().collect();
        Ok(answers?.into_iter().flatten().next())
    }

    /// Fails while a mount is alive.
    pub(crate) async fn require_unmounted(&self) -> Result<(), FilesError> {
        let Some(Record { place, .. }) = self.find_alive(|_| true).await? else { return Ok(()) };
        Err(VolumeError::Mounted { reference: self.attachment.reference.clone(), place }.into())
    }

    /// Returns when the mount has obeyed, or has been fenced for its silence.
    pub(super) async fn enforce(&self, session: &Session, serial: u64) -> Result<(), FilesError> {
        if session.obeys(serial).await {
            return Ok(());
        }
        // Writes that have returned must not be lost because the host cannot take them just now.
        let is_excused = |now: &Standing| !now.is_ended && now.expiry > Instant::now();
        let excuse = session.look(|now| now.stream_fault.clone().filter(|_| is_excused(now)));
        if let Some(fault) = excuse.filter(|_| !session.record.read_only) {
            return Err(fault.into());
        }
        // Nor because it cannot renew leases.
        self.confirm_claim().await?;
        if session.check().is_ok() && !session.look(|now| now.has_exited) {
            let (reference, place) = (&self.attachment.reference, &session.record.place);
            tracing::warn!(%reference, place, "fencing a silent mount: what it has not sent is lost");
        }
        self.end_session(session).boxed().await
    }

    pub(super) async fn leave(&self, session: &Session) -> Result<(), FilesError> {
        // First, so that a mount which finds its session gone has lost nothing by it.
        self.volume.barrier().await?;
        session.update(|now| (now.expiry, now.is_ended) = (Instant::now(), true));
        self.end_session(session).boxed().await
    }

    pub(super) async fn end_forgotten_sessions(&self) -> Result<(), FilesError> {
        for session in self.sessions() {
            let silence_max = if self.volume.is_frozen() { Duration::ZERO } else { SILENCE_MAX };
            if session.look(|now| now.is_ended || now.expiry.elapsed() > silence_max) {
                self.end_session(&session).await?;
            }
        }
        Ok(())
    }

    async fn end_session(&self, session: &Session) -> Result<(), FilesError> {
        session.update(|now| now.is_ended = true);
        sleep_until(session.look(|now| now.expiry)).await;
        if !self.volume.is_frozen() {
            self.erase_session(session.id()).await?;
        }
        let mut state = self.state.lock();
        if state.sessions.remove(&session.id()).is_some() {
            state.ended.truncate(SESSIONS_MAX);
            state.ended.push_front(session.id());
        }
        state.delegate.take_if(|delegate| delegate.id() == session.id());
        self.locks_changed.notify_waiters();
        Ok(())
    }

    /// A crash in the middle must not leave a session that has quietly lost its locks, nor locks
    /// without a session. So it is first marked as nobody's, which a new owner finishes off.
    async fn erase_session(&self, id: u64) -> Result<(), FilesError> {
        let mut writer = self.volume.writer(Priority::Upkeep).await?;
        let Some(record) = load::<Record, _>(&writer, session_key(id)).await? else {
            return Ok(());
        };
        let mut draft = Draft::new(&writer);
        store(&mut draft, session_key(id), &Record { lineage: u64::MAX, ..record });
        if load(&draft, delegate_key()).await? == Some(id) {
            draft.remove(delegate_key());
        }
        writer.stage(draft.into_changes()).await?;
        let mut next = Some(0);
        while let Some(from) = next {
            let mut draft = Draft::new(&writer);
            next = release_locks(&mut draft, id, from).await?.map(|inode| inode + 1);
            if next.is_none() {
                draft.remove(session_key(id));
                draft.remove(progress_key(id));
            }
            writer.stage(draft.into_changes()).await?;
        }
        Ok(writer.commit().await?)
    }
}
