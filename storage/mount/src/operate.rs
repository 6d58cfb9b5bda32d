//! Operations: answered here with the delegation, and otherwise performed by the owner.

use std::future::ready;

use bytes::Bytes;
use coppice_files::protocol::{
    Ask, Failure, PERFORMS_AT_ONCE_MAX, Performed, SMALL_FILE_BYTES_MAX, Step,
};
use coppice_posix::layout::VOLUME;
use coppice_posix::{Lock, Operation, Outcome, Stop, apply};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Change, Content, Draft, Found, Item, Key, Lookup, Place, Source};
use futures::FutureExt;
use tokio::time::sleep;

use crate::births::Birth;
use crate::cache::Cache;
use crate::fetch::Asking;
use crate::session::RETRY_PAUSE;
use crate::state::State;
use crate::{MountError, Session};

/// An operation that needs more fetches than this is left to the owner.
const FETCHES_MAX: usize = 8;
/// Shorter writes stay in the cache wherever they are: the kernel does not keep part of a page.
const KEPT_WRITE_BYTES_MAX: usize = 8 << 10;

/// The cache as a view that never waits.
pub(crate) struct Known<'a>(pub &'a Cache);

pub(crate) enum Unknown {
    Key(Key),
    Malformed,
}

impl From<VolumeError> for Unknown {
    fn from(_: VolumeError) -> Self {
        Self::Malformed
    }
}

impl Source for Known<'_> {
    type Error = Unknown;

    fn resolve(&self, mut lookup: Lookup) -> impl Future<Output = Result<Found, Unknown>> + Send {
        self.0.consult(&mut lookup);
        let missing = lookup.first_open().map(|missing| Unknown::Key(missing.start.clone()));
        ready(missing.map_or_else(|| Ok(lookup.into_found()), Err))
    }
}

enum Next {
    Answer(Result<Outcome, MountError>),
    Fetch(Key),
    Perform(u64, Asking),
}

/// The bulk of a large file would push all else out of the cache.
fn without_bulk(mut change: Change) -> Change {
    if let Change::Put(Item { key, content: Content::Run { length, place } }) = &mut change
        && *length as usize > KEPT_WRITE_BYTES_MAX
        && key.number + u64::from(*length) > SMALL_FILE_BYTES_MAX
    {
        *place = Place::Owner;
    }
    change
}

impl Session {
    pub fn id(&self) -> u64 {
        self.0.state.lock().ticket.session
    }

    /// When it returns, every mount and gateway sees the effect. If it is dropped, it may still have one.
    pub async fn operate(&self, operation: Operation, data: Bytes) -> Result<Outcome, MountError> {
        let creates =
            matches!(operation, Operation::Create { .. } | Operation::CreateUnnamed { .. });
        let _birth = creates.then(|| Birth::new(self));
        let mut step = Step { operation, time: Default::default() };
        // How much a copy copies depends on what only the owner knows.
        let mut fetches_left =
            if matches!(step.operation, Operation::Copy { .. }) { 0 } else { FETCHES_MAX };
        loop {
            match self
                .until(|state| self.attempt(state, &mut step, &data, fetches_left > 0))
                .await?
            {
                Next::Answer(answer) => return answer,
                Next::Fetch(key) => drop(Box::pin(self.fetch(key, false)).await?),
                Next::Perform(number, asking) => {
                    let performed =
                        self.0.runtime.spawn(self.clone().perform(number, step, data, asking));
                    let gave_up = self.until(|_| None);
                    return tokio::select! {
                        biased;
                        done = performed => done.unwrap_or_else(|panic| Err(self.fail(panic))),
                        failure = gave_up => failure,
                    };
                }
            }
            fetches_left -= 1;
        }
    }

    /// `None` if it must wait.
    fn attempt(
        &self,
        state: &mut State,
        step: &mut Step,
        data: &Bytes,
        may_run_ahead: bool,
    ) -> Option<Next> {
        if state.is_leaving {
            return Some(Next::Answer(Err(MountError::Failed("the volume is unmounted".into()))));
        }
        if !state.has_lease() {
            return None;
        }
        step.time = self.0.runtime.now().into();
        if let Operation::Lock { lock, .. } = &mut step.operation {
            lock.session = state.ticket.session;
        }
        if state.is_delegated && may_run_ahead {
            // What the owner is performing is not in the cache yet.
            if !state.performing.is_empty() || !state.backlog.has_room() {
                self.0.streamable.notify_one();
                return None;
            }
            if let Some(next) = self.run_ahead(state, step, data) {
                return Some(next);
            }
        }
        let number = state.backlog.last + 1;
        if state
            .performing
            .first()
            .is_some_and(|oldest| number - oldest >= PERFORMS_AT_ONCE_MAX as u64)
        {
            return None;
        }
        state.backlog.last = number;
        state.performing.insert(number);
        Some(Next::Perform(number, Asking::new(self, state.cache.ask())))
    }

