//! Operations that were answered here, on their way to being durable.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use coppice_files::protocol::{Ask, Failure, Step, UNAPPLIED_BYTES_MAX};
use coppice_posix::{Operation, Outcome};
use coppice_volume::keyed::RUN_BYTES_MAX;
use smallvec::SmallVec;
use tokio::time::{Instant, sleep, timeout_at};

use crate::session::RETRY_PAUSE;
use crate::{MountError, Session};

/// Operations gather for this long, unless someone waits for them.
const LINGER: Duration = Duration::from_millis(4);
/// What nobody syncs is synced after this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const BATCH_BYTES: usize = 1 << 20;
const BATCHES_AT_ONCE_MAX: usize = 8;
/// What an operation takes beside its data, in memory and in the owner's time.
const OPERATION_BYTES: usize = 1 << 10;

struct Answered {
    number: u64,
    step: Step,
    outcome: Outcome,
    data: SmallVec<[Bytes; 1]>,
    /// The weight of all operations before this one.
    bytes_before: usize,
}

pub(crate) struct Backlog {
    /// In order. Numbers are missing where the owner has performed an operation.
    answered: VecDeque<Answered>,
    bytes: usize,
    bytes_max: usize,
    /// The last operation of either kind, and the last that was answered here.
    pub last: u64,
    pub last_answered: u64,
    /// How far operations have been sent to this owner, and to any.
    sent: u64,
    ever_sent: u64,
    applied: u64,
    pub durable: u64,
    /// Someone waits for the operations up to here.
    hurried: u64,
    unsent_since: Option<Instant>,
    unsynced_since: Option<Instant>,
    batches: usize,
    syncs: usize,
    /// Raised whenever the batches that are on their way stop counting.
    attempt: u64,
}

struct Batch {
    attempt: u64,
    after: u64,
    steps: Vec<(Step, Outcome)>,
    body: Vec<Bytes>,
    syncs: bool,
}

impl Backlog {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            answered: VecDeque::new(),
            bytes: 0,
            bytes_max,
            last: 0,
            last_answered: 0,
            sent: 0,
            ever_sent: 0,
            applied: 0,
            durable: 0,
            hurried: 0,
            unsent_since: None,
            unsynced_since: None,
            batches: 0,
            syncs: 0,
            attempt: 0,
        }
    }

    pub fn is_durable(&self) -> bool {
        self.answered.is_empty()
    }

    fn index_after(&self, number: u64) -> usize {
        self.answered.partition_point(|answered| answered.number <= number)
    }

    fn bytes_after(&self, number: u64) -> usize {
        self.answered.get(self.index_after(number)).map_or(0, |next| self.bytes - next.bytes_before)
    }

    pub fn has_room(&self) -> bool {
        let unapplied_max = UNAPPLIED_BYTES_MAX.min(self.bytes_max / 4);
        self.answered.front().is_none_or(|first| self.bytes - first.bytes_before < unapplied_max)
            || self.bytes_after(0) < self.bytes_max
                && self.bytes_after(self.applied) < unapplied_max
    }

    /// Returns whether the streaming task must look.
    pub fn push(&mut self, step: Step, outcome: Outcome, data: Bytes) -> bool {
        let (bytes_before, was_idle) = (self.bytes, self.unsent_since.is_none());
        self.bytes += data.len() + OPERATION_BYTES;
        if was_idle {
            let now = Instant::now();
            self.unsent_since = Some(now);
            self.unsynced_since.get_or_insert(now);
        }
        let unsent = self
            .answered
            .back_mut()
            .filter(|last| last.number == self.last && last.number > self.ever_sent);
        match unsent.and_then(|last| last.extend(&step, outcome).then_some(last)) {
            Some(last) => last.data.push(data),
            None => {
                self.last += 1;
                self.last_answered = self.last;
                let data = SmallVec::from_iter((!data.is_empty()).then_some(data));
                self.answered.push_back(Answered {
                    number: self.last,
                    step,
                    outcome,
                    data,
                    bytes_before,
                });
            }
        }
        was_idle || self.bytes / BATCH_BYTES != bytes_before / BATCH_BYTES
    }

    /// Starts again from what an owner says that it has.
    pub fn rewind(&mut self, applied: u64) {
        (self.applied, self.sent, self.hurried) = (applied, applied, self.last_answered);
        self.attempt += 1;
        self.unsent_since = (applied < self.last_answered).then(Instant::now);
    }

    /// The next operations, which may be none. It syncs if it reaches `sync_at`.
    fn take_batch(&mut self, sync_at: u64) -> Batch {
        let (mut steps, mut body, first) = (Vec::new(), Vec::new(), self.index_after(self.sent));
        let (after, start) = self
            .answered
            .get(first)
            .map_or((self.last_answered, 0), |next| (next.number - 1, next.bytes_before));
        for (answered, number) in self.answered.range(first..).zip(after + 1..) {
            if answered.number != number || answered.bytes_before - start >= BATCH_BYTES {
                break;
            }
            steps.push((answered.step.clone(), answered.outcome));
            body.extend_from_slice(&answered.data);
        }
        self.sent = self.sent.max(after + steps.len() as u64);
        self.ever_sent = self.ever_sent.max(self.sent);
        self.unsent_since.take_if(|_| self.sent >= self.last_answered);
        let syncs = self.sent >= sync_at;
        self.batches += 1;
        self.syncs += usize::from(syncs);
        Batch { attempt: self.attempt, after, steps, body, syncs }
    }

    /// A batch that is due now, or else when the next will be.
    fn due(&mut self) -> Result<Batch, Option<Instant>> {
        let now = Instant::now();
        let is_full = self.bytes_after(0) - self.bytes_after(self.sent) >= self.bytes_max / 4;
        let sync_time = self.unsynced_since.filter(|_| self.syncs == 0);
        let sync_time = sync_time.map(|since| if is_full { now } else { since + SYNC_INTERVAL });
        let is_urgent = self.hurried > self.sent
            || self.bytes_after(self.sent) >= BATCH_BYTES
            || !self.has_room();
        let send_time = self.unsent_since.map(|since| if is_urgent { now } else { since + LINGER });
        match send_time
            .into_iter()
            .chain(sync_time)
            .min()
            .filter(|_| self.batches < BATCHES_AT_ONCE_MAX)
        {
            Some(time) if time <= now => {
                let syncs = sync_time.is_some_and(|time| time <= now);
                Ok(self.take_batch(if syncs { 0 } else { u64::MAX }))
            }
            later => Err(later),
        }
    }

    /// Returns whether the batch counts.
    fn finish(&mut self, attempt: u64, reached: Option<u64>, syncs: bool) -> bool {
        self.batches -= 1;
        self.syncs -= usize::from(syncs);
        match reached {
            _ if attempt != self.attempt => return false,
            None => self.rewind(self.applied),
            Some(reached) => {
                self.applied = self.applied.max(reached);
                if syncs {
                    self.durable = self.durable.max(reached);
                    self.answered.drain(..self.index_after(reached));
                    self.unsynced_since = (!self.answered.is_empty()).then(Instant::now);
                }
            }
        }
        reached.is_some()
    }
}

