//! Rotating the master key beside other hosts, which may be unready, frozen, down or rotating too.

use coppice_sim::world::cluster::Cluster;
use coppice_sim::world::{Crash, SimulatedKeys};
use futures::future::join;
use tokio::time::timeout;

use super::{Duration, cluster, on, store, wait, written};
use crate::rig::{assert_sound, checkpoint, contents};

const OLD: u8 = SimulatedKeys::FIRST;
const NEW: u8 = 8;

async fn count_under(cluster: &Cluster, key: u8) -> usize {
    let id = SimulatedKeys::key(key).id();
    cluster.segments().await.iter().filter(|(_, record)| record.master_key == id).count()
}

#[test]
fn a_rotation_needs_the_same_next_key_on_every_live_host() {
    let cluster = cluster(3);
    cluster.live(async {
        let hosts = [cluster.host(0), cluster.host(1)];
        let device = written(&hosts[1], "disk").await;
        cluster.keys(0).set(OLD, Some(NEW));
        for next in [None, Some(NEW + 1)] {
            cluster.keys(1).set(OLD, next);
            let (first, second) =
                join(hosts[0].engine.rotate_key(), hosts[1].engine.rotate_key()).await;
            assert!(first.unwrap_err().to_string().contains("copy it to master.key.next"));
            second.unwrap_err();
            assert_eq!(hosts[0].engine.key_status().await.unwrap().rotated_unix_ms, None);
        }
        cluster.keys(1).set(OLD, Some(NEW));
        let (first, second) =
            join(hosts[0].engine.rotate_key(), hosts[1].engine.rotate_key()).await;
        let status = first.or(second).unwrap();
        assert!(status.hosts.iter().all(|host| host.key.as_ref() == Some(&status.key)));
        assert_eq!([cluster.keys(0).get(), cluster.keys(1).get()], [(NEW, None); 2]);

        store(&device, 2).await;
        assert_eq!(count_under(&cluster, NEW).await, 1);
        cluster.wipe_host(1);
        assert_eq!(contents(&hosts[0].engine, "disk").await.unwrap()[0], 2);
    });
}

#[test]
fn a_host_that_was_frozen_writes_nothing_until_it_has_the_new_key() {
    let cluster = cluster(3);
    cluster.live(async {
        let (rotator, sleeper) = (cluster.host(0), cluster.host(1));
        let device = on(&sleeper, written(&sleeper, "disk")).await;
        sleeper.process.set_frozen(true);
        cluster.keys(0).set(OLD, Some(NEW));
        let status = rotator.engine.rotate_key().await.unwrap();
        assert_eq!(status.hosts[1].problem.as_deref(), Some("it is down"));
        written(&rotator, "other").await;
        sleeper.process.set_frozen(false);

        // Before it has heard of the rotation, it can open no segment.
        let (old_count, patience) = (count_under(&cluster, OLD).await, Duration::from_secs(5));
        assert!(timeout(patience, written(&sleeper, "new")).await.is_err());
        assert!(timeout(patience, store(&device, 2)).await.is_err());
        assert_eq!(count_under(&cluster, OLD).await, old_count);
        let status = rotator.engine.key_status().await.unwrap();
        assert!(status.hosts[1].problem.as_ref().unwrap().contains("lacks the new one"));

        cluster.keys(1).set(OLD, Some(NEW));
        store(&device, 3).await;
        assert_eq!(contents(&sleeper.engine, "other").await.unwrap()[0], 1);
        assert_eq!(contents(&rotator.engine, "disk").await.unwrap()[0], 3);
    });
}

#[test]
fn a_host_that_was_down_starts_from_its_next_key_and_cached_pages_outlast_reencryption() {
    let cluster = cluster(3);
    cluster.live(async {
        let host = cluster.host(0);
        let _device = written(&host, "disk").await;
        checkpoint(&host.engine, "disk@early").await;
        cluster.host(1).process.crash();
        for key in [OLD, NEW] {
            assert_eq!(contents(&host.engine, "disk@early").await.unwrap()[0], 1);
            cluster.keys(0).set(key, Some(key + 1));
            host.engine.rotate_key().await.unwrap();
            assert_eq!(host.engine.reencrypt().await.unwrap().old_segments, 0);
        }
        cluster.keys(1).set(OLD, Some(NEW + 1));
        let late = cluster.start_host(1).await;
        wait(1).await;
        assert_eq!(cluster.keys(1).get(), (NEW + 1, None));
        for host in [&host, &late] {
            assert_eq!(contents(&host.engine, "disk@early").await.unwrap()[0], 1);
        }
        assert_sound(&late.engine).await;
    });
}

#[test]
fn reencryption_is_not_done_while_a_node_that_is_down_has_old_copies() {
    let cluster = cluster(3);
    cluster.live(async {
        let host = cluster.host(0);
        let _device = written(&host, "disk").await;
        (0..2).for_each(|index| cluster.keys(index).set(OLD, Some(NEW)));
        host.engine.rotate_key().await.unwrap();
        let old = cluster.segments().await.remove(0).0.0;
        cluster.crash_node(2, Crash::Process);
        let refusal = host.engine.reencrypt().await.unwrap_err().to_string();
        assert!(refusal.contains(&cluster.node(2).address), "{refusal}");
        assert!(cluster.node(2).disk.synced_bytes(old) > 0);

        cluster.restart_node(2).await;
        wait(1).await;
        assert_eq!(host.engine.reencrypt().await.unwrap().old_segments, 0);
        assert_eq!(cluster.node(2).disk.synced_bytes(old), 0);
    });
}
