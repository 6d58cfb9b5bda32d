//! The catalog's list of nodes.

use coppice_catalog::{Catalog, CatalogError, InstallationId, Table};
use coppice_log::{NodeId, ZoneSet};
use coppice_runtime::Runtime;
use serde::{Deserialize, Serialize};

pub(crate) const NODES: Table<NodeId, NodeRecord> = Table::new("node");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub zone: String,
    pub address: String,
    /// It gets no new replicas, and those that it has are moved.
    pub is_draining: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error(
        "this node's data belongs to another cluster, or to a catalog that is lost: give the right \
         --etcd, restore the catalog, or use an empty directory"
    )]
    OtherCluster,
    #[error("this node's data is in zone `{0}`: keep that zone, or use an empty directory")]
    OtherZone(String),
    #[error("a zone's name is 1 to 63 characters, none of them blank")]
    BadZone,
    #[error("there is no node `{0}`: `coppice status` shows their ids and addresses")]
    NoSuchNode(String),
    #[error("that would leave running nodes in fewer than 3 zones: start its replacement first")]
    LastOfZone,
    #[error(
        "data is held to the zones {0}, and fewer than 3 of them would keep a running node: start \
         its replacement first"
    )]
    LastOfHeldZone(ZoneSet),
    #[error("no node is in a zone `{zone}`: the zones are {known}")]
    NoSuchZone { zone: String, known: ZoneSet },
    #[error(
        "name 3 to {} different zones: each of a volume's three copies needs its own",
        crate::HELD_ZONES_MAX
    )]
    ZoneCount,
    #[error(transparent)]
    Catalog(#[from] CatalogError),
}

/// Kept beside a node's replicas, and lost with them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeIdentity {
    pub installation: InstallationId,
    pub id: NodeId,
    pub zone: String,
}

impl NodeIdentity {
    /// For an empty disk. Store it before announcing it.
    pub async fn new(
        catalog: &Catalog,
        runtime: &Runtime,
        zone: &str,
    ) -> Result<Self, RegistryError> {
        if !(1..=63).contains(&zone.len())
            || zone.contains(|c: char| c.is_whitespace() || c.is_control())
        {
            return Err(RegistryError::BadZone);
        }
        let installation = catalog.installation_id(runtime).await?;
        Ok(Self { installation, id: NodeId(catalog.new_id().await?), zone: zone.to_owned() })
    }

    /// Tells hosts where the node is. Any other node that was at `address` is forgotten.
    pub async fn announce(
        &self,
        catalog: &Catalog,
        runtime: &Runtime,
        zone: &str,
        address: &str,
    ) -> Result<(), RegistryError> {
        if zone != self.zone {
            return Err(RegistryError::OtherZone(self.zone.clone()));
        }
        // Another catalog would take every replica for a stray.
        if catalog.installation_id(runtime).await? != self.installation {
            return Err(RegistryError::OtherCluster);
        }
        let nodes = catalog.list(&NODES).await?;
        let is_draining = nodes.iter().any(|(id, node)| *id == self.id && node.is_draining);
        let record =
            NodeRecord { zone: self.zone.clone(), address: address.to_owned(), is_draining };
        let displaced = nodes.iter().filter(|(id, node)| *id != self.id && node.address == address);
        let changes =
            displaced.map(|(id, _)| NODES.delete(id)).chain([NODES.put(&self.id, &record)]);
        catalog.commit(changes.collect()).await?;
        Ok(())
    }
}
