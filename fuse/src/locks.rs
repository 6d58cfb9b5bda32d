//! Locks, and the closes that release them.

use coppice_mount::MountError;
use coppice_posix::{Lock, LockFamily, LockKind, Operation, Refusal};
use foldhash::HashMap;
use fuser::{Errno, FileHandle, LockOwner, LockType};

use crate::FileSystem;
use crate::requests::Interrupt;
use crate::translate::{Answer, Fault};

/// By inode, those who may hold a lock on it.
#[derive(Default)]
pub struct Holders(HashMap<u64, Vec<Holder>>);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Holder {
    owner: u64,
    family: LockFamily,
    /// The open file that it was taken through.
    handle: FileHandle,
}

impl Holders {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_any_on(&self, inode: u64) -> bool {
        self.0.contains_key(&inode)
    }

    /// Returns whether it is new.
    fn add(&mut self, inode: u64, holder: Holder) -> bool {
        let holders = self.0.entry(inode).or_default();
        let is_new = !holders.contains(&holder);
        holders.extend(is_new.then_some(holder));
        is_new
    }

    /// Those of the chosen whose owner has locked through no other open file.
    fn take(&mut self, inode: u64, is_chosen: impl Fn(&Holder) -> bool) -> Vec<Holder> {
        let Some(holders) = self.0.get_mut(&inode) else { return Vec::new() };
        let mut taken: Vec<_> = holders.extract_if(.., |holder| is_chosen(holder)).collect();
        taken.retain(|gone| {
            holders.iter().all(|left| (left.owner, left.family) != (gone.owner, gone.family))
        });
        if holders.is_empty() {
            self.0.remove(&inode);
        }
        taken
    }
}

/// The kernel names a range by its first and last byte.
pub fn lock(
    family: LockFamily,
    LockOwner(holder): LockOwner,
    (first, last): (u64, u64),
    kind: LockType,
    process: u32,
) -> Lock {
    let kind = match kind {
        LockType::Read => LockKind::Shared,
        LockType::Write => LockKind::Exclusive,
        LockType::Unlock => LockKind::Release,
    };
    Lock { session: 0, holder, process, family, kind, bytes: first..last.saturating_add(1) }
}

pub const WHOLE_FILE: (u64, u64) = (0, i64::MAX as u64);

impl FileSystem {
    async fn set_lock(&self, inode: u64, lock: Lock) -> Result<(), MountError> {
        self.session.operate(Operation::Lock { inode, lock }, Default::default()).await.map(drop)
    }

    /// It waits for the lock if it is given a way to be interrupted.
    pub async fn lock(
        &self,
        inode: u64,
        handle: FileHandle,
        lock: Lock,
        interrupt: Option<Interrupt>,
    ) -> Answer<()> {
        let (owner, family) = (lock.holder, lock.family);
        let holder = Holder { owner, family, handle };
        if lock.kind == LockKind::Release {
            if lock.bytes == (WHOLE_FILE.0..WHOLE_FILE.1 + 1) {
                self.caches
                    .holders
                    .lock()
                    .take(inode, |other| (other.owner, other.family) == (owner, family));
            }
            return Ok(self.set_lock(inode, lock).await?);
        }
        loop {
            // Before, so that a close cannot miss it; and after, as another thread may have taken it off.
            let is_new = self.caches.holders.lock().add(inode, holder);
            let set = self.set_lock(inode, lock.clone()).await;
            match &set {
                Err(MountError::Refused(_)) if is_new => {
                    drop(self.caches.holders.lock().take(inode, |other| *other == holder))
                }
                Err(MountError::Refused(_)) => {}
                _ => drop(self.caches.holders.lock().add(inode, holder)),
            }
            match (set, &interrupt) {
                (Err(MountError::Refused(Refusal::Locked)), Some(interrupt)) => {
                    if family == LockFamily::Flock {
                        // As Linux does. Two who both convert a shared lock would wait for ever.
                        self.set_lock(inode, Lock { kind: LockKind::Release, ..lock.clone() })
                            .await?;
                    }
                    tokio::select! {
                        biased;
                        () = interrupt.came() => return Err(Fault(Errno::EINTR)),
                        waited = self.session.await_lock(inode, lock.clone()) => waited?,
                    }
                }
                (set, _) => return Ok(set?),
            }
        }
    }

    /// First byte, last byte, kind and process of a lock that stands in this one's way.
    pub async fn obstacle(&self, inode: u64, lock: Lock) -> Answer<(u64, u64, LockType, u32)> {
        let Some(held) = self.session.obstacle(inode, lock).await? else {
            return Ok((0, 0, LockType::Unlock, 0));
        };
        let kind = if held.kind == LockKind::Shared { LockType::Read } else { LockType::Write };
        // Another machine's number would name a stranger here.
        let process = if held.session == self.session.id() { held.process } else { 0 };
        Ok((held.bytes.start, (held.bytes.end - 1).min(WHOLE_FILE.1), kind, process))
    }

    /// A process that closes any descriptor of a file loses its `fcntl` locks on it.
    pub async fn flush(&self, inode: u64, LockOwner(owner): LockOwner) -> Answer<()> {
        self.release_where(inode, |holder| {
            (holder.owner, holder.family) == (owner, LockFamily::Fcntl)
        })
        .await?;
        self.session.failure().map_or(Ok(()), |failure| Err(failure.into()))
    }

    pub async fn release(&self, inode: u64, handle: FileHandle) -> Answer<()> {
        let released = self.release_where(inode, |holder| holder.handle == handle).await;
        self.caches.closed(inode);
        released
    }

    async fn release_where(&self, inode: u64, is_chosen: impl Fn(&Holder) -> bool) -> Answer<()> {
        let holders = self.caches.holders.lock().take(inode, is_chosen);
        for Holder { owner, family, .. } in holders {
            let release = lock(family, LockOwner(owner), WHOLE_FILE, LockType::Unlock, 0);
            // Nobody would try again, and others would wait for ever.
            while let Err(error) = self.set_lock(inode, release.clone()).await {
                if !matches!(error, MountError::Offline(_)) {
                    return Err(error.into());
                }
                tokio::time::sleep(coppice_files::protocol::POLL_TIME).await;
            }
        }
        Ok(())
    }
}
