use coppice_device::{BlockDevice, Write};
use coppice_sim::world::Crash;
use coppice_sim::world::cluster::{Cluster, Machine, Traffic};
use futures::future::join;

use super::{cluster, cut, store, take_over, wait, written};
use crate::rig::{BLOCK, assert_sound, checkpoint, contents, create, fill, read};

#[test]
fn open_segments_at_rest_outlive_every_zone_in_turn() {
    let cluster = cluster(3);
    cluster.live(async {
        let owner = cluster.host(0);
        let device = written(&owner, "disk").await;
        fill(&device, 1..10, 2).await;
        checkpoint(&owner.engine, "disk@start").await;
        for node in 0..3 {
            wait(20).await;
            assert_eq!(cluster.short_segment().await, None);
            cluster.wipe_node(node);
            cluster.restart_node(node).await;
        }
        cluster.wipe_host(0);
        let heir = take_over(&cluster.host(1), "disk").await;
        assert_eq!(read(&heir, 0..2).await.unwrap(), [1, 2]);
    });
}

#[test]
fn a_drain_moves_open_segments_too() {
    let cluster = cluster(4);
    cluster.live(async {
        let host = cluster.host(0);
        cluster.crash_node(3, Crash::Process);
        wait(2).await;
        let _device = written(&host, "disk").await;
        checkpoint(&host.engine, "disk@start").await;
        wait(1).await;
        cluster.restart_node(3).await;
        wait(2).await;
        host.engine.set_draining("node-0", true).await.unwrap();
        wait(20).await;
        assert_eq!(cluster.node(0).disk.footprint().files, 0);
        assert_eq!(cluster.short_segment().await, None);
    });
}

#[test]
fn a_drain_is_refused_if_the_other_node_of_the_zone_is_down() {
    let cluster = cluster(4);
    cluster.live(async {
        cluster.wipe_node(3);
        wait(2).await;
        let refusal = cluster.host(0).engine.set_draining("node-0", true).await.unwrap_err();
        assert!(refusal.to_string().contains("fewer than 3 zones"), "{refusal}");
    });
}

#[test]
fn the_nodes_of_a_log_that_failed_are_repaired() {
    let cluster = cluster(3);
    cluster.live(async {
        let owner = cluster.host(1);
        let device = written(&owner, "disk").await;
        checkpoint(&owner.engine, "disk@first").await;
        wait(1).await;
        store(&device, 2).await;
        checkpoint(&owner.engine, "disk@second").await;
        _ = cluster.network.trap_commit("snapshot/").await.unwrap();
        let estranged = cut(&cluster, 1, Machine::Catalog);
        wait(10).await;
        drop(estranged);
        cluster.wipe_node(0);
        cluster.restart_node(0).await;
        wait(60).await;
        assert_eq!(cluster.short_segment().await, None);
        assert_eq!(contents(&owner.engine, "disk@first").await.unwrap()[0], 1);
    });
}

#[test]
fn small_writes_and_a_second_outage_during_a_repair_lose_nothing() {
    let cluster = cluster(3);
    cluster.live(async {
        let owner = cluster.host(0);
        let device = written(&owner, "disk").await;
        fill(&device, 0..32, 1).await;
        device.flush().await.unwrap();
        cluster.network.set_traffic(Traffic { latency_ms: 20, ..Traffic::default() });
        cluster.wipe_node(0);
        cluster.restart_node(0).await;
        let writes = async {
            for offset in (0..16 * BLOCK as u64).step_by(512) {
                device.write(&[Write { offset, data: &[2; 512] }]).await.unwrap();
                device.flush().await.unwrap();
            }
        };
        let outage = async {
            wait(2).await;
            cluster.crash_node(1, Crash::Power);
            wait(3).await;
            cluster.restart_node(1).await;
        };
        join(writes, outage).await;
        wait(30).await;
        assert_eq!(cluster.short_segment().await, None);
        cluster.wipe_host(0);
        cluster.wipe_node(2);
        let heir = take_over(&cluster.host(1), "disk").await;
        assert_eq!(read(&heir, 0..32).await.unwrap(), [[2; 16], [1; 16]].as_flattened());
    });
}

/// Damages the oldest segment on the first node, and has the other two fall silent for a while,
/// with a spare node in each of their zones.
async fn outlast_damage(cluster: &Cluster) {
    wait(1).await;
    let (_, record) = cluster.segments().await.remove(0);
    let disk = cluster.node(0).disk;
    disk.damage(record.placement[0].file, 2000..2001, |bytes| bytes[0] ^= 1);
    for node in [1, 2] {
        cluster.crash_node(node, Crash::Process);
        cluster.add_node(node + 3, format!("spare-{node}")).await;
    }
    wait(50).await;
    for node in [1, 2] {
        cluster.restart_node(node).await;
    }
    wait(10).await;
    cluster.wipe_host(0);
    assert_eq!(contents(&cluster.host(1).engine, "disk").await.unwrap()[0], 1);
}

#[test]
fn copies_of_a_damaged_replica_never_replace_the_good_ones() {
    // The segment is open, sealed, or compacted.
    for (is_sealed, write_count) in [(false, 0), (true, 0), (true, 3)] {
        let cluster = cluster(3);
        cluster.live(async {
            let owner = cluster.host(0);
            let device = written(&owner, "disk").await;
            for _ in 0..write_count {
                store(&device, 1).await;
            }
            if is_sealed {
                owner.engine.gc().await.unwrap();
            }
            outlast_damage(&cluster).await;
        });
    }
}

#[test]
fn a_takeover_keeps_the_silent_replica_if_the_others_are_damaged_or_short() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(0), cluster.host(1));
        let (_, device) = create(&owner.engine, "disk", 32).await;
        fill(&device, 0..1, 1).await;
        let _lagging = cut(&cluster, 0, Machine::Node(1));
        checkpoint(&owner.engine, "disk@start").await;
        cluster.wipe_host(0);
        let (segment, _) = cluster.segments().await.remove(0);
        cluster.node(0).disk.damage(segment.0, 2000..2001, |bytes| bytes[0] ^= 1);
        cluster.crash_node(2, Crash::Process);
        let new = take_over(&heir, "disk").await;
        cluster.restart_node(2).await;
        wait(1).await;
        assert_eq!(read(&new, 0..1).await.unwrap(), [1]);
    });
}

#[test]
fn a_damaged_replica_is_read_around_and_healed() {
    for node in 0..3 {
        let cluster = cluster(3);
        cluster.live(async {
            let (owner, other) = (cluster.host(0), cluster.host(1));
            let _device = written(&owner, "disk").await;
            owner.engine.gc().await.unwrap();
            let (segment, record) = cluster.segments().await.remove(0);
            let disk = cluster.node(node).disk;
            disk.damage(record.placement[0].file, 2000..2001, |bytes| bytes[0] ^= 1);
            assert_eq!(contents(&other.engine, "disk").await.unwrap()[0], 1);
            assert_sound(&other.engine).await;
            assert_eq!(disk.synced_bytes(segment.0), 0, "the damaged file is left");
        });
    }
}
