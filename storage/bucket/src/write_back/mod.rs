//! Passes over the queue of dirty inodes, each of which makes the bucket agree with the tree.

mod conflict;
mod delete;
mod intent;
mod moves;
mod put;
mod settle;
mod upload;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use coppice_files::Mirror;
use coppice_volume::VolumeName;
use coppice_volume::keyed::Source;
use futures::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::error::Result;
use crate::layout::{self, DIRTY, Dirty, all, value};
use crate::{BucketError, BucketMirror};

/// A file is written back when it has been quiet for the first time, or dirty for the second.
const QUIET_MS: u64 = 1000;
const DIRTY_MS_MAX: u64 = 10_000;
const INODES_PER_BATCH: usize = 1024;
const INODES_AT_ONCE: usize = 16;
const ROUNDS_MAX: usize = 8;
/// From this round on, what stands in the way is copied in and not waited for.
const INSISTING_ROUND: usize = 3;
const ROUND_PAUSE: Duration = Duration::from_millis(50);
const BACKOFF_MAX: Duration = Duration::from_secs(16);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(20);
/// How long a permission to discard waits for its deletion.
const DISCARD_TIME_MAX: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Schedule {
    is_running: bool,
    backoff: Duration,
    not_before: Option<Instant>,
    last_upkeep: Option<Instant>,
    discarding_since: Option<Instant>,
    /// Of the last pass.
    pub error: Option<String>,
}

