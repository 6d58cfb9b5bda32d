//! Rotating the master key, as docs/keys.md has an operator do it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{
    Cluster, Host, LoopMount, MIB, assert_contains, fail, files_under, noise, run,
};

const BYTES: usize = 64 << 10;

fn is_accepted(host: &Host, listen: &str, token: &Value) -> bool {
    let mut list = host.command(&["list"]);
    list.env_remove("COPPICE_DATA").env("COPPICE_URL", format!("http://{listen}"));
    list.env("COPPICE_TOKEN", token["token"].as_str().unwrap()).output().unwrap().status.success()
}

fn old_keys(directory: &Path) -> Vec<PathBuf> {
    let is_old = |path: &PathBuf| path.to_str().unwrap().contains("master.key.old-");
    files_under(directory).into_iter().filter(is_old).collect()
}

#[test]
fn a_running_host_rotates_and_then_opens_with_the_new_key_alone() {
    let (cold, listen) = (tempfile::tempdir().unwrap(), coppice_testbed::unused_address().unwrap());
    let (cold_store, listen) = (format!("file://{}", cold.path().display()), listen.to_string());
    let mut host = Host::start_with(&["--cold-store", &cold_store, "--listen", &listen]);
    let mut disk = host.create("disk", "192K");
    disk.write(0, &noise(1, BYTES)).unwrap();
    host.run(&["gc"]);
    disk.write(BYTES as u64, &noise(2, BYTES)).unwrap();
    let (early, key) = (host.json(&["token", "create", "--admin"]), host.data().join("master.key"));
    let old = fs::read(&key).unwrap();

    assert_contains(&host.fail(&["key", "rotate"]), "coppice key new");
    assert_contains(&host.fail(&["key", "new", "data/master.key"]), "add .next to the name");
    fs::write(host.data().join("master.key.next"), "half a key").unwrap();
    assert_contains(&host.fail(&["key", "rotate"]), "is not a master key");
    fs::write(host.data().join("master.key.next"), &old).unwrap();
    assert_contains(&host.fail(&["key", "rotate"]), "has been the master key before");
    host.shell("rm data/master.key.next; $COPPICE key new data/master.key.next");
    let new = fs::read(host.data().join("master.key.next")).unwrap();
    assert_contains(&host.run(&["key", "rotate"]), "coppice key reencrypt");
    disk.write_fua(2 * BYTES as u64, &noise(3, BYTES)).unwrap();
    let late = host.json(&["token", "create", "--admin"]);
    assert_eq!(host.json(&["key", "status"])["old_tokens"], serde_json::json!([early["id"]]));
    host.kill();

    let [kept] = &old_keys(host.data())[..] else { panic!("the old key is not kept") };
    assert_eq!((fs::read(kept).unwrap(), fs::read(&key).unwrap()), (old, new.clone()));
    fs::rename(kept, &key).unwrap();
    assert_contains(&host.fail(&["serve"]), "was replaced by key");
    fs::write(&key, new).unwrap();
    host.restart();
    let expected = [1, 2, 3].map(|seed| noise(seed, BYTES)).concat();
    assert!(host.contents("disk") == expected);
    assert!(is_accepted(&host, &listen, &early) && is_accepted(&host, &listen, &late));

    let objects = files_under(cold.path());
    assert_eq!(host.json(&["key", "reencrypt"])["old_segments"], 0);
    assert!(!objects.is_empty() && !objects.iter().any(|object| object.exists()));
    assert!(host.contents("disk") == expected);
    host.run(&["fsck"]);
}

#[test]
fn a_power_cut_at_any_moment_of_a_rotation_leaves_a_key_that_opens() {
    let disk = LoopMount::ext4(512 * MIB);
    let mut host = Host::start_at(disk.path().join("data"), &[]);
    host.create("disk", "64K").write_fua(0, &noise(1, BYTES)).unwrap();
    let next = host.data().join("master.key.next");
    for (round, millis) in (0..).zip([0, 5, 10, 15, 20, 30, 50, 100]) {
        // As a copy from another machine would be, it is not synced.
        fs::write(&next, hex::encode(noise(round, 32))).unwrap();
        let mut rotate = host.command(&["key", "rotate"]);
        let mut rotate = rotate.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(millis));
        disk.cut_power();
        host.kill();
        rotate.wait().unwrap();
        disk.remount();
        host.restart();
        assert!(host.contents("disk") == noise(1, BYTES));
        host.run(&["key", "status"]);
    }
}

#[test]
fn hosts_with_key_files_of_their_own_rotate_while_one_is_frozen_and_one_down() {
    let (cluster, folder) = (Cluster::start(), tempfile::tempdir().unwrap());
    let key = |index: usize| folder.path().join(format!("{index}.key"));
    let next = |index: usize| key(index).with_added_extension("next");
    let [one, two, frozen, mut down] = [0, 1, 2, 3].map(|index| {
        fs::copy(cluster.secrets().join("master.key"), key(index)).unwrap();
        cluster.host_with(&["--master-key", key(index).to_str().unwrap()])
    });
    let mut disks = BTreeMap::new();
    for (name, host) in [("two", &two), ("frozen", &frozen)] {
        let disk = disks.entry(name).or_insert(host.create(name, "128K"));
        disk.write_fua(0, &noise(1, BYTES)).unwrap();
    }
    down.kill();
    frozen.freeze();
    run(one.command(&["key", "new"]).arg(next(0)));
    assert_contains(&one.fail(&["key", "rotate"]), next(1).to_str().unwrap());
    fs::copy(next(0), next(1)).unwrap();
    one.run(&["key", "rotate"]);
    disks.get_mut("two").unwrap().write_fua(BYTES as u64, &noise(2, BYTES)).unwrap();

    frozen.signal(Signal::CONT);
    crate::support::wait_until("the frozen host is seen to lack the key", || {
        two.run(&["key", "status"]).contains("lacks the new one")
    });
    fs::copy(key(0), next(2)).unwrap();
    disks.get_mut("frozen").unwrap().write_fua(BYTES as u64, &noise(2, BYTES)).unwrap();
    let mut serve = down.command(&["serve", "--master-key", key(3).to_str().unwrap()]);
    assert_contains(&fail(serve.args(cluster.serve_arguments())), "was replaced by key");
    fs::copy(key(0), key(3)).unwrap();
    down.restart();

    assert_eq!(down.json(&["key", "reencrypt"])["old_segments"], 0);
    for name in ["two", "frozen"] {
        assert!(down.contents(name) == [noise(1, BYTES), noise(2, BYTES)].concat());
    }
    one.run(&["fsck"]);
}

#[test]
fn hosts_that_share_their_secrets_rotate_twice_at_once() {
    let cluster = Cluster::start();
    let hosts = [cluster.host(), cluster.host()];
    hosts[0].create("disk", "64K").write_fua(0, &noise(1, BYTES)).unwrap();
    for round in 1..=2 {
        run(hosts[0].command(&["key", "new"]).arg(cluster.secrets().join("master.key.next")));
        let rotations = hosts
            .each_ref()
            .map(|host| host.command(&["key", "rotate"]).stdout(Stdio::null()).spawn().unwrap());
        assert!(rotations.map(|mut rotate| rotate.wait().unwrap().success()).contains(&true));
        crate::support::wait_until("the key is in its place", || {
            !cluster.secrets().join("master.key.next").exists()
        });
        assert_eq!(old_keys(&cluster.secrets()).len(), round);
    }
    assert!(cluster.host().contents("disk") == noise(1, BYTES));
}