impl Answered {
    /// Takes in a write that carries on where this one ends.
    fn extend(&mut self, step: &Step, outcome: Outcome) -> bool {
        use Operation::Write;
        let (Write { inode, length, clears_set_id, .. }, Outcome::WrittenAt(start)) =
            (&mut self.step.operation, self.outcome)
        else {
            return false;
        };
        let Write { inode: next, length: more, clears_set_id: clears, .. } = step.operation else {
            return false;
        };
        let follows = (next, clears) == (*inode, *clears_set_id)
            && outcome == Outcome::WrittenAt(start + u64::from(*length))
            && (*length + more) as usize <= RUN_BYTES_MAX;
        if follows {
            *length += more;
            self.step.time = step.time;
        }
        follows
    }
}

impl Session {
    /// Has all that was answered here sent at once, and returns the last of it.
    pub(crate) fn hurry_stream(&self) -> u64 {
        let backlog = &mut self.0.state.lock().backlog;
        backlog.hurried = backlog.last_answered;
        if backlog.sent < backlog.hurried {
            self.0.streamable.notify_one();
        }
        backlog.last_answered
    }

    pub(crate) async fn keep_streaming(self) {
        while self.failure().is_none() {
            let due = {
                let mut state = self.0.state.lock();
                if state.has_lease() { state.backlog.due() } else { Err(None) }
            };
            match due {
                Ok(batch) => drop(self.0.runtime.spawn(self.clone().send(batch))),
                Err(Some(time)) => _ = timeout_at(time, self.0.streamable.notified()).await,
                Err(None) => self.0.streamable.notified().await,
            }
        }
    }

    /// Returns whether it has synced.
    async fn send(self, batch: Batch) -> Result<bool, Failure> {
        let Batch { attempt, after, steps, body, syncs } = batch;
        let reached = after + steps.len() as u64;
        let sent = self.try_call::<()>(after, Ask::Stream { steps, syncs }, body).await;
        match &sent {
            Err(failure @ (Failure::Denied(_) | Failure::Refused(_))) => {
                self.fail(format!("the host cannot take operations that had returned: {failure}"));
            }
            Err(_) => sleep(RETRY_PAUSE).await,
            Ok(_) => {}
        }
        let reached = sent.is_ok().then_some(reached);
        let counts = self.0.state.lock().backlog.finish(attempt, reached, syncs);
        self.0.changed.notify_waiters();
        self.0.streamable.notify_one();
        sent.map(|_| counts && syncs)
    }

    /// Makes durable all that has returned here, and all that the owner has from anyone.
    pub async fn sync(&self) -> Result<(), MountError> {
        let (wanted, deadline) =
            (self.0.state.lock().backlog.last_answered, Instant::now() + self.0.options.outage_max);
        loop {
            let batch = self.until(|state| {
                let backlog = &state.backlog;
                // The delegation began with a barrier, and nobody else has written since.
                let is_durable = state.is_delegated
                    && state.last_performed <= state.last_synced
                    && backlog.answered.front().is_none_or(|first| first.number > wanted);
                let may_send = state.has_lease() && backlog.batches < 2 * BATCHES_AT_ONCE_MAX;
                (is_durable || may_send).then(|| {
                    (!is_durable).then(|| (state.backlog.take_batch(wanted), state.last_performed))
                })
            });
            let Some((batch, performed)) = batch.await? else { return Ok(()) };
            match self.0.runtime.complete(self.clone().send(batch)).await {
                Ok(true) => {
                    let mut state = self.0.state.lock();
                    state.last_synced = state.last_synced.max(performed);
                    return Ok(());
                }
                Err(Failure::Unavailable(cause)) if Instant::now() >= deadline => {
                    return Err(MountError::Offline(cause));
                }
                Ok(false) | Err(_) => {}
            }
        }
    }
}
