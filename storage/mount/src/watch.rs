//! Renewing the lease, and carrying out the owner's orders.

use std::sync::Arc;
use std::time::Duration;

use coppice_files::protocol::{Ask, Failure, Orders, Watch};
use coppice_posix::layout::VOLUME;
use tokio::time::{Instant, sleep, timeout_at};

use crate::session::{RETRY_PAUSE, join};
use crate::{Kernel, MountError, Session, Stale};

const INVALIDATION_TIME_MIN: Duration = Duration::from_millis(100);
const WRITES_LOST: &str = "writes that had returned but were not synced may be lost, after a power cut or a disk fault on the host";

impl Session {
    pub(crate) async fn keep_watching(self, kernel: Arc<dyn Kernel>) {
        let mut watch = Watch::default();
        while self.failure().is_none() {
            let asked = Instant::now();
            let went = match self.try_call::<Orders>(0, Ask::Watch(watch.clone()), Vec::new()).await
            {
                Ok((orders, _)) => self.obey(orders, asked, &mut watch, &*kernel).await,
                Err(Failure::Fenced) => self.rejoin(&*kernel).await,
                Err(failure @ (Failure::Denied(_) | Failure::Refused(_))) => {
                    Err(MountError::Failed(failure.to_string()))
                }
                Err(failure) => Err(MountError::Offline(failure.to_string())),
            };
            match went {
                Ok(()) => {}
                Err(MountError::Offline(cause)) => {
                    self.0.state.lock().trouble = cause;
                    self.0.changed.notify_waiters();
                    sleep(RETRY_PAUSE).await;
                }
                Err(failure) => drop(self.fail(failure)),
            }
        }
        kernel.invalidate(Stale::All).await;
    }

    async fn obey(
        &self,
        orders: Orders,
        asked: Instant,
        watch: &mut Watch,
        kernel: &dyn Kernel,
    ) -> Result<(), MountError> {
        let (stale, is_recalled, is_news, old_lease) = {
            let state = &mut *self.0.state.lock();
            let is_new_tenure = state.tenure != orders.tenure;
            let mut stale =
                (!orders.revoked.is_empty()).then(|| Stale::Inodes(orders.revoked.clone()));
            if is_new_tenure {
                // Only a delegate has seen nothing but its own operations, and can send them again.
                let may_have_lost =
                    state.identity.continuity != orders.continuity && !state.is_delegated;
                if may_have_lost || orders.applied < state.last_performed.max(state.backlog.durable)
                {
                    return Err(MountError::Failed(WRITES_LOST.into()));
                }
                (state.tenure, state.identity.continuity) = (orders.tenure, orders.continuity);
                state.backlog.rewind(orders.applied);
                if !(state.is_delegated && orders.is_delegated) {
                    state.forget_all();
                    stale = Some(Stale::All);
                }
            }
            orders.revoked.iter().for_each(|inode| state.forget_inode(*inode));
            if orders.is_delegated && !state.is_delegated {
                state.forget_inode(VOLUME);
                state.is_delegated = true;
            }
            state.is_recalled = state.is_alone && !orders.is_alone;
            state.is_alone |= orders.is_alone;
            state.revocations += u64::from(stale.is_some());
            let old_lease = state.lease;
            state.lease = old_lease.max(asked + orders.lease);
            (stale, state.is_recalled, is_new_tenure || orders.serial != watch.obeyed, old_lease)
        };
        self.0.changed.notify_waiters();
        self.0.streamable.notify_one();
        if !is_news {
            return Ok(());
        }
        if is_recalled {
            // Past the old lease the kernel has dropped them by itself.
            _ = timeout_at(old_lease, kernel.expire_names()).await;
            let mut state = self.0.state.lock();
            (state.is_delegated, state.is_alone, state.is_recalled) = (false, false, false);
        }
        if let Some(stale) = stale {
            // A reader's names wait for a lookup, which may be waiting for the next watch.
            let deadline = old_lease.max(Instant::now() + INVALIDATION_TIME_MIN);
            _ = timeout_at(deadline, kernel.invalidate(stale)).await;
        }
        // In this order: what was done to an orphan before its release must arrive before its end.
        let mut held = self.0.state.lock().births.among(&orders.orphans);
        if !orders.orphans.is_empty() {
            let mut others = orders.orphans;
            others.retain(|orphan| held.binary_search(orphan).is_err());
            held.extend(kernel.held(others));
            held.sort_unstable();
        }
        *watch = Watch { obeyed: orders.serial, answered: self.hurry_stream(), held };
        self.0.changed.notify_waiters();
        Ok(())
    }

    /// A mount that was fenced may begin again if that has cost it nothing.
    async fn rejoin(&self, kernel: &dyn Kernel) -> Result<(), MountError> {
        let (last, identity) = {
            let mut state = self.0.state.lock();
            let lost = match () {
                () if state.failure.is_some() => return Ok(()),
                () if !state.backlog.is_durable() || !state.performing.is_empty() => {
                    "changes that it had not synced"
                }
                () if self.0.options.is_exclusive => "its checkout",
                () if kernel.has_locks() => "its locks",
                () => "",
            };
            if !lost.is_empty() {
                return Err(MountError::Failed(format!(
                    "{}, and it has lost {lost}",
                    Failure::Fenced
                )));
            }
            (state.lease, state.is_delegated) = (state.lease.min(Instant::now()), false);
            state.is_alone = false;
            state.revocations += 1;
            (state.backlog.last, state.identity)
        };
        let (ticket, _) =
            join(&self.0.runtime, self.link(), &self.0.options, last, Some(identity)).await?;
        let mut state = self.0.state.lock();
        (state.ticket, state.tenure) = (ticket, 0);
        Ok(())
    }
}
