//! Applying a mount's operations, each once and in order.

use std::collections::VecDeque;

use bytes::Bytes;
use coppice_log::LogError;
use coppice_posix::layout::{VOLUME, load, store, volume as facet};
use coppice_posix::{Lock, LockFamily, LockKind, Operation, Outcome, Refusal, Stop, apply};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Change, Changes, Draft, Key, Priority, RUN_BYTES_MAX, Source, Writer};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::Owner;
use super::session::Session;
use crate::FilesError;
use crate::protocol::{Facts, Failure, PERFORMS_AT_ONCE_MAX, POLL_TIME, Performed, Step};

/// Roughly what an operation stores beside its data.
const STEP_BYTES: u64 = 256;

type Verdict = Result<Outcome, Refusal>;

/// Stored in the same record as each operation.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub applied: u64,
    /// Of the operations up to `applied`, if the mount waits to hear them.
    verdicts: VecDeque<Verdict>,
}

impl Progress {
    pub fn at(applied: u64) -> Self {
        Self { applied, verdicts: VecDeque::new() }
    }
}

impl Performed {
    fn bare(verdict: Verdict) -> Self {
        Self { verdict, facts: None, revoked: Vec::new() }
    }
}

pub(super) fn progress_key(session: u64) -> Key {
    Key::new(VOLUME, facet::PROGRESS, session)
}

/// Checks what the rules cannot, and takes the operation's data off `body`.
fn admit(
    session: &Session,
    operation: &Operation,
    may_write: bool,
    body: &mut Bytes,
) -> Result<Bytes, FilesError> {
    let only_reads = match operation {
        Operation::Lock { lock, .. } if lock.session != session.id() => {
            return Err(FilesError::Protocol("another mount's lock"));
        }
        Operation::Lock { lock, .. } => {
            lock.kind != LockKind::Exclusive || lock.family == LockFamily::Flock
        }
        _ => false,
    };
    if !only_reads && (session.record.read_only || !may_write) {
        return Err(FilesError::ReadOnly);
    }
    if operation.data_bytes() > body.len().min(RUN_BYTES_MAX) {
        return Err(FilesError::Protocol("a write of the wrong length"));
    }
    Ok(body.split_to(operation.data_bytes()))
}

/// The changes of an operation, or none and the reason.
async fn judge(
    source: &impl Source<Error = VolumeError>,
    step: &Step,
    data: Bytes,
) -> Result<(Verdict, Changes), VolumeError> {
    let mut draft = Draft::new(source);
    match apply(&mut draft, &step.operation, data, step.time).await {
        Ok(outcome) => Ok((Ok(outcome), draft.into_changes())),
        Err(Stop::Refused(refusal)) => Ok((Err(refusal), Changes::default())),
        Err(Stop::Source(error)) => Err(error),
    }
}

fn with_progress(
    source: &impl Source,
    mut changes: Changes,
    session: &Session,
    progress: &Progress,
) -> Changes {
    let mut draft = Draft::new(source);
    store(&mut draft, progress_key(session.id()), progress);
    draft.into_changes().into_changes().for_each(|change| changes.apply(change));
    changes
}

async fn stored_progress(
    source: &impl Source<Error = VolumeError>,
    session: &Session,
) -> Result<Progress, FilesError> {
    load(source, progress_key(session.id())).await?.ok_or(FilesError::Fenced)
}

impl Owner {
    /// Applies the steps that follow operation `after`, and checks that the mount answered them right.
    pub(super) async fn stream(
        &self,
        session: &Session,
        after: u64,
        steps: Vec<(Step, Outcome)>,
        body: Bytes,
    ) -> Result<(), FilesError> {
        if session.look(|now| now.applied - after >= steps.len() as u64) {
            return Ok(());
        }
        session.note(|now| now.streams_at_work += 1);
        let streamed = async {
            let ops = steps.len() as u64;
            let admitted = self.admit_stream(ops, body.len() as u64 + ops * STEP_BYTES).await;
            if self.must_not_delegate() && session.look(|now| now.is_delegated) {
                session.order(|now| now.is_delegated = false);
            }
            admitted?;
            // These writes have returned already, so they may use the reserve. Few more will come.
            let priority =
                if self.is_disk_nearly_full() { Priority::Upkeep } else { Priority::Data };
            let mut writer = self.volume.writer(priority).await?;
            session.check()?;
            let applied = self.apply_stream(&mut writer, session, after, steps, body).await?;
            session.update(|now| now.applied = applied);
            Ok(())
        };
        let streamed = streamed.await;
        let fault = if let Err(FilesError::Volume(fault)) = &streamed { Some(fault) } else { None };
        session.note(|now| {
            (now.streams_at_work, now.stream_fault) = (now.streams_at_work - 1, fault.cloned())
        });
        streamed
    }

