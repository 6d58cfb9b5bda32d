//! Outages that an attached volume sits out.

use std::thread::sleep;
use std::time::Duration;

use super::ledger::Ledger;
use super::{attachment_states, destroy, status};
use crate::support::{self, Cluster, wait_until};

#[test]
fn writes_go_on_while_each_node_in_turn_is_frozen_or_dead() {
    let mut cluster = Cluster::start();
    let mut host = cluster.host();
    let (mut ledger, mut disk) = Ledger::create(&host, "vol", 4);
    let written = ledger.write_during(&mut disk, |progress| {
        for node in &mut cluster.nodes {
            node.freeze();
            progress.wait_for_more();
            node.kill();
            progress.wait_for_more();
            node.restart();
        }
        progress.wait_for_more();
    });
    written.unwrap();
    destroy(&mut host);
    ledger.check(&mut cluster.host().connect("vol"));
}

#[test]
fn with_two_zones_down_no_flush_succeeds_until_one_is_back() {
    let mut cluster = Cluster::start();
    let mut host = cluster.host();
    let (mut ledger, mut disk) = Ledger::create(&host, "vol", 4);
    let written = ledger.write_during(&mut disk, |progress| {
        cluster.nodes[0].wipe();
        cluster.nodes[1].kill();
        // One reply may be on its way, and one more may have been earned.
        let count_max = progress.count() + 2;
        // Longer than a flush waits for replicas in one attempt.
        sleep(Duration::from_secs(12));
        assert!(progress.count() <= count_max);
        assert_ne!(status(&host)["short_segments"], 0);
        cluster.nodes[1].restart();
        progress.wait_for_more();
    });
    written.unwrap();
    ledger.check(&mut disk);
    destroy(&mut host);
    cluster.nodes[0].restart();
    ledger.check(&mut cluster.host().connect("vol"));
}

#[test]
fn a_host_stops_when_told_to_while_two_zones_are_down() {
    let mut cluster = Cluster::start();
    let mut host = cluster.host();
    let (mut ledger, mut disk) = Ledger::create(&host, "vol", 1);
    let written = ledger.write_during(&mut disk, |_| {
        cluster.nodes[..2].iter_mut().for_each(|node| node.kill());
        wait_until("they are missed", || status(&host)["nodes"][1]["is_up"] == false);
        assert!(!host.end_with(rustix::process::Signal::TERM).success());
    });
    assert!(written.is_err());
    cluster.nodes[..2].iter_mut().for_each(|node| node.restart());
    host.restart();
    ledger.check(&mut host.connect("vol"));
}

#[test]
fn attached_volumes_go_on_without_etcd() {
    let mut cluster = Cluster::start();
    let (first, second) = (cluster.host(), cluster.host());
    let (mut ledger, mut disk) = Ledger::create(&first, "vol", 4);
    cluster.etcd.process.kill().unwrap();
    second.fail(&["attach", "vol", "--nbd", "vol.nbd"]);
    first.fail(&["checkpoint", "vol", "never"]);
    // Long enough for the host to want a fold, and for hosts to miss each other.
    for _ in 0..48 {
        ledger.write(&mut disk, 2);
        sleep(Duration::from_millis(250));
    }
    ledger.check(&mut disk);

    cluster.etcd.restart().unwrap();
    cluster.etcd.process.freeze().unwrap();
    ledger.write(&mut disk, 20);
    cluster.etcd.process.thaw().unwrap();
    wait_until("commands work", || {
        support::output(&mut second.command(&["list"])).status.success()
    });
    second.run(&["checkpoint", "vol", "after"]);
    assert_eq!(attachment_states(&second, "vol"), ["serving"]);
    ledger.check_image(&second.contents("vol@after"));
    ledger.write(&mut disk, 5);
    second.run(&["fsck"]);
}
