//! `flock` and `fcntl` locks. They are stored like all else, so they outlast a restart of the host.

use std::ops::Range;

use coppice_volume::keyed::{Draft, Key, Source};
use serde::{Deserialize, Serialize};

use crate::layout::{VOLUME, decode, load, store, volume};
use crate::query::inode;
use crate::{Outcome, Stop};

/// So many fit one log record.
const LOCKS_PER_FILE_MAX: usize = 1024;
/// Releasing the middle of a lock makes two, and should not fail.
const LOCKS_FOR_RELEASES: usize = 128;

/// Locks of different families ignore each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LockFamily {
    Flock,
    Fcntl,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockKind {
    Shared,
    Exclusive,
    Release,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub session: u64,
    /// Which process or open file of that session.
    pub holder: u64,
    pub process: u32,
    pub family: LockFamily,
    pub kind: LockKind,
    pub bytes: Range<u64>,
}

pub(crate) fn key(inode: u64) -> Key {
    Key::new(VOLUME, volume::LOCKS, inode)
}

impl Lock {
    fn has_holder_of(&self, other: &Self) -> bool {
        (self.session, self.holder, self.family) == (other.session, other.holder, other.family)
    }

    fn conflicts_with(&self, held: &Self) -> bool {
        self.family == held.family
            && !self.has_holder_of(held)
            && self.kind != LockKind::Release
            && [self.kind, held.kind].contains(&LockKind::Exclusive)
            && self.bytes.start < held.bytes.end
            && held.bytes.start < self.bytes.end
    }

    /// A lock on the inode that stands in this one's way.
    pub async fn obstacle<S: Source>(
        &self,
        source: &S,
        inode: u64,
    ) -> Result<Option<Self>, S::Error> {
        let held: Vec<Self> = load(source, key(inode)).await?.unwrap_or_default();
        Ok(held.into_iter().find(|held| self.conflicts_with(held)))
    }
}

pub(crate) async fn set<S: Source>(
    draft: &mut Draft<'_, S>,
    number: u64,
    lock: &Lock,
) -> Result<Outcome, Stop<S::Error>> {
    ensure!(!lock.bytes.is_empty(), Invalid);
    let is_release = lock.kind == LockKind::Release;
    if !is_release {
        inode(draft, number).await?;
    }
    let old: Vec<Lock> = load(draft, key(number)).await?.unwrap_or_default();
    ensure!(!old.iter().any(|held| lock.conflicts_with(held)), Locked);
    let (mut all, mut new) = (Vec::new(), lock.clone());
    for held in &old {
        let (own, asked) = (&held.bytes, &lock.bytes);
        if !held.has_holder_of(lock) || own.end < asked.start || asked.end < own.start {
            all.push(held.clone());
        } else if held.kind == lock.kind {
            new.bytes = new.bytes.start.min(own.start)..new.bytes.end.max(own.end);
        } else {
            let rests = [own.start..asked.start, asked.end..own.end].into_iter();
            all.extend(
                rests.filter(|rest| !rest.is_empty()).map(|bytes| Lock { bytes, ..held.clone() }),
            );
        }
    }
    all.extend((!is_release).then_some(new));
    ensure!(
        all.len() <= LOCKS_PER_FILE_MAX + if is_release { LOCKS_FOR_RELEASES } else { 0 },
        TooManyLocks
    );
    if all != old {
        replace(draft, number, &all);
    }
    Ok(Outcome::Done)
}

fn replace<S: Source>(draft: &mut Draft<'_, S>, inode: u64, locks: &[Lock]) {
    if locks.is_empty() { draft.remove(key(inode)) } else { store(draft, key(inode), &locks) }
}

/// Releases a session's locks on the first locked inode from `from` on, and returns that inode.
pub async fn release_locks<S: Source>(
    draft: &mut Draft<'_, S>,
    session: u64,
    from: u64,
) -> Result<Option<u64>, S::Error> {
    let mut keys = key(from)..Key::of_facet(VOLUME, volume::LOCKS).end;
    let Some(item) = draft.take(&mut keys, 1).await?.pop() else { return Ok(None) };
    let mut locks: Vec<Lock> = decode(item.key.number, item.value())?;
    if locks.extract_if(.., |lock| lock.session == session).count() > 0 {
        replace(draft, item.key.number, &locks);
    }
    Ok(Some(item.key.number))
}
