use coppice_sim::world::cluster::Machine;

use super::{cluster, cut, estrange, store, take_over, wait, written};
use crate::rig::{checkpoint, contents, fill, read};

#[test]
fn a_host_reads_a_segment_that_it_wrote_and_another_has_moved() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(1), cluster.host(0));
        let old = written(&owner, "disk").await;
        for byte in 2..6 {
            store(&old, byte).await;
        }
        let estranged = estrange(&cluster, 1).await;
        let _new = take_over(&heir, "disk").await;
        heir.engine.gc().await.unwrap();
        drop(estranged);
        wait(3).await;
        assert_eq!(contents(&owner.engine, "disk").await.unwrap()[0], 5);
    });
}

#[test]
fn a_deposed_owner_whose_data_is_reclaimed_reports_a_fence_and_not_damage() {
    let cluster = cluster(3);
    cluster.live(async {
        let (owner, heir) = (cluster.host(1), cluster.host(0));
        let old = written(&owner, "disk").await;
        wait(1).await;
        owner.process.set_frozen(true);
        store(&take_over(&heir, "disk").await, 2).await;
        heir.engine.gc().await.unwrap();
        // The read begins before the host has woken and checked its claims.
        let thaw = async { owner.process.set_frozen(false) };
        let refusal = futures::future::join(read(&old, 0..1), thaw).await.0.unwrap_err();
        assert!(refusal.to_string().contains("fenced"), "{refusal}");
    });
}

#[test]
fn a_host_reads_from_nodes_that_it_has_not_heard_of_yet() {
    let cluster = cluster(3);
    cluster.live(async {
        let (writer, reader) = (cluster.host(0), cluster.host(1));
        let estranged = cut(&cluster, 1, Machine::Catalog);
        for node in 0..3 {
            cluster.wipe_node(node);
            cluster.restart_node(node).await;
        }
        wait(1).await;
        let _device = written(&writer, "disk").await;
        checkpoint(&writer.engine, "disk@start").await;
        drop(estranged);
        assert_eq!(contents(&reader.engine, "disk@start").await.unwrap()[0], 1);
    });
}

#[test]
fn a_damaged_cache_of_writes_that_no_node_has_yet_is_filled_again() {
    let cluster = cluster(3);
    cluster.live(async {
        let device = written(&cluster.host(0), "disk").await;
        // Between two of the ticks at which the writer sends what has waited.
        tokio::time::sleep(std::time::Duration::from_millis(1050)).await;
        fill(&device, 1..2, 2).await;
        assert_eq!(read(&device, 0..1).await.unwrap(), [1]);
        cluster.damage_cache(0);
        assert_eq!(read(&device, 1..2).await.unwrap(), [2]);
    });
}
