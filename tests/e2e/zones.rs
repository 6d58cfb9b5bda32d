//! Volumes that are held to zones, on real nodes.

use std::fs;

use serde_json::json;

use crate::support::{Cluster, Host, Node, assert_contains, files_under, noise, wait_until};

const BYTES: usize = 256 << 10;

fn replica_count(node: &Node) -> usize {
    files_under(&node.data().join("segments")).len()
}

#[test]
fn zones_that_cannot_be_had_are_refused() {
    let embedded = Host::start();
    let refusal = embedded.fail(&["create", "disk", "--size=1M", "--zones=a,b,c"]);
    assert_contains(&refusal, "no zones");
    let cluster = Cluster::start();
    let host = cluster.host();
    fs::write(host.path("image"), noise(1, 4096)).unwrap();
    for (zones, cause) in [
        ("a,b,x", "no node is in a zone `x`: the zones are a, b, c"),
        ("a,b", "name 3 to 16 different zones"),
        ("a,b,b", "name 3 to 16 different zones"),
        ("", "name 3 to 16 different zones"),
    ] {
        for command in [&["create", "disk", "--size=1M"][..], &["import", "disk", "image"]] {
            assert_contains(&host.fail(&[command, &["--zones", zones]].concat()), cause);
        }
    }
    assert!(host.names().is_empty() && embedded.names().is_empty());
    host.run(&["create", "disk", "--files", "--zones", "c, a,b,"]);
    assert_contains(&host.run(&["info", "disk"]), "a, b, c");
}

#[test]
fn no_byte_leaves_its_zones_through_repair_takeover_drain_or_outage() {
    let (mut cluster, cold) = (Cluster::start(), tempfile::tempdir().unwrap());
    let outsiders = [cluster.add_node("d"), cluster.add_node("e")];
    let cold_store = format!("--cold-store=file://{}", cold.path().display());
    let [mut first, second] = [(); 2].map(|()| cluster.host_with(&[&cold_store]));
    let assert_held = |cluster: &Cluster, step: &str| {
        assert_eq!(outsiders.map(|index| replica_count(&cluster.nodes[index])), [0, 0], "{step}");
        assert!(files_under(cold.path()).is_empty(), "{step}");
        assert!(files_under(&second.data().join("cache")).is_empty(), "{step}");
    };
    let mut expected = noise(1, BYTES);
    fs::write(first.path("image"), &expected).unwrap();
    first.shell(
        "$COPPICE import base image --zones a,b,c; $COPPICE checkpoint base clean
         $COPPICE branch base@clean twig; $COPPICE branch twig disk
         $COPPICE create files --files --zones a,b,c",
    );
    for reference in ["base@clean", "disk"] {
        assert_eq!(second.json(&["info", reference])["zones"], json!(["a", "b", "c"]));
    }
    let mount = first.mount("files", "m", &[]);
    first.shell("cp image m; $COPPICE unmount m; $COPPICE delete base --with-checkpoints");
    drop(mount);
    expected[..BYTES / 2].copy_from_slice(&noise(2, BYTES / 2));
    first.connect("disk").write(0, &expected[..BYTES / 2]).unwrap();
    first.shell("$COPPICE delete twig; $COPPICE gc");
    assert_held(&cluster, "compaction");

    cluster.nodes[2].wipe();
    expected[..4096].fill(3);
    first.connect("disk").write_fua(0, &expected[..4096]).unwrap();
    first.kill();
    let mut disk = second.connect("disk");
    assert!(disk.read(0, BYTES).unwrap() == expected);
    assert_held(&cluster, "takeover");
    cluster.nodes[2].restart();
    wait_until("the repair is done", || {
        second.run(&["gc"]);
        second.json(&["status"])["short_segments"] == 0
    });
    assert_held(&cluster, "repair");

    let leaver = cluster.nodes[0].address().to_string();
    assert_contains(&second.fail(&["drain", &leaver]), "held to the zones a, b, c");
    let heir = cluster.add_node("a");
    second.run(&["drain", &leaver]);
    wait_until("the node is empty", || replica_count(&cluster.nodes[0]) == 0);
    assert!(replica_count(&cluster.nodes[heir]) > 0);
    assert_held(&cluster, "drain");

    cluster.nodes[1..3].iter_mut().for_each(Node::kill);
    let writer = std::thread::spawn(move || disk.write_fua(0, &[4; 4096]));
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(!writer.is_finished(), "a write was answered with one zone");
    assert_held(&cluster, "outage");
    second.create("free", "1M").write_fua(0, &[5; 4096]).unwrap();
    assert!(outsiders.iter().all(|index| replica_count(&cluster.nodes[*index]) > 0));
    cluster.nodes[1..3].iter_mut().for_each(Node::restart);
    writer.join().unwrap().unwrap();
    expected[..4096].fill(4);
    assert!(second.contents("disk") == expected);
    second.run(&["fsck"]);
}