    fn run_ahead(&self, state: &mut State, step: &Step, data: &Bytes) -> Option<Next> {
        let known = Known(&state.cache);
        let mut draft = Draft::new(&known);
        let outcome =
            match apply(&mut draft, &step.operation, data.clone(), step.time).now_or_never()? {
                Ok(outcome) => outcome,
                Err(Stop::Refused(refusal)) => {
                    return Some(Next::Answer(Err(MountError::Refused(refusal))));
                }
                Err(Stop::Source(Unknown::Key(key))) => return Some(Next::Fetch(key)),
                Err(Stop::Source(Unknown::Malformed)) => return None,
            };
        let changes = draft.into_changes();
        if !changes.is_empty() {
            for change in changes.into_changes() {
                state.read_ahead.forget(change.keys().start.object);
                state.cache.change(without_bulk(change));
            }
            if state.backlog.push(step.clone(), outcome, data.clone()) {
                self.0.streamable.notify_one();
            }
        }
        Some(Next::Answer(Ok(outcome)))
    }

    /// It never gives up while the session lasts, as later operations wait for its number.
    async fn perform(
        self,
        number: u64,
        step: Step,
        data: Bytes,
        asking: Asking,
    ) -> Result<Outcome, MountError> {
        let (Performed { verdict, facts, revoked }, mut state) = loop {
            self.hurry_stream();
            let (ask, tenure) = (Ask::Perform(step.clone()), self.0.state.lock().tenure);
            match self.try_call(number - 1, ask, vec![data.clone()]).await {
                Ok((performed, _)) => {
                    let state = self.0.state.lock();
                    // An owner that is gone may have taken the operation with it.
                    if state.tenure == tenure {
                        break (performed, state);
                    }
                }
                Err(failure @ (Failure::Denied(_) | Failure::Refused(_))) => {
                    return Err(self.fail(failure));
                }
                Err(_) => sleep(RETRY_PAUSE).await,
            }
            self.failure().map_or(Ok(()), Err)?;
        };
        // Facts must not be laid over a state that lacks an earlier change: a new size over old
        // contents reads as zeroes.
        revoked.into_iter().for_each(|inode| state.forget_inode(inode));
        let is_in_turn = state.performing.first() == Some(&number);
        match facts.and_then(|facts| facts.into_changes(Bytes::new())) {
            None => state.forget_all(),
            Some(changes) => {
                let mut inodes =
                    Vec::from_iter(changes.iter().map(|change| change.keys().start.object));
                inodes.dedup();
                state.cache.learn(&asking.question, changes);
                for inode in inodes {
                    state.cache.outdate_answers(Key::of_object(inode));
                    state.read_ahead.forget(inode);
                    if !is_in_turn {
                        state.forget_inode(inode);
                    }
                }
                state.forget_inode(VOLUME);
            }
        }
        state.performing.remove(&number);
        state.last_performed = state.last_performed.max(number);
        drop(state);
        self.0.changed.notify_waiters();
        verdict.map_err(MountError::Refused)
    }

    /// A lock that stands in this one's way.
    pub async fn obstacle(&self, inode: u64, lock: Lock) -> Result<Option<Lock>, MountError> {
        let lock = Lock { session: self.id(), ..lock };
        let known = self.until(|state| {
            let is_sure = state.is_delegated && state.performing.is_empty();
            let look = || lock.obstacle(&Known(&state.cache), inode).now_or_never()?.ok();
            state.has_lease().then(|| is_sure.then(look).flatten())
        });
        match known.await? {
            Some(obstacle) => Ok(obstacle),
            None => Ok(self.ask(Ask::TestLock { inode, lock }).await?.0),
        }
    }

    /// Returns when the lock is worth another try. It takes nothing, so it may be dropped.
    pub async fn await_lock(&self, inode: u64, lock: Lock) -> Result<(), MountError> {
        let lock = Lock { session: self.id(), ..lock };
        let _place = self.0.lock_waits.acquire().await;
        self.ask::<bool>(Ask::AwaitLock { inode, lock }).await.map(drop)
    }
}
