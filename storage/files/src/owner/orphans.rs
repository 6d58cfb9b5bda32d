//! Dropping inodes that have no name, once nobody has them open.

use std::sync::Arc;
use std::time::Duration;

use coppice_posix::drop_orphan;
use coppice_posix::layout::{VOLUME, volume as facet};
use coppice_volume::keyed::{Draft, Key, Priority, Source};
use futures::future::join_all;
use tokio::time::{Instant, timeout};

use super::Owner;
use super::session::Session;
use crate::FilesError;

const ORPHANS_PER_ROUND_MAX: usize = 1024;
const ANSWER_TIME_MAX: Duration = Duration::from_secs(1);
const ROUNDS_BEFORE_CHECKPOINT_MAX: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    /// Gives up if a mount is slow to answer.
    Background,
    /// The same, and its work is bounded.
    Checkpoint,
    /// Fences a silent mount.
    Reclaim,
}

/// Keeps an inode from being dropped while this host serves the volume.
pub struct Hold {
    owner: Arc<Owner>,
    inode: u64,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let holds = &mut self.owner.state.lock().holds;
        if holds.get_mut(&self.inode).map(|count| std::mem::replace(count, *count - 1)) == Some(1) {
            holds.remove(&self.inode);
        }
    }
}

impl Owner {
    /// Take it within the view or transaction that has found or made the inode.
    pub fn hold(self: &Arc<Self>, inode: u64) -> Hold {
        *self.state.lock().holds.entry(inode).or_default() += 1;
        Hold { owner: self.clone(), inode }
    }

    /// Unlike a reclaim, it gives up if a mount is slow to answer.
    pub async fn drop_orphans(&self) -> Result<(), FilesError> {
        self.sweep(Patience::Background).await
    }

    pub(crate) async fn reclaim(&self) -> Result<(), FilesError> {
        if self.delegate().is_some_and(|delegate| delegate.look(|now| now.expiry > Instant::now()))
        {
            self.drain().await?;
        }
        self.sweep(Patience::Reclaim).await
    }

    /// A mount that does not hold an orphan never reads it again, so none is told when it goes.
    pub(super) async fn sweep(&self, patience: Patience) -> Result<(), FilesError> {
        if self.volume.is_frozen() {
            return Ok(());
        }
        let mut keys = Key::of_facet(VOLUME, facet::ORPHANS);
        let rounds_max = if patience == Patience::Checkpoint {
            ROUNDS_BEFORE_CHECKPOINT_MAX
        } else {
            usize::MAX
        };
        for _ in 0..rounds_max {
            let _sweeping = self.sweeping.lock().await;
            let found = self.volume.view().await.take(&mut keys, ORPHANS_PER_ROUND_MAX).await?;
            let mut orphans = Vec::from_iter(found.iter().map(|item| item.key.number));
            if orphans.is_empty() {
                break;
            }
            let sessions = self.sessions();
            let asked = Vec::from_iter(
                sessions.iter().map(|session| self.held_by(session, &orphans, patience)),
            );
            for answer in join_all(asked).await {
                let Some(held) = answer? else { return Ok(()) };
                orphans.retain(|orphan| held.binary_search(orphan).is_err());
            }
            orphans.retain(|orphan| !self.state.lock().holds.contains_key(orphan));
            if orphans.is_empty() {
                continue;
            }
            let mut writer = self.volume.writer(Priority::Upkeep).await?;
            for orphan in orphans {
                let mut draft = Draft::new(&writer);
                drop_orphan(&mut draft, orphan).await?;
                writer.stage(draft.into_changes()).await?;
            }
            writer.commit().await?;
        }
        Ok(())
    }

    /// `None` if the mount does not say.
    async fn held_by(
        &self,
        session: &Session,
        orphans: &[u64],
        patience: Patience,
    ) -> Result<Option<Vec<u64>>, FilesError> {
        if patience != Patience::Reclaim && session.look(|now| now.expiry <= Instant::now()) {
            return Ok(None);
        }
        let serial = session.order(|now| now.orphans = orphans.to_vec());
        let is_answered = match patience {
            Patience::Reclaim => self.enforce(session, serial).await.map(|()| true),
            _ => Ok(timeout(ANSWER_TIME_MAX, session.obeys(serial)).await == Ok(true)),
        };
        let mut held = Vec::new();
        session.note(|now| {
            now.orphans.clear();
            held = if now.is_ended { Vec::new() } else { std::mem::take(&mut now.held) };
        });
        Ok(is_answered?.then_some(held))
    }
}
