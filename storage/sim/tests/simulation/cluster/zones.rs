//! Volumes that are held to zones, beside one that is not, while nodes and hosts fail.

use std::collections::BTreeSet;

use coppice_engine::{Engine, ImageId};
use coppice_log::Tier;
use coppice_sim::Dice;
use coppice_sim::world::Crash;
use coppice_volume::tables::{SNAPSHOTS, VOLUMES};
use tokio::time::timeout;

use super::*;
use crate::rig::{BLOCK, assert_sound, checkpoint, contents, named, scatter};

/// Two nodes in each of five zones, and a cold store.
fn wide_cluster(seed: u64) -> Cluster {
    let mut limits = rig::limits();
    limits.segments.cache_bytes = 4 << 20;
    limits.volumes.outage_max = Duration::from_secs(600);
    let climate = Climate::default();
    let layout = Layout {
        host_count: 2,
        node_count: 10,
        zone_count: 5,
        has_cold_store: true,
        limits,
        climate,
    };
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
            import.write(&[coppice_device::Write { offset: 0, data: &[9; BLOCK] }]).await.unwrap();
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

#[test]
fn a_volume_that_waits_for_its_zones_holds_up_no_other() {
    let cluster = wide_cluster(1);
    cluster.live(async {
        let host = cluster.host(0);
        held(&host.engine, "012").await.create(&named("held"), 32 * BLOCK as u64).await.unwrap();
        let (held, free) = (take_over(&host, "held").await, written(&host, "free").await);
        store(&held, 1).await;
        let down = [0, 1, 5, 6];
        down.into_iter().for_each(|node| cluster.crash_node(node, Crash::Power));
        let flood = async {
            scatter(&held, (0..32).cycle().take(64), 2).await;
            held.flush().await.unwrap();
        };
        let mut flood = std::pin::pin!(flood);
        assert!(timeout(Duration::from_secs(30), &mut flood).await.is_err());
        scatter(&free, 0..32, 3).await;
        checkpoint(&host.engine, "free@during").await;
        for node in down {
            cluster.restart_node(node).await;
        }
        flood.await;
        assert_eq!(contents(&host.engine, "held").await.unwrap(), [2; 32]);
    });
}
