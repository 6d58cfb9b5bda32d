//! Attachments, across restarts and beside other users of their paths.

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};

use serde_json::{Value, json};

use crate::support::{Host, MIB, Nbd, assert_contains, noise};

fn attachments(host: &Host, reference: &str) -> Value {
    host.json(&["info", reference])["attachments"].take()
}

#[test]
fn attachments_and_unflushed_writes_survive_a_kill() {
    let mut host = Host::start();
    host.create("disk", "64M");
    host.run(&["create", "guest", "--size", "1M"]);
    host.run(&["attach", "guest", "--vhost-user", "guest.sock"]);
    let socket = host.nbd_socket("disk");
    for round in 0..5 {
        Nbd::connect(&socket).unwrap().write(round * MIB + 512, &noise(round, 70_144)).unwrap();
        host.restart();
        UnixStream::connect(host.path("guest.sock")).unwrap();
        let mut disk = Nbd::connect(&socket).unwrap();
        for earlier in 0..=round {
            assert!(disk.read(earlier * MIB + 512, 70_144).unwrap() == noise(earlier, 70_144));
        }
    }
    assert_eq!(host.json(&["detach", "guest"])[0]["protocol"], "vhost-user");
    host.restart();
    assert!(!host.path("guest.sock").exists());
    assert_eq!(attachments(&host, "guest"), json!([]));
}

#[test]
fn five_hundred_attachments_are_back_when_the_host_is_ready() {
    let mut host = Host::start_with(&["--memory", "128M"]);
    let mut api = host.api();
    let names: Vec<_> = (0..500).map(|index| (index, format!("vol-{index}"))).collect();
    for (seed, name) in &names {
        let socket = host.nbd_socket(name);
        api.post("/v1/volumes", json!({"name": name, "size_bytes": MIB}));
        let attach = json!({"protocol": "nbd", "socket": socket});
        api.post(&format!("/v1/volumes/{name}/attachments"), attach);
        Nbd::connect(&socket).unwrap().write(0, &noise(*seed, 4096)).unwrap();
    }
    host.restart();
    for (seed, name) in &names {
        let mut disk = Nbd::connect(&host.nbd_socket(name)).unwrap();
        assert!(disk.read(0, 4096).unwrap() == noise(*seed, 4096), "{name}");
    }
    host.stop();
}

#[test]
fn one_that_cannot_come_back_is_shown_as_failed_until_made_again() {
    let mut host = Host::start();
    host.create("fine", "1M");
    host.run(&["create", "disk", "--size", "1M"]);
    fs::create_dir(host.path("run")).unwrap();
    host.run(&["attach", "disk", "--nbd", "run/disk.nbd"]);
    Nbd::connect(&host.path("run/disk.nbd")).unwrap().write(0, &noise(1, 4096)).unwrap();
    host.kill();
    fs::remove_dir_all(host.path("run")).unwrap();
    host.restart();

    Nbd::connect(&host.nbd_socket("fine")).unwrap();
    let failed = &attachments(&host, "disk")[0];
    assert_eq!(failed["state"], "failed");
    assert_contains(failed["cause"].as_str().unwrap(), "No such file or directory");
    assert_contains(&host.run(&["list"]), "failed: cannot listen");
    assert_contains(&host.fail(&["attach", "disk", "--nbd", "run/disk.nbd"]), "directory");
    assert_eq!(host.connect("disk").read(0, 4096).unwrap(), noise(1, 4096));
    let replaced = attachments(&host, "disk");
    assert!(replaced[0]["state"] == "serving" && replaced[1].is_null(), "{replaced}");
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let host = Host::start();
    host.run(&["create", "disk", "--size", "1M"]);
    host.shell("echo precious > file; mkdir directory; ln -s nowhere link; ln -s . alias");
    for path in ["file", "directory", "link"] {
        assert_contains(&host.fail(&["attach", "disk", "--nbd", path]), "not a socket");
    }
    assert_contains(&host.fail(&["attach", "disk", "--nbd", "absent/"]), "ends in a name");
    let _live = UnixListener::bind(host.path("live")).unwrap();
    for path in ["live", "data/api.sock"] {
        assert_contains(&host.fail(&["attach", "disk", "--nbd", path]), "already listens");
    }
    host.create("other", "1M");
    assert_contains(
        &host.fail(&["attach", "disk", "--vhost-user", "alias/other.nbd"]),
        "detach other",
    );
    assert_eq!(attachments(&host, "disk"), json!([]));
    UnixStream::connect(host.path("live")).unwrap();

    let mut dead = Host::start();
    dead.kill();
    fs::rename(dead.data().join("api.sock"), host.nbd_socket("disk")).unwrap();
    host.connect("disk");
    host.shell("mv file disk.nbd");
    host.run(&["detach", "disk"]);
    assert_eq!(fs::read_to_string(host.nbd_socket("disk")).unwrap(), "precious\n");
}

#[test]
fn there_is_one_writer_and_checkpoints_take_no_writes() {
    let host = Host::start();
    let data = noise(1, 4096);
    let mut disk = host.create("disk", "1M");
    disk.write(0, &data).unwrap();
    assert_contains(&host.fail(&["attach", "disk", "--nbd", "second.nbd"]), "disk.nbd");
    assert!(!host.path("second.nbd").exists());
    host.run(&["checkpoint", "disk", "one"]);
    host.run(&["attach", "disk", "--nbd", "reader & co.nbd", "--read-only"]);
    for mut reader in
        [host.connect("disk@one"), Nbd::connect(&host.path("reader & co.nbd")).unwrap()]
    {
        assert!(reader.is_read_only);
        for refused in
            [reader.write(0, &[7; 512]), reader.trim(0, 4096), reader.write_zeroes(0, 512)]
        {
            assert_eq!(refused.unwrap_err().raw_os_error(), Some(libc::EPERM));
        }
        assert_eq!(reader.read(0, 4096).unwrap(), data);
    }
    assert_contains(&host.fail(&["resize", "disk@one", "2M"]), "name");
    host.run(&["detach", "disk", "--socket", "reader & co.nbd"]);
    disk.write_fua(0, &data).unwrap();
    host.run(&["detach", "disk"]);
    assert!(disk.write(0, &data).is_err());
    assert_contains(&host.fail(&["detach", "disk"]), "not attached");
}

#[test]
fn a_hundred_cycles_of_write_checkpoint_detach_and_attach() {
    let host = Host::start();
    host.run(&["create", "disk", "--size", "256K"]);
    let mut model = vec![0; 256 << 10];
    let mut states = Vec::new();
    for cycle in 0..100 {
        let mut disk = host.connect("disk");
        assert!(disk.read(0, model.len()).unwrap() == model, "cycle {cycle}");
        let (offset, data) = (cycle * 37 % 400 * 512, noise(cycle, 20 << 10));
        disk.write(offset, &data).unwrap();
        model[offset as usize..][..data.len()].copy_from_slice(&data);
        host.run(&["checkpoint", "disk", &format!("cycle-{cycle}")]);
        host.run(&["detach", "disk"]);
        states.push(model.clone());
    }
    for (cycle, state) in states.iter().enumerate() {
        assert!(host.contents(&format!("disk@cycle-{cycle}")) == *state, "cycle {cycle}");
    }
    host.run(&["fsck"]);
}