    async fn apply_stream(
        &self,
        writer: &mut Writer<'_>,
        session: &Session,
        after: u64,
        steps: Vec<(Step, Outcome)>,
        mut body: Bytes,
    ) -> Result<u64, FilesError> {
        // An earlier attempt may have failed part of the way.
        let mut applied = stored_progress(writer, session).await?.applied;
        let is_delegate = self.mirror().is_none()
            && self.delegate().is_some_and(|delegate| delegate.id() == session.id());
        let mut has_locks = false;
        for ((step, answered), number) in steps.into_iter().zip(after + 1..) {
            let data = admit(session, &step.operation, true, &mut body)?;
            if number <= applied {
                continue;
            }
            if !is_delegate {
                return Err(FilesError::Protocol("operations without the delegation"));
            }
            let (verdict, changes) = judge(writer, &step, data).await?;
            if verdict != Ok(answered) {
                tracing::error!(?verdict, ?answered, "a mount and its host disagree");
                return Err(FilesError::Protocol("an operation whose outcome is not the host's"));
            }
            has_locks |= matches!(step.operation, Operation::Lock { .. });
            writer.stage(with_progress(writer, changes, session, &Progress::at(number))).await?;
            applied = number;
        }
        writer.commit().await?;
        if has_locks {
            self.locks_changed.notify_waiters();
        }
        Ok(applied)
    }

    /// Runs the operation that follows operation `after`.
    pub(super) async fn perform(
        &self,
        session: &Session,
        after: u64,
        step: Step,
        may_write: bool,
        mut body: Bytes,
    ) -> Result<Performed, FilesError> {
        let data = admit(session, &step.operation, may_write, &mut body)?;
        if self.volume.is_frozen() {
            // It is a lock, and a checkpoint has nowhere to keep one.
            session.update(|now| now.applied = now.applied.max(after + 1));
            return Ok(Performed::bare(Err(Refusal::Unsupported)));
        }
        if let Operation::Lock { inode, lock } = &step.operation {
            self.live_obstacle(*inode, lock).await?;
        }
        let priority =
            if step.operation.needs_no_space() { Priority::Upkeep } else { Priority::Data };
        let performed = async {
            if let Some(mirror) = self.mirror() {
                mirror.prepare(&step.operation).await?;
            }
            self.try_perform(session, after, Ok((&step, data)), priority).await
        };
        // An operation that cannot succeed must still use up its number.
        let refusal = match performed.await {
            Err(FilesError::Volume(
                VolumeError::Log(LogError::NoSpace) | VolumeError::Quota(_),
            )) => Refusal::NoSpace,
            Err(error) => match Failure::from(error.clone()) {
                Failure::Refused(refusal) => refusal,
                _ => return Err(error),
            },
            performed => return performed,
        };
        self.try_perform(session, after, Err(refusal), Priority::Upkeep).await
    }

    async fn try_perform(
        &self,
        session: &Session,
        after: u64,
        work: Result<(&Step, Bytes), Refusal>,
        priority: Priority,
    ) -> Result<Performed, FilesError> {
        let mut transaction = self.begin_for(session, priority).await?;
        let mut progress = stored_progress(&transaction, session).await?;
        let performed = if let Some(later) = (progress.applied - after).checked_sub(1) {
            // A repeat. Its verdict is forgotten only after the mount has heard it.
            let verdict = progress.verdicts.iter().rev().nth(later as usize);
            Performed::bare(*verdict.ok_or(FilesError::OutOfTurn)?)
        } else {
            let (verdict, changes) = match work {
                Ok((step, data)) => judge(&transaction, step, data).await?,
                Err(refusal) => (Err(refusal), Changes::default()),
            };
            let mut facts = Facts::default();
            let of_inodes = |change: &&Change| change.keys().start.object != VOLUME;
            changes.changes().filter(of_inodes).for_each(|change| facts.add_change(change));
            self.mirror().inspect(|_| facts.uncount_subdirectories());
            let has_locks =
                changes.changes().all(|change| !of_inodes(&change)) && !changes.is_empty();
            progress.applied += 1;
            progress.verdicts.push_back(verdict);
            progress.verdicts.drain(..progress.verdicts.len().saturating_sub(PERFORMS_AT_ONCE_MAX));
            transaction.stage(with_progress(&transaction, changes, session, &progress)).await?;
            transaction.apply().await?;
            session.update(|now| now.applied = progress.applied);
            if has_locks {
                self.locks_changed.notify_waiters();
            }
            Performed { verdict, facts: Some(facts), revoked: session.revoked() }
        };
        let (committed, stands) = tokio::join!(biased; transaction.commit(), self.stand_by_reads());
        committed.and(stands).map(|()| performed)
    }

    /// What stands in a lock's way, once the locks of silent mounts have been broken.
    pub(super) async fn live_obstacle(
        &self,
        inode: u64,
        lock: &Lock,
    ) -> Result<Option<Lock>, FilesError> {
        if self.volume.is_frozen() {
            return Ok(None);
        }
        loop {
            let obstacle = lock.obstacle(&self.volume.view().await, inode).await?;
            let holder = obstacle.as_ref().filter(|held| held.session != lock.session);
            let holder =
                holder.and_then(|held| self.state.lock().sessions.get(&held.session).cloned());
            match holder.filter(|holder| holder.look(|now| now.expiry <= Instant::now())) {
                Some(silent) => self.enforce(&silent, silent.order(|_| {})).await?,
                None => return Ok(obstacle),
            }
        }
    }

    pub(super) async fn await_lock(&self, inode: u64, lock: &Lock) -> Result<bool, FilesError> {
        let deadline = Instant::now() + POLL_TIME;
        loop {
            let changed = self.locks_changed.notified();
            if self.live_obstacle(inode, lock).await?.is_none() {
                return Ok(true);
            }
            if timeout(deadline.duration_since(Instant::now()), changed).await.is_err() {
                return Ok(false);
            }
        }
    }
}
