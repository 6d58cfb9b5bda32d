//! Volumes that are held to zones, beside one that is not, while nodes and hosts fail.

use std::collections::BTreeSet;

use coppice_device::{DeviceError, Write};
use coppice_engine::{Engine, ImageId, Limits};
use coppice_log::{SegmentState, Tier};
use coppice_sim::Dice;
use coppice_sim::world::Crash;
use coppice_volume::tables::{SNAPSHOTS, VOLUMES};

use super::*;
use crate::rig::{BLOCK, assert_sound, checkpoint, contents, named, scatter};

/// Two nodes in each of five zones, and a cold store.
fn wide_cluster(seed: u64) -> Cluster {
    cluster_of(seed, 10, 5, rig::limits())
}

fn cluster_of(seed: u64, node_count: usize, zone_count: usize, mut limits: Limits) -> Cluster {
    limits.segments.cache_bytes = 4 << 20;
    limits.volumes.outage_max = Duration::from_secs(600);
    let climate = Climate::default();
    let layout =
        Layout { host_count: 2, node_count, zone_count, has_cold_store: true, limits, climate };
    Cluster::new(seed, layout)
}

async fn held(engine: &Engine, zones: &str) -> Engine {
    engine.held_to(&Vec::from_iter(zones.chars().map(String::from))).await.unwrap()
}

#[test]
fn nodes_outside_the_zones_never_get_a_file() {
    for seed in 0..12 {
        let (cluster, dice) = (wide_cluster(seed), Dice::new(seed));
        cluster.live(async {
            let engine = held(&cluster.host(0).engine, "0123").await;
            engine.create(&named("disk"), 32 * BLOCK as u64).await.unwrap();
            let (mut owner, mut device) = (0, take_over(&cluster.host(0), "disk").await);
            for byte in 1..8 {
                let node = [0, 1, 2, 3, 5, 6, 7, 8][dice.within(0..8) as usize];
                scatter(&device, 0..8, byte).await;
                cluster.wipe_node(node);
                scatter(&device, 8..20, byte).await;
                checkpoint(&cluster.host(owner).engine, &format!("disk@at-{byte}")).await;
                if dice.one_in(2) {
                    cluster.wipe_host(owner);
                    cluster.start_host(owner).await;
                    owner = 1 - owner;
                    device = take_over(&cluster.host(owner), "disk").await;
                }
                wait(30).await;
                cluster.restart_node(node).await;
                wait(5).await;
                cluster.host(owner).engine.gc().await.unwrap();
                let files = [4, 9].map(|node| cluster.node(node).disk.footprint().files);
                assert_eq!((files, cluster.cold.as_ref().unwrap().footprint().files), ([0; 2], 0));
            }
            assert_eq!(
                contents(&cluster.host(0).engine, "disk@at-3").await.unwrap()[..20],
                [3; 20]
            );
            assert_sound(&cluster.host(0).engine).await;
        });
    }
}

#[test]
fn volumes_of_one_host_and_one_image_share_no_segment_across_sets_of_zones() {
    let cluster = wide_cluster(1);
    cluster.live(async {
        let free = cluster.host(0).engine;
        let image = ImageId::try_from("ab".repeat(32)).unwrap();
        let engines = [free.clone(), held(&free, "012").await, held(&free, "234").await];
        for (engine, byte) in engines.iter().zip(1..) {
            let (name, size_bytes) = (format!("disk{byte}"), 8 * BLOCK as u64);
            assert!(engine.reuse_image(&named(&name), &image, size_bytes).await.unwrap().is_none());
            let import =
                engine.import(&named(&name), size_bytes, Some(image.clone())).await.unwrap();
            import.write(&[Write { offset: 0, data: &[9; BLOCK] }]).await.unwrap();
            import.commit().await.unwrap();
            let twin = named(&format!("twin{byte}"));
            assert!(engine.reuse_image(&twin, &image, size_bytes).await.unwrap().is_some());
            scatter(&attach(engine, &name).await.1, 1..8, byte).await;
            checkpoint(engine, &format!("{name}@full")).await;
        }
        free.gc().await.unwrap();

        let (catalog, segments) = (cluster.catalog_rows(), cluster.segments().await);
        for (_, volume) in catalog.list(&VOLUMES).await.unwrap() {
            let snapshot = catalog.get(&SNAPSHOTS, &volume.base.snapshot).await.unwrap().unwrap();
            let root = snapshot.root().flatten().unwrap().node().segment;
            let (_, record) = segments.iter().find(|(id, _)| *id == root).unwrap();
            assert_eq!(record.zones, volume.zones, "the tree of {}", volume.name);
        }
        let sets = Vec::from_iter(segments.iter().map(|(_, record)| &record.zones));
        // Each set has its own import, its own writes and its own nodes.
        let count = |set| sets.iter().filter(|other| *other == set).count();
        assert!(BTreeSet::from_iter(&sets).len() == 3 && sets.iter().all(|set| count(set) >= 3));
        for (_, record) in &segments {
            assert_eq!(Tier::of(&record.placement) == Tier::Cold, record.zones.is_anywhere());
            let mut holders = record.placement.iter().filter_map(|at| cluster.holder(at));
            assert!(holders.all(|node| record.zones.allows(&node.zone.to_string())));
        }
    });
}

