use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use coppice_catalog::{Catalog, Store};
use coppice_log::LogError;
use coppice_network::Service;
use coppice_replica::{Node, NodeIdentity};

use super::{Directory, NODE};
use crate::Error;

/// A storage node on a directory.
pub struct StorageNode {
    pub id: u64,
    pub service: Arc<dyn Service>,
    _lock: File,
}

impl StorageNode {
    /// Registers the node at `address`, where the caller is to serve it.
    pub async fn open(
        path: &Path,
        catalog: Arc<dyn Store>,
        zone: &str,
        address: &str,
    ) -> Result<Self, Error> {
        let directory = Directory::lock(path, NODE)?;
        let (catalog, runtime) = (Catalog::new(catalog), &directory.runtime);
        let (disk, _) = directory.disk("segments")?;
        let identity = match directory.identity()? {
            Some(identity) => identity,
            // Under a new identity they would be strays, and be removed.
            None if !disk.list().await.map_err(LogError::from)?.is_empty() => {
                return Err(Error::MissingIdentity(path.join(NODE.marker)));
            }
            None => {
                let identity = NodeIdentity::new(&catalog, runtime, zone).await?;
                directory.set_identity(&identity)?;
                identity
            }
        };
        identity.announce(&catalog, runtime, zone, address).await?;
        let service = Arc::new(Node::new(identity.id, disk, runtime.clone()));
        Ok(Self { id: identity.id.0, service, _lock: directory.lock })
    }
}
