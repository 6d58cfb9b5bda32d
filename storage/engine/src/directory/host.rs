use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_catalog::{Catalog, InstallationId, Store};
use coppice_network::Network;
use serde::{Deserialize, Serialize};

use super::key::KeyFiles;
use super::{ColdDisk, Directory, HOST, cold_disk};
use crate::{ClusterParts, Engine, Error, HostId, Limits, Parts, Storage};

pub struct ClusterOptions {
    /// The budget for caches and queues.
    pub memory_bytes: u64,
    /// The most disk space for copies of what is on nodes or in the cold store.
    pub cache_bytes: u64,
    pub master_key: PathBuf,
    pub catalog: Arc<dyn Store>,
    /// Shared like the catalog, with keys and revisions of its own.
    pub presence: Arc<dyn Store>,
    pub network: Arc<dyn Network>,
    /// Where other hosts reach this one.
    pub address: String,
    pub cold: Option<ColdDisk>,
}

#[derive(Serialize, Deserialize)]
struct HostIdentity {
    installation: InstallationId,
    id: HostId,
}

impl Engine {
    /// Joins a cluster. Losing the directory loses only this host's caches and attachments.
    pub async fn open_cluster(path: &Path, options: ClusterOptions) -> Result<Self, Error> {
        let directory = Directory::lock(path, HOST)?;
        let key_source = Arc::new(KeyFiles::new(options.master_key, directory.runtime.clone()));
        let (cache, disk_bytes) = directory.disk("cache")?;
        let limits = Limits::cluster(options.memory_bytes, disk_bytes, options.cache_bytes)?;
        let (runtime, catalog) = (directory.runtime.clone(), Catalog::new(options.catalog));
        let installation = catalog.installation_id(&runtime).await?;
        let host = match directory.identity::<HostIdentity>()? {
            Some(known) if known.installation == installation => known.id,
            Some(_) => return Err(Error::OtherCluster(path.to_owned())),
            None => {
                let id = HostId(catalog.new_id().await?);
                directory.discard_counts()?;
                directory.set_identity(&HostIdentity { installation, id })?;
                id
            }
        };
        let (network, presence, address) =
            (options.network, Catalog::new(options.presence), options.address);
        let storage = Storage::Cluster(ClusterParts { network, presence, host, address });
        let (cold, counts) =
            (cold_disk(options.cold, &catalog, &runtime).await?, directory.counts().await?);
        let cache = Some(cache);
        let engine = Self::open(Parts {
            runtime,
            storage,
            cold,
            cache,
            catalog,
            counts,
            key_source,
            limits,
        })
        .await?;
        engine.0.directory_lock.get_or_init(|| directory.lock);
        Ok(engine)
    }
}
