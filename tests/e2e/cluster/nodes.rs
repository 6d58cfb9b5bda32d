//! Nodes that are lost, damaged, replaced and drained.

use std::time::Duration;

use serde_json::Value;

use super::ledger::Ledger;
use super::{bytes_under, damage, status, wait_for_three_replicas};
use crate::support::{Cluster, Host, MIB, Node, assert_contains, wait_until};

fn node_status(host: &Host, node: &Node) -> Value {
    let status = status(host);
    let mut nodes = status["nodes"].as_array().unwrap().iter();
    nodes.find(|each| each["address"] == node.address().to_string()).unwrap().clone()
}

/// Destroys every node but one, and reads the detached volume through a host with no cache.
#[track_caller]
fn assert_whole_on(cluster: &mut Cluster, survivor: usize, ledger: &mut Ledger) {
    let others = cluster.nodes.iter_mut().enumerate().filter(|(index, _)| *index != survivor);
    others.for_each(|(_, node)| node.kill());
    ledger.check_image(&cluster.host().contents("vol"));
}

/// Replaces node 2's disk, and returns when a slow repair has begun to fill it.
fn begin_repair(cluster: &mut Cluster) {
    let node = &mut cluster.nodes[2];
    node.wipe();
    node.proxy().set_delay(Duration::from_millis(50));
    node.restart();
    wait_until("the repair has begun", || bytes_under(&node.data()) > MIB);
}

#[test]
fn a_wiped_node_returns_at_its_old_address() {
    let mut cluster = Cluster::start();
    let (mut first, second) = (cluster.host(), cluster.host());
    let (mut ledger, mut disk) = Ledger::create(&first, "vol", 4);
    let old_id = node_status(&second, &cluster.nodes[0])["id"].clone();
    cluster.nodes[1].kill();
    ledger.write(&mut disk, 20);
    first.kill();
    cluster.nodes[0].wipe();
    cluster.nodes[2].kill();
    cluster.nodes[0].restart();
    cluster.nodes[1].restart();
    assert_ne!(node_status(&second, &cluster.nodes[0])["id"], old_id);

    // Two nodes answer, and neither has the last writes.
    second.fail(&["attach", "vol", "--nbd", "early.nbd"]);
    cluster.nodes[2].restart();
    wait_until("it is up", || node_status(&second, &cluster.nodes[2])["is_up"] == true);
    ledger.check(&mut second.connect("vol"));
    second.run(&["detach", "vol"]);
    wait_for_three_replicas(&second);
    assert_whole_on(&mut cluster, 0, &mut ledger);
}

#[test]
fn a_second_node_fails_during_a_repair() {
    let mut cluster = Cluster::start_proxied();
    let host = cluster.host();
    let (mut ledger, _) = Ledger::create(&host, "vol", 24);
    host.run(&["detach", "vol"]);
    host.run(&["gc"]);
    begin_repair(&mut cluster);
    cluster.nodes[0].wipe();
    cluster.nodes[2].proxy().cut();
    cluster.nodes[2].proxy().set_delay(Duration::ZERO);
    ledger.check_image(&host.contents("vol"));
    cluster.nodes[0].restart();
    wait_for_three_replicas(&host);
    host.run(&["fsck"]);
    assert_whole_on(&mut cluster, 2, &mut ledger);
}

#[test]
fn single_sectors_are_written_during_a_repair() {
    let mut cluster = Cluster::start_proxied();
    let host = cluster.host();
    let (mut ledger, mut disk) = Ledger::create(&host, "vol", 16);
    host.run(&["gc"]);
    ledger.sectors_per_write_max = 1;
    let written = ledger.write_during(&mut disk, |progress| {
        begin_repair(&mut cluster);
        progress.wait_for_more();
        cluster.nodes[2].proxy().set_delay(Duration::ZERO);
        wait_for_three_replicas(&host);
        progress.wait_for_more();
    });
    written.unwrap();
    ledger.check(&mut disk);
    host.run(&["detach", "vol"]);
    host.run(&["fsck"]);
    wait_for_three_replicas(&host);
    assert_whole_on(&mut cluster, 2, &mut ledger);
}

#[test]
fn a_damaged_replica_is_read_around_and_healed() {
    let mut cluster = Cluster::start_proxied();
    let mut host = cluster.host();
    let (mut ledger, _) = Ledger::create(&host, "vol", 4);
    host.run(&["detach", "vol"]);
    host.stop();
    assert!(damage(&cluster.nodes[0].data().join("segments")) >= 1024);
    // Hosts read from the nearest node first.
    cluster.nodes[1..].iter().for_each(|node| node.proxy().set_delay(Duration::from_millis(10)));
    host.restart();
    ledger.check_image(&host.contents("vol"));
    host.run(&["fsck"]);
    wait_for_three_replicas(&host);
    assert_whole_on(&mut cluster, 0, &mut ledger);
}

#[test]
fn too_few_zones_is_an_error() {
    let mut cluster = Cluster::empty();
    for zone in ["a", "a", "b"] {
        cluster.add_node(zone);
    }
    let host = cluster.host();
    std::fs::write(host.path("image"), [1; 4096]).unwrap();
    assert_contains(&host.fail(&["import", "vol", "image"]), "registered in 2 zones");
    assert!(host.create("empty", "1M").write_fua(0, &[1; 512]).is_err());
    cluster.add_node("c");
    host.run(&["import", "vol", "image"]);
    host.connect("empty").write_fua(0, &[1; 512]).unwrap();
}

#[test]
fn a_node_is_drained_under_a_writer() {
    let mut cluster = Cluster::start();
    let host = cluster.host();
    let (mut ledger, mut disk) = Ledger::create(&host, "vol", 8);
    host.run(&["gc"]);
    let (mut idle_ledger, mut idle_disk) = Ledger::create(&host, "idle", 1);
    host.run(&["checkpoint", "idle", "folded"]);
    let leaver = cluster.nodes[0].address().to_string();
    assert_contains(&host.fail(&["drain", &leaver]), "fewer than 3 zones");
    assert_contains(&host.fail(&["drain", "nobody"]), "no node");
    let heir = cluster.add_node("a");
    let heir_id = node_status(&host, &cluster.nodes[heir])["id"].to_string();
    assert_eq!(host.json(&["drain", &heir_id])["is_draining"], true);
    assert_contains(&host.run(&["status"]), "draining");
    host.run(&["drain", &heir_id, "--undo"]);

    let written = ledger.write_during(&mut disk, |progress| {
        host.run(&["drain", &leaver]);
        wait_until("it is empty", || node_status(&host, &cluster.nodes[0])["replicas"] == 0);
        cluster.nodes[0].wipe();
        progress.wait_for_more();
    });
    written.unwrap();
    idle_ledger.check(&mut idle_disk);
    host.run(&["detach", "vol"]);
    host.run(&["fsck"]);
    wait_for_three_replicas(&host);
    assert_whole_on(&mut cluster, heir, &mut ledger);
}
