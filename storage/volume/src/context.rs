use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::Catalog;
use coppice_log::Segments;
use coppice_runtime::Runtime;

use crate::backlog::Backlog;
use crate::folder::Folder;
use crate::head::Slot;
use crate::quota::Accounts;
use crate::snapshot::Snapshots;
use crate::tables::{CLAIMS, Claim, VolumeId};
use crate::weak_map::WeakMap;
use crate::{Forest, HostId, Hosts, VolumeError};

#[derive(Clone, Debug)]
pub struct VolumeLimits {
    pub node_cache_bytes: u64,
    /// The most entries or children in a tree node.
    pub fanout: usize,
    /// A volume's log is folded when it reaches an eighth of the volume's data, within these bounds.
    pub tail_bytes: RangeInclusive<u64>,
    /// When all volumes together have this much unfolded log, writers wait for folds.
    pub backlog_bytes_max: u64,
    /// The most frozen deltas on any read path.
    pub pending_depth_max: usize,
    /// How long reads, writes and flushes wait for storage that is out of reach.
    pub outage_max: Duration,
}

/// What all the volumes of a host share.
pub(crate) struct Context {
    pub segments: Segments,
    pub hosts: Arc<dyn Hosts>,
    pub forest: Forest,
    pub snapshots: Snapshots,
    pub slots: WeakMap<VolumeId, Slot>,
    pub accounts: Accounts,
    pub folder: Folder,
    pub backlog: Backlog,
    pub limits: VolumeLimits,
}

impl Context {
    pub fn new(segments: Segments, hosts: Arc<dyn Hosts>, limits: VolumeLimits) -> Self {
        let backlog = Backlog::default();
        Self {
            forest: Forest::new(segments.clone(), limits.node_cache_bytes, limits.fanout),
            snapshots: Snapshots::new(segments.clone(), backlog.clone()),
            slots: WeakMap::new(),
            accounts: Accounts::default(),
            folder: Folder::default(),
            segments,
            hosts,
            backlog,
            limits,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        self.segments.catalog()
    }

    pub fn runtime(&self) -> &Runtime {
        self.segments.runtime()
    }

    /// A volume's claim, unless another host that is alive holds it. `None` if it does not exist.
    pub async fn available_claim(&self, id: VolumeId) -> Result<Option<Claim>, VolumeError> {
        let claim = self.catalog().get(&CLAIMS, &id).await?;
        if let Some(other) =
            claim.and_then(|claim| claim.owner).filter(|owner| *owner != self.hosts.me())
        {
            self.require_gone(other).await?;
        }
        Ok(claim)
    }

    pub async fn require_gone(&self, host: HostId) -> Result<(), VolumeError> {
        self.hosts.absence(host).await?.map(drop).ok_or(VolumeError::OwnedElsewhere(host))
    }
}
