//! In simulated time, which counts round trips and waits, and nothing else.

use std::time::Duration;

use coppice_sim::world::cluster::{Cluster, Traffic};
use coppice_sim::world::{Crash, Step};
use tokio::time::Instant;

use super::{cluster, on, store, take_over, wait, written};
use crate::rig::read;

const ROUND_TRIP: Duration = Duration::from_millis(2);

fn add_latency(cluster: &Cluster) {
    cluster.network.set_traffic(Traffic { latency_ms: 1, ..Traffic::default() });
}

async fn time(work: impl Future) -> Duration {
    let began = Instant::now();
    work.await;
    began.elapsed()
}

#[test]
fn a_flush_costs_one_round_trip_and_one_sync_and_no_catalog_call() {
    let cluster = cluster(3);
    cluster.live(async {
        add_latency(&cluster);
        let device = written(&cluster.host(0), "disk").await;
        let node = cluster.node(0).disk;
        // The hosts' periodic looks at the catalog all fall on whole tenths of a second.
        tokio::time::sleep(Duration::from_millis(20)).await;
        _ = (cluster.weather.take_steps(), node.weather().take_steps());
        assert_eq!(time(store(&device, 2)).await, ROUND_TRIP);
        assert_eq!(cluster.weather.take_steps(), [].into());
        assert_eq!(node.weather().take_steps(), [(Step::Append, 1), (Step::Sync, 1)].into());
    });
}

#[test]
fn a_frozen_node_delays_no_flush() {
    for node in 0..3 {
        let cluster = cluster(3);
        cluster.live(async {
            add_latency(&cluster);
            let device = written(&cluster.host(0), "disk").await;
            cluster.node(node).process.set_frozen(true);
            for byte in 2..12 {
                assert_eq!(time(store(&device, byte)).await, ROUND_TRIP);
                tokio::time::sleep(Duration::from_millis(300)).await;
            }
        });
    }
}

#[test]
fn a_death_of_a_node_stalls_writes_for_under_a_second() {
    for (node, is_silent) in [(0, true), (1, false), (2, true)] {
        let cluster = cluster(3);
        cluster.live(async {
            add_latency(&cluster);
            let device = written(&cluster.host(0), "disk").await;
            if is_silent {
                cluster.node(node).process.set_frozen(true);
            } else {
                cluster.crash_node(node, Crash::Power);
            }
            // Through several segments.
            for byte in 2..100 {
                assert!(time(store(&device, byte)).await < Duration::from_secs(1));
            }
            assert_eq!(read(&device, 0..1).await.unwrap(), [99]);
        });
    }
}

#[test]
fn a_takeover_takes_under_five_seconds() {
    for loses_zone in [false, true] {
        let cluster = cluster(3);
        cluster.live(async {
            add_latency(&cluster);
            let (owner, heir) = (cluster.host(0), cluster.host(1));
            let _device = on(&owner, written(&owner, "disk")).await;
            wait(1).await;
            owner.process.set_frozen(true);
            if loses_zone {
                cluster.wipe_node(0);
            }
            let first_read = async {
                assert_eq!(read(&take_over(&heir, "disk").await, 0..1).await.unwrap(), [1]);
            };
            assert!(time(first_read).await < Duration::from_secs(5));
        });
    }
}