async fn create_held(host: &Host, name: &str, zones: &str, blocks: usize) -> BlockVolume {
    held(&host.engine, zones).await.create(&named(name), (blocks * BLOCK) as u64).await.unwrap();
    take_over(host, name).await
}

#[test]
fn a_volume_that_waits_for_its_zones_holds_up_no_other() {
    let cluster = wide_cluster(1);
    cluster.live(async {
        let host = cluster.host(0);
        let stuck = create_held(&host, "stuck", "012", 32).await;
        let (other, free) =
            (create_held(&host, "other", "234", 32).await, written(&host, "free").await);
        // The first leaves a node log open, and the fold of the second is still to come.
        for label in ["folded", "pending"] {
            wait(1).await;
            store(&stuck, 1).await;
            checkpoint(&host.engine, &format!("stuck@{label}")).await;
        }
        let down = [0, 1, 5, 6];
        down.into_iter().for_each(|node| cluster.crash_node(node, Crash::Power));
        let flood = tokio::spawn(async move {
            scatter(&stuck, (0..32).cycle().take(64), 2).await;
            stuck.flush().await.unwrap();
        });
        wait(30).await;
        for byte in 1..20 {
            for (name, device) in [("free", &free), ("other", &other)] {
                scatter(device, 0..8, byte).await;
                checkpoint(&host.engine, &format!("{name}@at-{byte}")).await;
            }
        }
        // It may fail, but not before it has done what it can.
        _ = host.engine.gc().await;
        for (_, record) in cluster.segments().await {
            assert_eq!(Tier::of(&record.placement) == Tier::Cold, record.zones.is_anywhere());
        }
        assert!(!flood.is_finished());
        for node in down {
            cluster.restart_node(node).await;
        }
        flood.await.unwrap();
        assert_eq!(contents(&host.engine, "stuck").await.unwrap(), [2; 32]);
        assert_sound(&host.engine).await;
    });
}

#[test]
fn a_sparse_segment_whose_zones_are_down_does_not_end_the_cleaners_round() {
    let cluster = wide_cluster(1);
    cluster.live(async {
        let host = cluster.host(0);
        // The stuck segment is the emptier, and so comes first.
        let volumes = [("stuck", "012", 8), ("other", "234", 2)];
        for (name, zones, overwritten) in volumes {
            let device = create_held(&host, name, zones, 12).await;
            scatter(&device, (0..5).chain(std::iter::repeat_n(0, overwritten)), 1).await;
            device.flush().await.unwrap();
        }
        assert_sound(&host.engine).await;
        [0, 1, 5, 6].into_iter().for_each(|node| cluster.crash_node(node, Crash::Power));
        let refusal = host.engine.gc().await.unwrap_err().to_string();
        assert!(refusal.contains("out of reach"), "{refusal}");
        let segments = cluster.segments().await;
        let mut others = segments.iter().filter(|(_, record)| record.zones.allows("4"));
        assert!(others.any(|(_, record)| matches!(record.state, SegmentState::Compacted { .. })));
    });
}

#[test]
fn a_held_volume_leaves_the_reserve_of_its_own_zones() {
    let mut limits = rig::limits();
    // Of a simulated disk, this leaves 64 blocks.
    limits.segments.reserve_bytes = (1 << 30) - 64 * BLOCK as u64;
    let cluster = cluster_of(1, 6, 6, limits);
    cluster.live(async {
        let host = cluster.host(0);
        let device = create_held(&host, "held", "012", 128).await;
        let flood = async {
            for offset in (0..128).map(|block| block * BLOCK as u64) {
                device.write(&[Write { offset, data: &[1; BLOCK] }]).await?;
                device.flush().await?;
            }
            Ok(())
        };
        assert!(matches!(flood.await, Err(DeviceError::NoSpace)));
        device.write_zeroes(0, 128 * BLOCK as u64).await.unwrap();
        host.engine.gc().await.unwrap();
        wait(1).await;
        store(&device, 2).await;
    });
}
