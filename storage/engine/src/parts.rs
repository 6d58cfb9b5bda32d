use std::sync::Arc;

use coppice_catalog::Catalog;
use coppice_disk::Disk;
use coppice_network::Network;
use coppice_runtime::Runtime;

use crate::{HostId, KeySource, Limits};

/// All that the engine takes from its surroundings.
pub struct Parts {
    pub runtime: Runtime,
    pub storage: Storage,
    /// Sealed segments move here.
    pub cold: Option<Arc<dyn Disk>>,
    /// Local room for what is read from nodes or the cold store.
    pub cache: Option<Arc<dyn Disk>>,
    pub catalog: Catalog,
    /// This host's own, for reference counts, which can be rebuilt.
    pub counts: Catalog,
    pub key_source: Arc<dyn KeySource>,
    pub limits: Limits,
}

pub enum Storage {
    Local(Arc<dyn Disk>),
    Cluster(ClusterParts),
}

pub struct ClusterParts {
    pub network: Arc<dyn Network>,
    /// Shared like the catalog, but apart from it: heartbeats are no change to what is stored.
    pub presence: Catalog,
    /// From [`Catalog::new_id`], and the same after a restart.
    pub host: HostId,
    /// Where other hosts reach this engine, as a [`coppice_network::Service`].
    pub address: String,
}
