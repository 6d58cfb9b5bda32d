//! The commands that make, change and show volumes.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{self, GIB, Host, MIB, assert_contains, noise};

#[test]
fn create_list_info_resize_delete() {
    let host = Host::start();
    assert_eq!(host.json(&["list"]), json!([]));
    assert_eq!(host.json(&["create", "disk", "--size", "1.5 gb"])["size_bytes"], 3 * GIB / 2);
    host.connect("disk").write(GIB, &noise(1, MIB as usize)).unwrap();
    assert_contains(&host.run(&["list"]), "1.50 GiB");
    assert_contains(&host.run(&["info", "disk"]), "disk.nbd");
    let info = host.json(&["info", "disk"]);
    assert_eq!((&info["data_bytes"], &info["own_bytes"]), (&json!(MIB), &json!(MIB)));

    assert_eq!(host.json(&["resize", "disk", "1T"])["size_bytes"], 1024 * GIB);
    let mut grown = host.connect("disk");
    assert_eq!(grown.size_bytes, 1024 * GIB);
    grown.write(1023 * GIB, &noise(2, 512)).unwrap();
    assert_eq!(grown.read(GIB, MIB as usize).unwrap(), noise(1, MIB as usize));
    host.fail(&["resize", "disk", "1G"]);

    host.run(&["checkpoint", "disk", "one"]);
    assert!(host.json(&["info", "disk"])["shared_bytes"].as_u64().unwrap() >= MIB);
    assert_contains(&host.fail(&["delete", "disk", "--with-checkpoints"]), "detach");
    host.run(&["detach", "disk"]);
    assert_contains(&host.fail(&["delete", "disk"]), "--with-checkpoints");
    assert_eq!(host.names(), ["disk", "disk@one"]);
    assert_eq!(host.json(&["delete", "disk", "--with-checkpoints"]), json!({"deleted": "disk"}));
    assert_eq!(host.json(&["list"]), json!([]));
}

#[test]
fn restore_keeps_the_state_that_it_leaves() {
    let host = Host::start();
    let mut disk = host.create("disk", "64K");
    let (old, new) = (noise(1, 65536), noise(2, 65536));
    disk.write(0, &old).unwrap();
    assert_eq!(host.json(&["checkpoint", "disk", "old"])["reference"], "disk@old");
    disk.write(0, &new).unwrap();
    assert_contains(&host.fail(&["restore", "disk@old"]), "detach");
    host.run(&["detach", "disk"]);
    assert_contains(&host.fail(&["restore", "disk"]), "disk@LABEL");
    let kept = host.json(&["restore", "disk@old"]);
    assert!(host.contents("disk") == old);
    assert!(host.contents(kept["reference"].as_str().unwrap()) == new);
}

#[test]
fn a_duplicate_or_bad_name_is_refused_and_nothing_is_lost() {
    let host = Host::start();
    let data = noise(1, 4096);
    host.create("disk", "4K").write(0, &data).unwrap();
    host.run(&["checkpoint", "disk", "one"]);
    host.shell("head -c 32M /dev/urandom > big.img");
    for command in [
        "create disk --size 1G",
        "branch disk@one disk",
        "checkpoint disk one",
        "import disk big.img",
    ] {
        assert_contains(&host.fail(&command.split(' ').collect::<Vec<_>>()), "exists");
    }
    for name in ["Upper", "a--b", "a.b", "a/b", "a b", "", "a@b", &"a".repeat(64)] {
        assert_contains(&host.fail(&["create", name, "--size", "1G"]), "name");
    }
    for label in ["a/b", "a?b", "a%2Fb", "a#b", ""] {
        assert_contains(&host.fail(&["checkpoint", "disk", label]), "label");
    }
    for command in ["info", "delete", "detach"] {
        assert_contains(&host.fail(&[command, "absent"]), "absent");
    }
    assert_eq!(host.names(), ["disk", "disk@one"]);
    assert!(host.contents("disk") == data && host.contents("disk@one") == data);
}

#[test]
fn a_branch_outlives_its_overwritten_and_deleted_parent() {
    let mut host = Host::start();
    let mut parent = host.create("parent", "8M");
    let original = noise(1, 8 * MIB as usize);
    parent.write(0, &original).unwrap();
    host.run(&["checkpoint", "parent", "base"]);
    assert_eq!(host.json(&["branch", "parent@base", "one"])["origin"]["reference"], "parent@base");
    host.run(&["branch", "parent", "live"]);
    assert_eq!(host.names(), ["live", "one", "parent", "parent@base"]);
    parent.write(0, &noise(2, 8 * MIB as usize)).unwrap();
    assert!(host.contents("one") == original && host.contents("live") == original);

    host.run(&["detach", "parent"]);
    host.run(&["delete", "parent", "--with-checkpoints"]);
    host.run(&["gc"]);
    host.restart();
    assert!(host.contents("one") == original && host.contents("live") == original);
    host.run(&["fsck"]);
}

#[test]
fn diff_gives_the_ranges_that_changed() {
    let host = Host::start();
    let mut disk = host.create("disk", "1T");
    disk.write(0, &noise(1, MIB as usize)).unwrap();
    host.run(&["checkpoint", "disk", "old"]);
    assert_eq!(host.json(&["diff", "disk@old", "disk"]), json!({"ranges": [], "changed_bytes": 0}));
    disk.trim(8192, 8192).unwrap();
    let mut expected = vec![json!({"offset": 8192, "length": 8192})];
    for offset in (1..6000).map(|index| index * 128 * MIB) {
        disk.write(offset, &noise(offset, 4096)).unwrap();
        expected.push(json!({"offset": offset, "length": 4096}));
    }
    assert_eq!(host.json(&["diff", "disk@old", "disk"])["ranges"], Value::from(expected));
    assert_contains(&host.run(&["diff", "disk", "disk@old"]), "\n8192 8192\n");

    let mut command = host.command(&["diff", "disk@old", "disk"]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let closed = support::output(command.stdout(Stdio::from(writer)));
    assert!(closed.status.success() && closed.stderr.is_empty(), "{closed:?}");
}

#[test]
fn tree_shows_deep_chains_and_deleted_parents() {
    let host = Host::start();
    let mut api = host.api();
    api.post("/v1/volumes", json!({"name": "vol-0", "size_bytes": MIB}));
    for depth in 0..1200 {
        let name = format!("vol-{}", depth + 1);
        api.post(&format!("/v1/volumes/vol-{depth}/branches"), json!({"name": name}));
    }
    let last =
        json!({"reference": "vol-1200", "parent": "vol-1199", "depth": 1200, "deleted": false});
    assert_eq!(host.json(&["tree"])[1200], last);
    let text = host.run(&["tree"]);
    assert!(text.lines().count() == 1201 && text.lines().all(|line| line.len() < 80));

    let host = Host::start();
    host.shell(
        "$COPPICE create base --size 1M; $COPPICE checkpoint base one; $COPPICE branch base@one kid
         $COPPICE delete base --with-checkpoints; $COPPICE create base --size 1M",
    );
    assert_eq!(host.run(&["tree"]), "base (deleted)\n  base@one (deleted)\n    kid\nbase\n");
}
