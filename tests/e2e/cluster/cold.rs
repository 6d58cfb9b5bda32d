//! A real object store that is slow, fails and cuts its replies short.

use std::path::Path;
use std::time::Duration;

use coppice_testbed::{Minio, Proxy};

use super::ledger::Ledger;
use super::{bytes_under, damage, status};
use crate::support::{Cluster, Host, MIB, assert_contains};

const COLD_STORE: &str = "--cold-store=s3://bucket/cold";

fn start_store() -> (Minio, Proxy) {
    let minio = Minio::start().unwrap();
    let proxy = Proxy::start(minio.address()).unwrap();
    (minio, proxy)
}

/// `hot` is a directory where the host's segments are until they move.
fn sit_out_faults(host: &mut Host, hot: &Path, proxy: &Proxy) -> Ledger {
    let (mut ledger, _) = Ledger::create(host, "vol", 10);
    host.run(&["detach", "vol"]);
    proxy.fail_requests(2);
    host.run(&["gc"]);
    assert_eq!(status(host)["hot_bytes"], 0);
    assert!(status(host)["cold_bytes"].as_u64().unwrap() >= 10 * MIB);
    assert!(bytes_under(hot) < MIB);

    let faults: [fn(&Proxy); 3] = [
        |proxy| proxy.set_delay(Duration::from_millis(50)),
        // Both more often than one request is retried.
        |proxy| proxy.fail_requests(6),
        |proxy| proxy.cut_replies(300_000, 6),
    ];
    for fault in faults {
        // A new process starts with an empty cache.
        host.stop();
        host.restart();
        let mut disk = host.connect("vol");
        fault(proxy);
        ledger.check(&mut disk);
        proxy.set_delay(Duration::ZERO);
    }

    let mut disk = host.connect("vol");
    assert!(damage(&host.data().join("cache")) >= 2048);
    ledger.check(&mut disk);
    // The cache is whole again, so reads and writes to part of a block need no store.
    proxy.set_refusing(true);
    proxy.cut();
    ledger.check(&mut disk);
    ledger.write(&mut disk, 20);
    proxy.set_refusing(false);
    host.run(&["detach", "vol"]);
    host.run(&["gc"]);
    host.run(&["fsck"]);
    ledger
}

#[test]
fn an_embedded_host_sits_out_the_cold_stores_faults() {
    let (_minio, proxy) = start_store();
    let mut host = Host::start_in("data", &[COLD_STORE], Minio::environment(proxy.address()));
    let hot = host.data().join("segments");
    let mut ledger = sit_out_faults(&mut host, &hot, &proxy);
    host.stop();

    let arguments = [COLD_STORE, "--cache=4M"];
    let mut small = Host::start_in(host.data(), &arguments, Minio::environment(proxy.address()));
    ledger.check_image(&small.contents("vol"));
    assert!((MIB..=4 * MIB).contains(&bytes_under(&host.data().join("cache"))));
    small.stop();
    assert_contains(
        &Host::start_at(host.data(), &[]).fail(&["export", "vol", "image"]),
        "--cold-store",
    );
}

#[test]
fn a_cluster_sits_out_the_cold_stores_faults() {
    let ((_minio, proxy), mut cluster) = (start_store(), Cluster::start());
    let start = |cluster: &Cluster| {
        cluster.host_at("127.0.0.1:0", &[COLD_STORE], Minio::environment(proxy.address()))
    };
    let mut ledger = sit_out_faults(&mut start(&cluster), &cluster.nodes[0].data(), &proxy);
    cluster.nodes.iter_mut().for_each(|node| node.wipe());
    ledger.check_image(&start(&cluster).contents("vol"));
}
