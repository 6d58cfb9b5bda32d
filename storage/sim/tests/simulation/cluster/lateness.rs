//! Messages that arrive twice, and commits that land after they were given up on.

use coppice_sim::world::cluster::{Machine, Traffic};
use coppice_volume::tables::PINS;

use super::{cluster, cut, on, store, take_over, wait, written};
use crate::rig::{checkpoint, contents, create, fill, named, read};

#[test]
fn every_message_may_arrive_twice() {
    let cluster = cluster(3);
    cluster.live(async {
        let traffic = Traffic { repeated_one_in: 1, jitter_one_in: 2, ..Traffic::default() };
        cluster.network.set_traffic(traffic);
        let (owner, other) = (cluster.host(0), cluster.host(1));
        let device = written(&owner, "disk").await;
        for byte in 2..40 {
            store(&device, byte).await;
            checkpoint(&other.engine, &format!("disk@at-{byte}")).await;
        }
        assert_eq!(contents(&other.engine, "disk@at-20").await.unwrap()[0], 20);
    });
}

#[test]
fn a_late_listing_does_not_take_the_place_of_a_released_segment() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(0), cluster.host(1));
        let listing = cluster.network.trap_commit("log/");
        let _old = on(&owner, written(&owner, "disk")).await;
        // An idle log gives up its segments. The nodes miss the sweep that would revoke the listing.
        let cuts = [0, 1, 2].map(|node| cut(&cluster, 0, Machine::Node(node)));
        wait(310).await;
        drop(cuts);
        cluster.catalog_rows().commit(listing.await.unwrap()).await.unwrap();
        cluster.wipe_host(0);
        assert_eq!(read(&take_over(&heir, "disk").await, 0..1).await.unwrap(), [1]);
    });
}

#[test]
fn a_late_listing_does_not_fence_the_next_attempt() {
    let cluster = cluster(3);
    cluster.live(async {
        let (_, device) = create(&cluster.host(0).engine, "disk", 32).await;
        let listing = cluster.network.trap_commit("log/");
        let land = async {
            let listing = listing.await.unwrap();
            cluster.network.stirred().await;
            cluster.catalog_rows().commit(listing).await.unwrap();
        };
        cluster.network.set_traffic(Traffic { latency_ms: 1, ..Traffic::default() });
        futures::future::join(fill(&device, 0..1, 1), land).await;
    });
}

#[test]
fn a_pin_that_lands_after_it_was_given_up_holds_nothing() {
    let cluster = cluster(3);
    cluster.live(async {
        let host = cluster.host(0);
        let _device = written(&host, "disk").await;
        checkpoint(&host.engine, "disk@start").await;
        let pin = cluster.network.trap_commit("volume/");
        host.engine.pin(&named("disk")).await.map(drop).unwrap_err();
        wait(1).await;
        cluster.catalog_rows().commit(pin.await.unwrap()).await.unwrap();
        assert_eq!(cluster.catalog_rows().list(&PINS).await.unwrap(), []);
    });
}

#[test]
fn a_takeover_of_files_that_fails_half_way_leaves_the_volume_an_owner() {
    let cluster = cluster(3);
    cluster.live(async {
        let hosts = [cluster.host(0), cluster.host(1)];
        hosts[0].engine.create_files(&named("files")).await.unwrap();
        let target = hosts[0].engine.target(&named("files")).await.unwrap();
        let _kept_open = on(&hosts[0], hosts[0].engine.open_files(&target)).await.unwrap();
        let estranged = super::estrange(&cluster, 0).await;
        let _lost = cluster.network.trap_commit("attachment/");
        let takeover = async { hosts[1].engine.open_files(&target).await.is_ok() };
        let return_in_time = async {
            wait(1).await;
            drop(estranged);
        };
        assert!(!futures::future::join(on(&hosts[1], takeover), return_in_time).await.0);
        wait(10).await;
        let mut opened = Vec::new();
        for host in [&hosts[1], &hosts[0]] {
            opened.push(on(host, host.engine.open_files(&target)).await.is_ok());
            wait(2).await;
        }
        assert_eq!(opened, [false, true]);
    });
}
