//! Who may join a cluster, and what a node gets to see.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use coppice_network::{Message, Network, Role};
use coppice_runtime::Runtime;
use coppice_testbed::{Etcd, unused_address};
use coppice_tls::{Client, PoolLimits, Secrets};

use super::status;
use crate::support::{self, BINARY, Cluster, Host, assert_contains, files_under};

#[test]
fn init_writes_private_files_and_never_overwrites() {
    let directory = tempfile::tempdir().unwrap();
    let mut init = Command::new(BINARY);
    init.args(["cluster", "init", "--name", "store.example.com", "--secrets"])
        .arg(directory.path());
    support::run(&mut init);
    let key_path = directory.path().join("master.key");
    let key = fs::read(&key_path).unwrap();
    for path in files_under(directory.path()) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        if path != key_path {
            fs::remove_file(path).unwrap();
        }
    }
    assert_contains(&support::fail(&mut init), "master.key already exists");
    assert_eq!(
        (fs::read(&key_path).unwrap(), files_under(directory.path())),
        (key, vec![key_path])
    );
}

#[test]
fn a_nodes_certificate_cannot_act_as_a_hosts() {
    let cluster = Cluster::start();
    let host = cluster.host();
    let host_address = status(&host)["hosts"][0]["address"].as_str().unwrap().to_owned();
    let targets =
        [(Role::Host, host_address), (Role::Node, cluster.nodes[0].address().to_string())];
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        for caller in [Role::Host, Role::Node] {
            let secrets = Secrets::load(&cluster.secrets(), caller).unwrap();
            let client = Client::new(&secrets, Runtime::system(), PoolLimits::default());
            for (role, address) in &targets {
                let reply =
                    client.call(*role, address, Message { head: vec![], body: vec![] }).await;
                assert_eq!(reply.is_ok(), caller == Role::Host, "{caller:?} calls {role:?}");
            }
        }
    });

    for kind in ["crt", "key"] {
        let [node, host] =
            ["node", "host"].map(|role| cluster.secrets().join(format!("{role}.{kind}")));
        fs::copy(node, host).unwrap();
    }
    let mut serve = host.command(&["serve", "--data=other", "--listen=127.0.0.1:0"]);
    assert_contains(
        &support::fail(serve.args(cluster.join_arguments())),
        "not a certificate for this role",
    );
}

#[test]
fn a_node_holds_no_plaintext_and_no_key() {
    let cluster = Cluster::start();
    let host = cluster.host();
    let marker = b"no node may see this, ever. ....";
    let mut disk = host.create("private-name", "1M");
    disk.write_fua(0, &marker.repeat(4096)).unwrap();
    host.run(&["gc"]);
    let key = fs::read_to_string(cluster.secrets().join("master.key")).unwrap();
    let raw_key = hex::decode(key.trim()).unwrap();
    let holds =
        |bytes: &[u8], secret: &[u8]| bytes.windows(secret.len()).any(|part| part == secret);
    for node in &cluster.nodes {
        let stored = Vec::from_iter(node.files().iter().flat_map(fs::read)).concat();
        assert!(stored.len() > marker.len() * 4096);
        for secret in [marker, key.trim().as_bytes(), &raw_key, b"private-name"] {
            assert!(!holds(&stored, secret));
        }
    }
    // Nodes can read the catalog too.
    let snapshot = host.path("catalog");
    cluster.etcd.control(&["snapshot", "save", snapshot.to_str().unwrap()]).unwrap();
    let catalog = fs::read(snapshot).unwrap();
    assert!(
        ![marker, key.trim().as_bytes(), &raw_key].iter().any(|secret| holds(&catalog, secret))
    );
}

#[test]
fn a_host_logs_in_to_whichever_member_of_etcd_answers() {
    let (etcd, scratch) = (Etcd::start_secure(&[]).unwrap(), Host::start());
    scratch.run(&["cluster", "init", "--secrets", "secrets"]);
    let arguments = [
        format!("--etcd=https://{},{}", unused_address().unwrap(), etcd.url()),
        format!("--etcd-ca={}", etcd.file("ca.crt").display()),
        format!("--etcd-cert={}", etcd.file("client.crt").display()),
        format!("--etcd-key={}", etcd.file("client.key").display()),
        format!("--secrets={}", scratch.path("secrets").display()),
    ];
    let mut arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    arguments.extend(["--etcd-user=root", "--listen=127.0.0.1:0", "--log=debug"]);
    let mut serve = scratch.command(&[&["serve", "--data=other"], &arguments[..]].concat());
    assert_contains(&support::fail(&mut serve), "needs a password");
    support::fail(serve.env("COPPICE_ETCD_PASSWORD", "wrong"));
    assert_contains(&support::fail(serve.arg("--advertise=0.0.0.0")), "--advertise");

    let environment = BTreeMap::from([("COPPICE_ETCD_PASSWORD".into(), Etcd::PASSWORD.into())]);
    let first = Host::start_in("data", &arguments, environment);
    fs::write(scratch.path("password"), format!("{}\r\n", Etcd::PASSWORD)).unwrap();
    let file = format!("--etcd-password-file={}", scratch.path("password").display());
    let second = Host::start_with(&[&arguments[..], &[&file, "--advertise=localhost"]].concat());
    first.run(&["create", "vol", "--size", "1M"]);
    second.attach_nbd("vol");
    first.run(&["detach", "vol"]);
    assert!(!first.log().contains(Etcd::PASSWORD));
}
