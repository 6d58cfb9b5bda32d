//! No two live mounts hold locks that conflict, and those of dead mounts are broken in time.

use std::collections::BTreeMap;

use bytes::Bytes;
use coppice_mount::MountError;
use coppice_posix::{Lock, LockFamily, LockKind, Operation, ROOT, Refusal};
use tokio::time::Instant;

use super::{Mount, PATIENCE, Story};

const BYTES: u64 = 4;

/// What a mount holds of one byte of the root.
pub(super) type Table = BTreeMap<(usize, u64), LockKind>;

impl Story<'_> {
    pub(super) async fn lock(&self, mount: &Mount) {
        let start = self.dice.within(0..BYTES);
        let bytes = start..self.dice.within(start + 1..=BYTES);
        let kind = self.dice.one_of([LockKind::Shared, LockKind::Exclusive, LockKind::Release]);
        let conflicts = |other: &Mount, byte| {
            let held = self.locks.borrow().get(&(other.serial, byte)).copied();
            let clash =
                |held| kind != LockKind::Release && [held, kind].contains(&LockKind::Exclusive);
            other.serial != mount.serial && held.is_some_and(clash)
        };
        let mut rivals = self.mounts();
        rivals.retain(|other| bytes.clone().any(|byte| conflicts(other, byte)));
        let family = LockFamily::Fcntl;
        let lock = Lock { session: 0, holder: 1, process: 1, family, kind, bytes: bytes.clone() };
        let take = async {
            let began = Instant::now();
            loop {
                let operation = Operation::Lock { inode: ROOT, lock: lock.clone() };
                match mount.session.operate(operation, Bytes::new()).await {
                    Err(MountError::Refused(Refusal::Locked)) if rivals.is_empty() => {
                        assert!(began.elapsed() < PATIENCE, "a dead mount's lock is never broken");
                        mount.session.await_lock(ROOT, lock.clone()).await?;
                    }
                    Err(MountError::Refused(Refusal::Locked | Refusal::NoSpace)) => {
                        return Ok(false);
                    }
                    taken => break taken.map(drop)?,
                }
            }
            let mut table = self.locks.borrow_mut();
            table.extend(bytes.clone().map(|byte| ((mount.serial, byte), kind)));
            table.retain(|_, kind| *kind != LockKind::Release);
            mount.kernel.state.lock().has_locks = table.keys().any(|key| key.0 == mount.serial);
            Ok(true)
        };
        let Some(is_granted) = self.on(mount, take).await else { return };
        self.count("locks", if is_granted { "granted" } else { "refused" });
        for rival in rivals.iter().filter(|_| is_granted) {
            self.count("locks", "broken");
            self.await_failure(rival).await;
        }
    }
}
