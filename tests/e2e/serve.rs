//! Starting and stopping a host, and what it keeps private.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use crate::support::{self, Host, assert_contains, noise};

#[test]
fn a_second_host_is_refused_and_the_first_carries_on() {
    let host = Host::start();
    let mut disk = host.create("disk", "1M");
    assert_contains(&host.fail(&["serve"]), host.data().to_str().unwrap());
    disk.write_fua(0, &noise(1, 4096)).unwrap();
    assert_eq!(host.connect("disk").read(0, 4096).unwrap(), noise(1, 4096));
}

#[test]
fn either_signal_stops_it_cleanly_with_clients_connected() {
    let mut host = Host::start();
    host.run(&["create", "disk", "--size", "1M"]);
    // Many times, because the threads end in a different order each time.
    for (seed, signal) in (0..30).zip([Signal::TERM, Signal::INT].into_iter().cycle()) {
        let (mut disk, _idle) = (host.connect("disk"), host.api());
        disk.write(0, &noise(seed, 4096)).unwrap();
        host.stop_with(signal);
        assert!(!host.data().join("api.sock").exists() && !host.nbd_socket("disk").exists());
        assert_contains(&host.fail(&["list"]), "coppice serve");
        host.restart();
        let mut disk = support::Nbd::connect(&host.nbd_socket("disk")).unwrap();
        assert_eq!(disk.read(0, 4096).unwrap(), noise(seed, 4096));
    }
}

#[test]
fn a_missing_or_wrong_master_key_is_refused_and_nothing_is_lost() {
    let mut host = Host::start();
    host.create("disk", "4K").write(0, &noise(1, 4096)).unwrap();
    host.stop();
    let key = host.data().join("master.key");
    fs::rename(&key, host.path("moved.key")).unwrap();
    assert_contains(&host.fail(&["serve"]), "master key");
    assert!(!key.exists(), "a new key would hide the loss of the old one");
    assert_contains(&host.fail(&["serve", "--master-key", "absent.key"]), "absent.key");
    let other = Host::start();
    fs::copy(other.data().join("master.key"), &key).unwrap();
    assert_contains(&host.fail(&["serve"]), "master key");
    fs::write(&key, "not a key").unwrap();
    assert_contains(&host.fail(&["serve"]), "master key");

    let moved = host.path("moved.key");
    let host = Host::start_at(host.data(), &["--master-key", moved.to_str().unwrap()]);
    assert_eq!(host.contents("disk"), noise(1, 4096));
}

#[test]
fn data_is_never_stored_in_the_clear_and_sockets_are_the_owners() {
    let mut host = Host::start();
    let secret = "do-not-store-me.".repeat(1 << 16);
    let mut disk = host.create("disk", "4M");
    disk.write(0, secret.as_bytes()).unwrap();
    disk.write_fua(2 << 20 | 512, &secret.as_bytes()[..512]).unwrap();
    fs::write(host.path("secret.img"), &secret).unwrap();
    host.run(&["import", "imported", "secret.img"]);
    host.run(&["checkpoint", "disk", "one"]);
    for file in
        [host.nbd_socket("disk"), host.data().join("api.sock"), host.data().join("master.key")]
    {
        assert_eq!(fs::metadata(&file).unwrap().mode() & 0o077, 0, "{file:?}");
    }
    host.kill();
    let search =
        support::output(host.tool("grep").args(["-rl", "do-not-store", "data", "secret.img"]));
    assert_eq!(String::from_utf8_lossy(&search.stdout), "secret.img\n");
}

#[test]
fn paths_longer_than_a_socket_address_work() {
    let long = "long/".repeat(40);
    let mut host = Host::start_at(&long, &[]);
    host.run(&["create", "disk", "--size", "1M"]);
    host.run(&["attach", "disk", "--nbd", &format!("{long}disk.nbd")]);
    host.restart();
    assert_eq!(
        host.shell(&format!("cd {long}; nbdinfo --size nbd+unix:///?socket=disk.nbd")),
        "1048576\n"
    );
}

#[test]
fn a_client_finds_its_host_by_flag_or_in_the_xdg_directory() {
    let host = Host::start_at(".local/share/coppice", &[]);
    host.shell(
        "unset COPPICE_DATA XDG_DATA_HOME
         HOME=$PWD $COPPICE create one --size 1M
         HOME=/nowhere XDG_DATA_HOME=$PWD/.local/share $COPPICE create two --size 1M
         COPPICE_DATA=/nowhere $COPPICE create three --size 1M --data .local/share/coppice",
    );
    assert_eq!(host.names(), ["one", "three", "two"]);
}
