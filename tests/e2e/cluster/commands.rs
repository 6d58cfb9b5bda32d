//! Any host takes any command.

use std::thread;

use serde_json::json;

use super::ledger::Ledger;
use super::{attachment_states, status};
use crate::support::{Cluster, Host, MIB, Nbd, assert_contains};

#[test]
fn a_host_that_neither_owns_nor_leads_answers_every_command() {
    let cluster = Cluster::start();
    let (_leader, owner, other) = (cluster.host(), cluster.host(), cluster.host());
    let (mut before, mut disk) = Ledger::create(&owner, "vol", 4);
    other.run(&["checkpoint", "vol", "before"]);
    let mut after = before.clone();
    // Completed, and not flushed.
    disk.write(MIB, &[7; 4096]).unwrap();
    after.contents[MIB as usize..][..4096].fill(7);
    other.run(&["branch", "vol", "copy"]);
    after.check_image(&other.contents("copy"));
    after.check_image(&other.contents("vol"));
    before.check_image(&other.contents("vol@before"));
    let ranges = &other.json(&["diff", "vol@before", "vol"])["ranges"];
    assert_eq!(*ranges, json!([{ "offset": MIB, "length": 4096 }]));

    let info = other.json(&["info", "vol"]);
    assert_eq!(info["data_bytes"], 4 * MIB);
    assert_eq!(info["attachments"][0]["host"], status(&other)["hosts"][1]["id"]);
    assert_eq!(info["attachments"], owner.json(&["info", "vol"])["attachments"]);
    assert_contains(&other.run(&["list"]), "vol.nbd on host");
    let refused: [&[&str]; 3] = [
        &["attach", "vol", "--nbd", "second.nbd"],
        &["restore", "vol@before"],
        &["delete", "vol", "--with-checkpoints"],
    ];
    for command in refused {
        assert_contains(&other.fail(command), "is attached");
    }
    let written = after.write_during(&mut disk, |_| {
        other.run(&["gc"]);
        other.run(&["fsck"]);
    });
    written.unwrap();
    other.run(&["resize", "vol", "5M"]);
    assert_eq!(Nbd::connect(&owner.nbd_socket("vol")).unwrap().size_bytes, 5 * MIB);
    after.contents.resize(5 * MIB as usize, 0);

    assert_eq!(other.json(&["detach", "vol"]).as_array().unwrap().len(), 1);
    assert!(disk.flush().is_err() && !owner.nbd_socket("vol").exists());
    assert_contains(&other.fail(&["detach", "vol"]), "not attached");
    after.check(&mut other.connect("vol"));
    owner.run(&["detach", "vol", "--socket", other.nbd_socket("vol").to_str().unwrap()]);
    owner.run(&["restore", "vol@before"]);
    before.check_image(&other.contents("vol")[..4 * MIB as usize]);
    other.run(&["delete", "vol", "--with-checkpoints"]);
    assert_eq!(owner.names(), ["copy"]);
}

#[test]
fn a_dead_hosts_volume_is_detached_and_deleted_from_another() {
    let cluster = Cluster::start();
    let (mut owner, other) = (cluster.host(), cluster.host());
    let (mut ledger, _) = Ledger::create(&owner, "vol", 1);
    owner.kill();
    assert_eq!(attachment_states(&other, "vol"), ["unreachable"]);
    other.run(&["detach", "vol"]);
    ledger.check_image(&other.contents("vol"));
    other.run(&["delete", "vol"]);
    assert_eq!(status(&other)["hosts"][0]["is_up"], false);
    owner.restart();
    assert_eq!(owner.json(&["list"]), json!([]));
}

#[test]
fn branches_of_one_checkpoint_run_on_two_hosts_at_once() {
    let cluster = Cluster::start();
    let hosts = [cluster.host(), cluster.host()];
    let (mut base, _) = Ledger::create(&hosts[0], "base", 4);
    hosts[0].run(&["checkpoint", "base", "clean"]);
    let run_branch = |index: usize| {
        let (host, name, mut ledger) =
            (&hosts[index], format!("job-{index}"), base.branch(index as u64 + 1));
        host.run(&["branch", "base@clean", &name]);
        let mut disk = host.connect(&name);
        let written = ledger.write_during(&mut disk, |progress| {
            host.run(&["gc"]);
            progress.wait_for_more();
        });
        written.unwrap();
        ledger.check(&mut disk);
        (name, ledger)
    };
    let branches = thread::scope(|scope| {
        [0, 1].map(|index| scope.spawn(move || run_branch(index))).map(|job| job.join().unwrap())
    });
    for host in &hosts {
        base.check(&mut host.connect("base@clean"));
    }
    assert_eq!(attachment_states(&hosts[1], "base@clean"), ["serving", "serving"]);
    hosts[1].run(&["detach", "base@clean"]);
    hosts[1].run(&["detach", "base"]);
    hosts[1].run(&["delete", "base", "--with-checkpoints"]);
    hosts[1].run(&["gc"]);
    for ((name, mut ledger), other) in branches.into_iter().zip(hosts.iter().rev()) {
        ledger.check_image(&other.contents(&name));
    }
    hosts[0].run(&["fsck"]);
}

#[test]
fn a_host_without_a_cluster_has_a_status_and_no_nodes() {
    let host = Host::start();
    assert_eq!(host.json(&["status"])["nodes"], json!([]));
    assert_contains(&host.fail(&["drain", "1"]), "not part of a cluster");
}
