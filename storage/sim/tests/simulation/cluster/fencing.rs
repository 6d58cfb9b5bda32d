use std::time::Duration;

use coppice_device::BlockDevice;
use coppice_engine::{Error, VolumeError};
use coppice_sim::world::Crash;
use coppice_sim::world::cluster::Machine;
use futures::future::join;
use tokio::time::timeout;

use super::{cluster, cut, estrange, on, store, take_over, wait, written};
use crate::rig::{attach, create, fill, named, read};

#[test]
fn a_deposed_owner_that_reaches_every_node_completes_no_flush() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(0), cluster.host(1));
        let old = written(&owner, "disk").await;
        let _cut = estrange(&cluster, 0).await;
        // The heir has found the log's end, and has yet to seal and trim it.
        let sealing = cluster.network.trap_commit("segment/");
        heir.engine.attach(&named("disk"), "heir", false).await.map(drop).unwrap_err();
        fill(&old, 0..1, 2).await;
        old.flush().await.unwrap_err();
        assert!(cluster.catalog_rows().commit(sealing.await.unwrap()).await.unwrap());
        assert_eq!(read(&take_over(&heir, "disk").await, 0..1).await.unwrap(), [1]);
    });
}

#[test]
fn a_deposed_owner_publishes_nothing() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(0), cluster.host(1));
        let _old = create(&owner.engine, "disk", 32).await;
        // It is held up on its way to the catalog, and arrives after the takeover.
        let checkpoint = cluster.network.trap_commit("checkpoint/");
        owner.engine.checkpoint(&named("disk"), &named("stale")).await.unwrap_err();
        owner.process.set_frozen(true);
        store(&take_over(&heir, "disk").await, 2).await;
        assert!(!cluster.catalog_rows().commit(checkpoint.await.unwrap()).await.unwrap());
    });
}

#[test]
fn of_two_hosts_that_take_over_at_once_one_gets_the_volume() {
    let cluster = cluster(3);
    cluster.live(async {
        let owner = cluster.host(0);
        let _old = on(&owner, written(&owner, "disk")).await;
        cluster.wipe_host(0);
        let (heirs, disk) = ([cluster.start_host(0).await, cluster.host(1)], named("disk"));
        let [first, second] = heirs.each_ref().map(|heir| heir.engine.attach(&disk, "heir", false));
        let ((Ok((_, device)), Err(_)) | (Err(_), Ok((_, device)))) = join(first, second).await
        else {
            panic!("both or neither have it");
        };
        assert_eq!(read(&device, 0..1).await.unwrap(), [1]);
        store(&device, 2).await;
    });
}

#[test]
fn a_flush_waits_while_two_zones_are_down_and_then_succeeds() {
    let cluster = cluster(3);
    cluster.live(async {
        let device = written(&cluster.host(0), "disk").await;
        (0..2).for_each(|node| cluster.crash_node(node, Crash::Power));
        fill(&device, 0..1, 2).await;
        let mut flush = std::pin::pin!(device.flush());
        timeout(Duration::from_secs(60), &mut flush).await.unwrap_err();
        cluster.restart_node(0).await;
        flush.await.unwrap();
    });
}

#[test]
fn flushes_go_on_without_the_catalog() {
    let cluster = cluster(3);
    cluster.live(async {
        let device = written(&cluster.host(0), "disk").await;
        let _cuts = [0, 1].map(|host| cut(&cluster, host, Machine::Catalog));
        for byte in 2..10 {
            wait(5).await;
            store(&device, byte).await;
            assert_eq!(read(&device, 0..1).await.unwrap(), [byte]);
        }
    });
}

#[test]
fn a_takeover_brings_what_it_keeps_to_two_zones() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(1), cluster.host(0));
        let old = on(&owner, written(&owner, "disk")).await;
        let _lagging = cut(&cluster, 1, Machine::Node(2));
        on(&owner, store(&old, 2)).await;
        cluster.wipe_host(1);
        cluster.wipe_node(0);
        let new = take_over(&heir, "disk").await;
        // Of the nodes that are left, this one alone had the write.
        cluster.crash_node(1, Crash::Power);
        let shown = timeout(Duration::from_secs(60), read(&new, 0..1)).await;
        assert_eq!(shown.unwrap().unwrap(), [2]);
        for (_, record) in cluster.segments().await {
            assert!(record.placement.len() >= 2, "{record:?}");
        }
    });
}

#[test]
fn a_deposed_owner_whose_segment_is_gone_fails_its_flush_and_frees_its_queue() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(1), cluster.host(0));
        let old = written(&owner, "disk").await;
        let estranged = estrange(&cluster, 1).await;
        store(&take_over(&heir, "disk").await, 2).await;
        heir.engine.gc().await.unwrap();
        fill(&old, 1..12, 3).await;
        drop(estranged);
        timeout(Duration::from_secs(30), old.flush()).await.unwrap().unwrap_err();
        fill(&written(&owner, "other").await, 0..12, 4).await;
    });
}

#[test]
fn a_deposed_owner_takes_a_segment_that_is_gone_for_a_fence_and_not_for_damage() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(1), cluster.host(0));
        let _old = written(&owner, "disk").await;
        // Leaves the owner with a segment to seal.
        let _sealing = cluster.network.trap_commit("segment/");
        owner.engine.gc().await.unwrap();
        let estranged = estrange(&cluster, 1).await;
        store(&take_over(&heir, "disk").await, 2).await;
        heir.engine.gc().await.unwrap();
        drop(estranged);
        owner.engine.checkpoint(&named("disk"), &named("later")).await.unwrap();
    });
}

#[test]
fn a_takeover_waits_while_only_the_replica_that_lags_answers() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(1), cluster.host(0));
        let old = on(&owner, written(&owner, "disk")).await;
        wait(1).await;
        let _lagging = cut(&cluster, 1, Machine::Node(2));
        on(&owner, store(&old, 2)).await;
        cluster.wipe_host(1);
        (0..2).for_each(|node| cluster.crash_node(node, Crash::Power));
        cluster.add_node(3, "spare".into()).await;
        heir.engine.attach(&named("disk"), "early", false).await.map(drop).unwrap_err();
        cluster.restart_node(1).await;
        wait(2).await;
        assert_eq!(read(&take_over(&heir, "disk").await, 0..1).await.unwrap(), [2]);
    });
}

#[test]
fn an_owner_that_recovers_its_own_fenced_log_knows_that_writes_are_lost() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(0), cluster.host(1));
        owner.engine.create(&named("disk"), 1 << 20).await.unwrap();
        let (attachment, device) = attach(&owner.engine, "disk").await;
        store(&device, 1).await;
        let estranged = estrange(&cluster, 0).await;
        let _sealing = cluster.network.trap_commit("segment/");
        heir.engine.checkpoint(&named("disk"), &named("never")).await.unwrap_err();
        cluster.wipe_host(1);
        fill(&device, 0..1, 2).await;
        drop(estranged);
        wait(10).await;
        let refusal = owner.engine.reattach(&attachment).await.map(drop).unwrap_err();
        assert!(matches!(refusal, Error::Volume(VolumeError::WritesLost(_))), "{refusal}");
    });
}