impl Schedule {
    pub fn is_discarding(&self) -> bool {
        self.discarding_since.is_some_and(|since| since.elapsed() < DISCARD_TIME_MAX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Done,
    /// Something else must happen first, or has happened meanwhile.
    Again,
}

impl BucketMirror {
    pub(crate) fn start_pass(&self) {
        let schedule = &mut self.state.lock().schedule;
        if schedule.is_running || schedule.not_before.is_some_and(|time| Instant::now() < time) {
            return;
        }
        schedule.is_running = true;
        let this = self.clone();
        self.runtime().spawn(async move {
            _ = this.pass(false).boxed().await;
            this.state.lock().schedule.is_running = false;
        });
    }

    /// Returns when the bucket has all that had been written when it was called.
    pub async fn sync(&self) -> Result<()> {
        let (passed, owner) = (self.pass(true).boxed().await, self.owner()?);
        if layout::ledger(&self.volume.view().await).await?.conflicts > 0 {
            // A conflict renames a file behind the backs of mounts.
            owner.await_forgetting().await?;
        }
        passed
    }

    /// Lets the volume be deleted, in the next seconds, though the bucket lacks some of its writes.
    pub fn allow_discarding(&self, is_allowed: bool) {
        self.state.lock().schedule.discarding_since = is_allowed.then(Instant::now);
    }

    pub async fn require_synced(&self, name: &VolumeName) -> Result<()> {
        if !self.is_behind().await? {
            return Ok(());
        }
        let files = layout::ledger(&self.volume.view().await).await?.pending_files;
        Err(BucketError::Behind { name: name.clone(), files })
    }

    /// Drops the old objects that nothing needs any more.
    pub async fn collect(&self) -> Result<()> {
        let Ok(_turn) = self.passing.try_lock() else { return Ok(()) };
        self.state.lock().dependents = None;
        self.drop_unneeded_kept().await
    }

    async fn pass(&self, is_urgent: bool) -> Result<()> {
        let _turn = self.passing.lock().await;
        let passed = self.rounds(is_urgent).await;
        let schedule = &mut self.state.lock().schedule;
        let error = passed.as_ref().err().map(ToString::to_string);
        if let Some(error) = error.as_ref().filter(|_| schedule.error.is_none()) {
            tracing::warn!(
                error,
                "cannot write back to a bucket: the writes are kept, and tried again"
            );
        }
        let longer = (2 * schedule.backoff).clamp(Duration::from_secs(1), BACKOFF_MAX);
        schedule.backoff = if error.is_some() { longer } else { Duration::ZERO };
        (schedule.not_before, schedule.error) = (Some(Instant::now() + schedule.backoff), error);
        passed
    }

    async fn rounds(&self, is_urgent: bool) -> Result<()> {
        let (needs_upkeep, is_urgent_or_failing) = {
            let state = &mut *self.state.lock();
            state.dependents = None;
            let last = &mut state.schedule.last_upkeep;
            last.take_if(|last| last.elapsed() >= UPKEEP_INTERVAL);
            let needs_upkeep = last.is_none();
            last.get_or_insert_with(Instant::now);
            (needs_upkeep, is_urgent || state.schedule.error.is_some())
        };
        if needs_upkeep {
            self.drop_unneeded_kept().await?;
        }
        let (mut awaited, mut failure) = (None::<BTreeSet<u64>>, None);
        for round in 0..ROUNDS_MAX {
            let (again, error) = self.round(is_urgent_or_failing, awaited.as_ref(), round).await?;
            failure = failure.or(error);
            // A file may have been replaced before its turn, by one that the round has missed.
            if is_urgent && round == 0 && failure.is_none() {
                continue;
            }
            // Later writes do not keep a pass going.
            let again = awaited.map_or(again.clone(), |awaited| &awaited & &again);
            if again.is_empty() {
                return failure.map_or(Ok(()), Err);
            }
            awaited = Some(again);
            sleep(ROUND_PAUSE).await;
        }
        Err(failure.unwrap_or_else(|| BucketError::Restless(self.link.url(""))))
    }

    fn is_due(&self, dirty: &Dirty) -> bool {
        let now_ms = self.age_ms();
        dirty.tenure != self.tenure
            || now_ms >= dirty.last_ms + QUIET_MS
            || now_ms >= dirty.first_ms + DIRTY_MS_MAX
    }

    /// Returns the inodes that need another round, and the first failure. One file's failure does
    /// not hold up the others, but an outage ends the round.
    async fn round(
        &self,
        takes_all: bool,
        awaited: Option<&BTreeSet<u64>>,
        round: usize,
    ) -> Result<(BTreeSet<u64>, Option<BucketError>)> {
        let (mut again, mut failure, mut keys) = (BTreeSet::new(), None, all(DIRTY));
        if !layout::has_any(&self.volume.view().await, keys.clone()).await? {
            return Ok((again, failure));
        }
        if round == 0 && self.state.lock().schedule.error.is_some() {
            // Revoked credentials then cost one request, and not one for each file.
            self.link.probe().await?;
        }
        // A deleted file that nobody has open needs no copy.
        self.owner()?.drop_orphans().await?;
        self.expand_moves().await?;
        let unanswered = &AtomicUsize::new(0);
        let is_out = || unanswered.load(Ordering::Relaxed) >= INODES_AT_ONCE;
        while !keys.is_empty() && !is_out() {
            let mut due = Vec::new();
            for item in self.volume.view().await.take(&mut keys, INODES_PER_BATCH).await? {
                let is_due = takes_all || awaited.is_some() || self.is_due(&value(&item)?);
                due.extend(is_due.then_some(item.key.number));
            }
            let settle = |inode| async move {
                if is_out() {
                    return None;
                }
                let settled = self.settle(inode, round >= INSISTING_ROUND).boxed().await;
                match settled {
                    Err(BucketError::Unavailable { .. }) => {
                        _ = unanswered.fetch_add(1, Ordering::Relaxed)
                    }
                    Ok(_) if !self.link.is_out() => unanswered.store(0, Ordering::Relaxed),
                    _ => {}
                }
                Some((inode, settled))
            };
            let settling = stream::iter(Vec::from_iter(due.into_iter().map(settle)));
            let outcomes: Vec<_> = settling.buffer_unordered(INODES_AT_ONCE).collect().await;
            for (inode, settled) in outcomes.into_iter().flatten() {
                match settled {
                    Ok(progress) => again.extend((progress == Progress::Again).then_some(inode)),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
        }
        match failure {
            Some(failure) if is_out() => Err(failure),
            failure => Ok((again, failure)),
        }
    }
}
