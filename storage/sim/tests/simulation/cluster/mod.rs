//! Scenarios in a cluster that does only what a test tells it to.

mod fencing;
mod keys;
mod lateness;
mod quotas;
mod reading;
mod repair;
mod speed;
mod zones;

use std::time::Duration;

use coppice_device::BlockDevice;
use coppice_engine::BlockVolume;
use coppice_sim::world::Climate;
use coppice_sim::world::cluster::{Cluster, Cut, Host, Layout, Machine};
use tokio::time::sleep;

use crate::rig::{self, attach, create, fill};

/// Two hosts, of which the first leads, and nodes in three zones.
fn cluster(node_count: usize) -> Cluster {
    let mut limits = rig::limits();
    limits.segments.cache_bytes = 4 << 20;
    limits.volumes.outage_max = Duration::from_secs(600);
    let climate = Climate::default();
    let layout =
        Layout { host_count: 2, node_count, zone_count: 3, has_cold_store: false, limits, climate };
    Cluster::new(1, layout)
}

async fn wait(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

/// Does `work` inside a host that does not crash.
async fn on<T>(host: &Host, work: impl Future<Output = T>) -> T {
    host.process.run(Box::pin(work)).await.unwrap()
}

/// Fills the first block with `byte`, durably.
async fn store(device: &BlockVolume, byte: u8) {
    fill(device, 0..1, byte).await;
    device.flush().await.unwrap();
}

/// A volume on `host` with an open segment, and 1 in its first block.
async fn written(host: &Host, name: &str) -> BlockVolume {
    let (_, device) = create(&host.engine, name, 32).await;
    store(&device, 1).await;
    device
}

async fn take_over(host: &Host, name: &str) -> BlockVolume {
    attach(&host.engine, name).await.1
}

fn cut(cluster: &Cluster, host: usize, other: Machine) -> Cut {
    cluster.network.cut(Machine::Host(host), other)
}

/// Cuts a host from the catalog for long enough to be taken for gone.
async fn estrange(cluster: &Cluster, host: usize) -> Cut {
    let cut = cut(cluster, host, Machine::Catalog);
    wait(5).await;
    cut
}
