//! Hosts and nodes in several zones, with one catalog, each of which fails on its own.

mod host;
mod network;
mod node;
mod process;
mod remote;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::{Catalog, Table};
use coppice_engine::Limits;
use coppice_log::{NodeId, SEGMENTS, SegmentId, SegmentRecord};

use super::{Climate, SimulatedDisk, SimulatedKeys, SimulatedStore, Weather};
pub use host::Host;
pub use network::{Cut, Machine, SimulatedNetwork, Traffic};
pub use node::NodeLife;
pub use process::Process;

/// In simulated time. A cluster that lives longer has hung.
const LIFE_MAX: Duration = Duration::from_secs(900);

#[derive(Clone, Debug)]
pub struct Layout {
    pub host_count: usize,
    pub node_count: usize,
    pub zone_count: usize,
    pub has_cold_store: bool,
    pub limits: Limits,
    /// That each disk and store starts with.
    pub climate: Climate,
}

pub struct Cluster {
    /// Of the catalog and the network. Each disk has its own.
    pub weather: Weather,
    pub network: SimulatedNetwork,
    pub cold: Option<SimulatedDisk>,
    catalog: SimulatedStore,
    presence: SimulatedStore,
    layout: Layout,
    hosts: RefCell<BTreeMap<usize, Arc<Host>>>,
    directories: RefCell<BTreeMap<usize, host::Directory>>,
    keys: RefCell<BTreeMap<usize, SimulatedKeys>>,
    nodes: RefCell<BTreeMap<NodeId, NodeLife>>,
}

#[expect(clippy::expect_used, reason = "a failure of the simulation is a panic")]
impl Cluster {
    pub fn new(seed: u64, mut layout: Layout) -> Self {
        layout.climate.calls_may_repeat = true;
        let weather = Weather::new(seed, layout.climate.clone());
        let own_weather = || Weather::new(weather.dice().seed(), layout.climate.clone());
        Self {
            network: SimulatedNetwork::new(weather.clone()),
            cold: layout.has_cold_store.then(|| SimulatedDisk::new(own_weather())),
            catalog: SimulatedStore::new(weather.clone(), "catalog"),
            presence: SimulatedStore::new(own_weather(), "presence"),
            hosts: RefCell::default(),
            directories: RefCell::default(),
            keys: RefCell::default(),
            nodes: RefCell::default(),
            weather,
            layout,
        }
    }

    fn own_weather(&self) -> Weather {
        Weather::new(self.weather.dice().seed(), self.layout.climate.clone())
    }

    /// Starts every node and host, and runs `scenario` on a paused clock.
    pub fn live<T>(&self, scenario: impl Future<Output = T>) -> T {
        let outcome = super::live(&self.weather, LIFE_MAX, async {
            for index in 0..self.node_count() {
                self.add_node(index, format!("node-{index}")).await;
            }
            for index in 0..self.host_count() {
                self.start_host(index).await;
            }
            scenario.await
        });
        self.network.close();
        outcome.expect("only processes crash, and not the world")
    }

    /// The catalog, reached without a step or a fault.
    pub fn catalog_rows(&self) -> Catalog {
        Catalog::new(self.catalog.rows())
    }

    pub async fn segments(&self) -> Vec<(SegmentId, SegmentRecord)> {
        self.catalog_rows().list(&SEGMENTS).await.expect("rows never fail")
    }

    /// The first segment that is on nodes, but not in three zones.
    pub async fn short_segment(&self) -> Option<(SegmentId, SegmentRecord)> {
        self.segments().await.into_iter().find(|(segment, record)| {
            let holders = Vec::from_iter(record.placement.iter().filter_map(|at| self.holder(at)));
            let kept = holders.iter().filter(|node| !node.is_wiped);
            let zones = std::collections::BTreeSet::from_iter(kept.map(|node| node.zone));
            let bytes = record.stored_bytes().unwrap_or(self.network.sent_bytes(segment.0));
            bytes > 0 && !holders.is_empty() && zones.len() < 3
        })
    }

    /// In the cold store and on the cluster's nodes. One that was drained and has left is not among them.
    pub async fn file_count(&self) -> u64 {
        let registered = self.catalog_rows().list(&Table::<NodeId, ()>::new("node")).await;
        let registered = registered.expect("rows never fail");
        let nodes = (0..self.node_count()).map(|index| self.node(index));
        let disks =
            nodes.filter(|node| registered.contains(&(node.id(), ()))).map(|node| node.disk);
        disks.chain(self.cold.clone()).map(|disk| disk.footprint().files).sum()
    }
}
