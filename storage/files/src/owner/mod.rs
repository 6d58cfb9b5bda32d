//! One file volume or checkpoint, while this host serves it.

mod calls;
mod delegation;
mod inheritance;
mod membership;
mod operations;
mod orphans;
mod reads;
mod session;
mod transaction;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use coppice_volume::keyed::{KeyedVolume, View};
use coppice_volume::{Attachment, HostId, Served, Volumes};
pub use membership::Mount;
pub use orphans::Hold;
use parking_lot::Mutex;
use session::Session;
use tokio::sync::Notify;
use tokio::time::Instant;
pub use transaction::Transaction;

use crate::protocol::Identity;
use crate::{FilesError, Mirror, Mirrors};

/// How long this host believes the catalog that the volume is its own. A takeover takes longer.
const CLAIM_TRUST: Duration = Duration::from_secs(1);

pub struct Owner {
    volume: KeyedVolume,
    pub(crate) attachment: Attachment,
    identity: Identity,
    tenure: u64,
    /// In a cluster a write is in this host's memory alone until the next barrier.
    is_volatile: bool,
    state: Mutex<State>,
    /// Held while the delegation passes, or a session begins.
    handover: tokio::sync::Mutex<()>,
    sweeping: tokio::sync::Mutex<()>,
    locks_changed: Notify,
    mirror: OnceLock<Arc<dyn Mirror>>,
}

struct State {
    sessions: BTreeMap<u64, Arc<Session>>,
    /// The last sessions that have ended, which a late join must not bring back.
    ended: VecDeque<u64>,
    /// Set before the log says so, and cleared after.
    delegate: Option<Arc<Session>>,
    /// Those at work who need the delegation to stay away.
    rivals: usize,
    /// When the last writer that is no mount finished.
    last_outsider: Option<Instant>,
    /// How many users on this host keep each inode from being dropped.
    holds: BTreeMap<u64, usize>,
    claim_verified: Instant,
    /// What has been streamed since the quota last had room.
    overdraft_bytes: u64,
}

impl Owner {
    pub(crate) async fn open(
        volumes: &Volumes,
        volume_id: u64,
        served: Served,
        mirrors: &dyn Mirrors,
    ) -> Result<Arc<Self>, FilesError> {
        let Served { attachment, volume, continuity, lineage, bucket_source } = served;
        let is_volatile = volumes.hosts().me() != HostId::SOLE;
        // A cluster tells a mount of nothing that is neither durable nor the mount's to send again.
        let continuity = if is_volatile { 0 } else { continuity };
        let owner = Arc::new(Self {
            tenure: u64::from_le_bytes(volumes.segments().runtime().random_bytes()),
            identity: Identity { volume_id, lineage, continuity },
            state: Mutex::new(State {
                sessions: BTreeMap::new(),
                ended: VecDeque::new(),
                delegate: None,
                rivals: 0,
                last_outsider: None,
                holds: BTreeMap::new(),
                claim_verified: Instant::now(),
                overdraft_bytes: 0,
            }),
            volume,
            attachment,
            is_volatile,
            handover: Default::default(),
            sweeping: Default::default(),
            locks_changed: Notify::new(),
            mirror: OnceLock::new(),
        });
        owner.disown_inheritance().await?;
        owner.recover_sessions().await?;
        if let Some(source) = bucket_source {
            _ = owner.mirror.set(mirrors.open(&owner, source).await?);
        }
        Ok(owner)
    }

    pub fn volume_id(&self) -> u64 {
        self.identity.volume_id
    }

    /// For a volume whose files come from a bucket.
    pub fn mirror(&self) -> Option<&Arc<dyn Mirror>> {
        self.mirror.get()
    }

    /// Has mounts forget these inodes soon. It is for a mirror, which a mount may be waiting for.
    pub fn outdate(&self, inodes: &[u64]) {
        for session in self.sessions() {
            session.revoke(inodes.iter().copied());
        }
    }

    /// Returns when no mount caches any name, or what was outdated before.
    pub async fn await_forgetting(&self) -> Result<(), FilesError> {
        self.recall().await?;
        self.find_alive(|_| true).await.map(drop)
    }

    /// For loading runs and for barriers. Changes go through [`Self::begin`].
    pub fn volume(&self) -> &KeyedVolume {
        &self.volume
    }

    /// A state that holds every operation which has returned on any mount.
    pub async fn view(&self) -> Result<View<'_>, FilesError> {
        self.confirm_claim().await?;
        self.drain().await?;
        Ok(self.volume.view().await)
    }

    /// Call it before telling anyone what was read, so that no takeover takes it back.
    pub async fn stand_by_reads(&self) -> Result<(), FilesError> {
        if self.is_volatile {
            self.volume.barrier().await?;
        }
        Ok(())
    }

    async fn confirm_claim(&self) -> Result<(), FilesError> {
        let now = Instant::now();
        if now >= self.state.lock().claim_verified + CLAIM_TRUST {
            self.volume.verify_claim().await?;
            self.state.lock().claim_verified = now;
        }
        self.volume.failure().map_or(Ok(()), |error| Err(error.into()))
    }

    fn sessions(&self) -> Vec<Arc<Session>> {
        self.state.lock().sessions.values().cloned().collect()
    }

    pub(crate) fn has_mounts(&self) -> bool {
        !self.state.lock().sessions.is_empty()
    }

    /// What is done unasked, about once a second.
    pub(crate) async fn tend(&self) -> Result<(), FilesError> {
        self.mirror().inspect(|mirror| mirror.tend());
        self.end_forgotten_sessions().await?;
        self.review_delegation().await?;
        self.sweep(orphans::Patience::Background).await
    }

    /// Before a checkpoint: takes in what mounts have answered, and drops what they have deleted.
    pub(crate) async fn settle(&self) -> Result<(), FilesError> {
        self.drain().await?;
        self.sweep(orphans::Patience::Checkpoint).await?;
        // Or the volume could be opened anew without them before the checkpoint is made.
        Ok(self.volume.barrier().await?)
    }
}
