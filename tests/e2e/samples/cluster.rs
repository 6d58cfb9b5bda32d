//! A cluster's catalog, its nodes' and a host's directories, its cold store and its key.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use coppice_catalog::{Store, Transaction};
use coppice_etcd::{Etcd, EtcdOptions};
use coppice_runtime::Runtime;

use super::{Edition, copy};
use crate::support::{Cluster, Host, files_under, noise};

const BYTES: usize = 8192;

/// By namespace, keys and values in hexadecimal.
pub type Rows = BTreeMap<String, BTreeMap<String, String>>;

pub fn rows(sample: &Path) -> Rows {
    serde_json::from_slice(&fs::read(sample.join("etcd.json")).unwrap()).unwrap()
}

fn with_etcd<T>(cluster: &Cluster, work: impl AsyncFnOnce(Etcd) -> T) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let options = EtcdOptions::new(vec![cluster.etcd.url()]);
        work(Etcd::connect(options, Runtime::system()).await.unwrap()).await
    })
}

fn start_host(cluster: &Cluster, sample: &Path) -> Host {
    let mut arguments = cluster.serve_arguments();
    arguments.push(format!("--cold-store=file://{}", sample.join("cold").display()));
    Host::start_at(sample.join("host"), &Vec::from_iter(arguments.iter().map(String::as_str)))
}

pub fn write(sample: &Path) {
    let mut cluster = Cluster::start();
    fs::create_dir(sample.join("cold")).unwrap();
    let mut host = start_host(&cluster, sample);
    host.create("cold", "8K").write(0, &noise(1, BYTES)).unwrap();
    host.run(&["create", "held", "--size=8K", "--zones=a,b,c"]);
    host.connect("held").write(0, &noise(3, BYTES)).unwrap();
    host.run(&["gc"]);
    host.create("open", "8K").write_fua(0, &noise(2, BYTES)).unwrap();
    host.kill();
    for (index, node) in cluster.nodes.iter_mut().enumerate() {
        node.kill();
        copy(&node.data(), &sample.join(format!("node-{index}")));
    }
    copy(&cluster.secrets().join("master.key"), &sample.join("master.key"));
    let mut rows = Rows::new();
    with_etcd(&cluster, async |etcd| {
        for namespace in ["catalog", "presence"] {
            let found = etcd.store(namespace).scan(vec![Vec::new()]).await.unwrap().concat();
            let found =
                found.into_iter().map(|(key, value)| (hex::encode(key), hex::encode(value)));
            rows.insert(namespace.into(), found.collect());
        }
    });
    fs::write(sample.join("etcd.json"), serde_json::to_vec(&rows).unwrap()).unwrap();
}

pub fn check(sample: &Path, edition: Edition) {
    let mut cluster = Cluster::empty();
    copy(&sample.join("master.key"), &cluster.secrets().join("master.key"));
    with_etcd(&cluster, async |etcd| {
        for (namespace, rows) in rows(sample) {
            let bytes = |text: &String| hex::decode(text).unwrap();
            let changes =
                rows.iter().map(|(key, value)| (bytes(key), Some(bytes(value)))).collect();
            let all = Transaction { conditions: Vec::new(), changes };
            assert!(etcd.store(&namespace).commit(all).await.unwrap());
        }
    });
    for (index, zone) in ["a", "b", "c"].into_iter().enumerate() {
        let name = format!("node-{index}");
        copy(&sample.join(&name), &cluster.secrets().with_file_name(name).join("data"));
        cluster.add_node(zone);
    }
    assert!(!files_under(&sample.join("cold")).is_empty());
    let host = start_host(&cluster, sample);
    assert!(host.contents("cold") == noise(1, BYTES));
    assert!(host.contents("open") == noise(2, BYTES));
    if edition >= Edition::Service {
        assert!(host.contents("held") == noise(3, BYTES));
        assert_eq!(host.json(&["info", "held"])["zones"], serde_json::json!(["a", "b", "c"]));
    }
    host.shell("$COPPICE fsck; $COPPICE gc; $COPPICE fsck");
}
