use std::sync::Arc;

use coppice_log::{Location, NodeId, Site};
use coppice_replica::{Node, NodeIdentity};

use super::network::Listener;
use super::{Cluster, Machine, Process};
use crate::world::{Crash, SimulatedDisk};

/// One disk of a node, and the latest process on it.
#[derive(Clone)]
pub struct NodeLife {
    pub index: usize,
    pub zone: usize,
    pub process: Process,
    /// Kept after it is wiped, to tell what it once had.
    pub disk: SimulatedDisk,
    pub is_wiped: bool,
    pub address: String,
    identity: NodeIdentity,
}

impl NodeLife {
    pub fn id(&self) -> NodeId {
        self.identity.id
    }
}

#[expect(clippy::expect_used, reason = "a failure of the simulation is a panic")]
impl Cluster {
    pub fn node_count(&self) -> usize {
        self.layout.node_count
    }

    pub fn zone_of(&self, index: usize) -> usize {
        index % self.layout.zone_count
    }

    /// Its latest life, which may have ended.
    pub fn node(&self, index: usize) -> NodeLife {
        let nodes = self.nodes.borrow();
        nodes.values().rfind(|node| node.index == index).cloned().expect("it has been started")
    }

    /// `None` in the cold store.
    pub fn holder(&self, location: &Location) -> Option<NodeLife> {
        let Site::Node(id) = location.site else { return None };
        Some(self.nodes.borrow()[&id].clone())
    }

    pub fn crash_node(&self, index: usize, crash: Crash) {
        let node = self.node(index);
        node.process.crash();
        node.disk.end_appends();
        if crash == Crash::Power {
            node.disk.cut_power();
        }
    }

    pub fn wipe_node(&self, index: usize) {
        let node = self.node(index);
        node.process.crash();
        self.nodes.borrow_mut().insert(node.id(), NodeLife { is_wiped: true, ..node });
    }

    /// At its old address, and on an empty disk if it was wiped.
    pub async fn restart_node(&self, index: usize) {
        match self.node(index) {
            NodeLife { is_wiped: true, address, .. } => self.add_node(index, address).await,
            node => self.start_node(NodeLife { process: Process::start(), ..node }).await,
        }
    }

    /// On an empty disk.
    pub async fn add_node(&self, index: usize, address: String) {
        let (zone, process) = (self.zone_of(index), Process::start());
        let runtime = process.runtime(self.weather.dice().seed());
        let identity = NodeIdentity::new(&self.catalog_rows(), &runtime, &zone.to_string()).await;
        let (identity, disk) =
            (identity.expect("rows never fail"), SimulatedDisk::new(self.own_weather()));
        self.start_node(NodeLife {
            index,
            zone,
            process,
            disk,
            is_wiped: false,
            address,
            identity,
        })
        .await;
    }

    async fn start_node(&self, node: NodeLife) {
        let NodeLife { index, process, disk, address, identity, .. } = node.clone();
        let runtime = process.runtime(self.weather.dice().seed());
        let announced =
            identity.announce(&self.catalog_rows(), &runtime, &identity.zone, &address).await;
        announced.expect("rows never fail");
        self.weather.note(format_args!("{address} starts as node {}", identity.id));
        let service = Arc::new(Node::new(identity.id, Arc::new(disk), runtime));
        self.network.listen(address, Listener { machine: Machine::Node(index), process, service });
        self.nodes.borrow_mut().insert(identity.id, node);
    }
}
