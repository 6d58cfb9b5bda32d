//! The store against real etcd processes.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::contract::keeps_the_contract;
use coppice_catalog::{CatalogError, Store, Transaction};
use coppice_etcd::{Etcd, EtcdOptions};
use coppice_runtime::Runtime;
use coppice_testbed::{Etcd as Server, Proxy, outside_runtime};

async fn connect(endpoints: impl IntoIterator<Item = String>) -> Etcd {
    let options = EtcdOptions::new(endpoints.into_iter().collect());
    Etcd::connect(options, Runtime::system()).await.unwrap()
}

fn put(key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Transaction {
    Transaction { conditions: Vec::new(), changes: vec![(key.into(), Some(value.into()))] }
}

fn complaint<T: std::fmt::Debug>(outcome: Result<T, CatalogError>) -> String {
    assert!(matches!(outcome, Err(CatalogError::Unavailable(_))), "{outcome:?}");
    outcome.unwrap_err().to_string()
}

#[tokio::test(flavor = "multi_thread")]
async fn keeps_the_contract_of_every_store() {
    let server = Server::start(&[]).unwrap();
    keeps_the_contract(Arc::new(connect([server.url()]).await.store("catalog"))).await;
}

#[tokio::test]
async fn namespaces_share_neither_rows_nor_revision_and_need_no_tokio_thread() {
    let server = Server::start(&[]).unwrap();
    let etcd = connect([server.url()]).await;
    outside_runtime(async move {
        let store = etcd.store("a");
        assert!(store.commit(put([255, 255], "")).await.unwrap());
        let revision = store.revision().await.unwrap();
        for other in ["", "a/b", "a0", "ab"] {
            assert!(etcd.store(other).commit(put("k", "v")).await.unwrap());
        }
        for (value, holds) in [(Some(vec![]), true), (None, false)] {
            let check = Transaction { conditions: vec![(vec![255, 255], value)], changes: vec![] };
            assert_eq!(store.commit(check).await.unwrap(), holds);
        }
        assert_eq!(store.revision().await.unwrap(), revision);
        let tables = store.scan((0..201).map(|index| vec![255; index % 3]).collect()).await;
        assert_eq!(tables.unwrap(), vec![[(vec![255, 255], vec![])]; 201]);
    })
    .await;
}

#[tokio::test]
async fn a_scan_shows_one_moment_though_history_is_compacted_under_it() {
    let server = Server::start(&[]).unwrap();
    let (etcd, proxy) = (connect([server.url()]).await, Proxy::start(server.address()).unwrap());
    let (store, distant) = (etcd.store("a"), connect([proxy.address().to_string()]).await);
    for batch in 0..30 {
        let rows = (0..100).map(|row| put(format!("{batch:02}{row:02}"), "old"));
        assert!(store.commit(rows.collect()).await.unwrap());
    }
    proxy.set_delay(Duration::from_millis(100));
    let scan = tokio::spawn(async move { distant.store("a").scan(vec![vec![]]).await });
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert!(store.commit(put("0000", "new").and(put("2999", "new"))).await.unwrap());
    for _ in 0..3 {
        etcd.compact_history().await.unwrap();
    }
    let rows = scan.await.unwrap().unwrap().remove(0);
    assert_eq!((rows.len(), &rows[0].1), (3000, &rows[2999].1));
    let history = server.control(&["get", "--rev=2", "any"]).unwrap_err();
    assert!(history.to_string().contains("compacted"), "{history}");
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_is_not_sent_again() {
    let server = Server::start(&[]).unwrap();
    let proxy = Proxy::start(server.address()).unwrap();
    let store = connect([proxy.address().to_string(), server.url()]).await.store("a");
    proxy.set_delay(Duration::from_millis(100));
    proxy.cut_replies(0, 1);
    complaint(store.commit(put("k", "v")).await);
    // An empty etcd is at revision 1.
    assert!(store.revision().await.unwrap() <= 2);
}

#[tokio::test]
async fn calls_fail_while_etcd_is_down_or_frozen_and_resume_afterwards() {
    let mut server = Server::start(&[]).unwrap();
    let store = connect([server.url()]).await.store("a");
    assert!(store.commit(put("k", "v")).await.unwrap());
    server.process.kill().unwrap();
    assert!(complaint(store.get(b"k").await).contains("cannot connect to etcd"));
    complaint(store.commit(put("k", "lost")).await);
    assert!(Etcd::connect(EtcdOptions::new(vec![server.url()]), Runtime::system()).await.is_err());
    server.restart().unwrap();
    assert_eq!(store.get(b"k").await.unwrap().unwrap(), b"v");
    server.process.freeze().unwrap();
    assert!(complaint(store.revision().await).contains("did not answer in time"));
    server.process.thaw().unwrap();
    assert!(store.commit(put("k", "w")).await.unwrap());
}

#[tokio::test]
async fn calls_leave_a_dead_or_frozen_member() {
    for fault in [coppice_testbed::Process::kill, coppice_testbed::Process::freeze] {
        let mut members = Server::start_cluster(3).unwrap();
        let store = connect(members.iter().map(Server::url)).await.store("a");
        assert!(store.commit(put("k", "v")).await.unwrap());
        fault(&mut members[0].process).unwrap();
        // The others may have to elect a leader first.
        let mut failure_count = 0;
        while store.commit(put("l", "w")).await.is_err() {
            failure_count += 1;
            assert!(failure_count < 20);
        }
        let newcomer = connect(members.iter().map(Server::url)).await.store("a");
        assert_eq!(newcomer.scan(vec![vec![]]).await.unwrap()[0].len(), 2);
    }
}

#[tokio::test]
async fn a_full_etcd_says_how_to_free_it() {
    let server = Server::start(&["--quota-backend-bytes=500000"]).unwrap();
    let store = connect([server.url()]).await.store("a");
    assert!(complaint(store.commit(put("k", vec![0; 1 << 20])).await).contains("alarm disarm"));
}

#[tokio::test]
async fn tls_and_passwords_are_checked_and_tokens_renewed() {
    let mut server = Server::start_secure(&[]).unwrap();
    let good = EtcdOptions {
        ca: Some(server.file("ca.crt")),
        certificate_and_key: Some((server.file("client.crt"), server.file("client.key"))),
        user_and_password: Some(("root".into(), Server::PASSWORD.into())),
        ..EtcdOptions::new(vec![server.url()])
    };
    let mistyped = Some(("root".into(), "mistyped".into()));
    for (bad, cause) in [
        (EtcdOptions { user_and_password: mistyped, ..good.clone() }, "authentication failed"),
        (EtcdOptions { user_and_password: None, ..good.clone() }, "permission denied"),
        (EtcdOptions { ca: Some(server.file("client.crt")), ..good.clone() }, "certificate"),
        (EtcdOptions { certificate_and_key: None, ..good.clone() }, "etcd at https://"),
    ] {
        let error = Etcd::connect(bad, Runtime::system()).await.err().unwrap();
        let text = format!("{error} {error:?}");
        assert!(text.contains(cause), "{text}");
        assert!(!text.contains("mistyped") && !text.contains(Server::PASSWORD), "{text}");
    }
    let store = Etcd::connect(good, Runtime::system()).await.unwrap().store("a");
    assert!(store.commit(put("k", "v")).await.unwrap());
    // This ends every token, as their expiry would.
    let root = format!("--user=root:{}", Server::PASSWORD);
    server.control(&[&root, "auth", "disable"]).unwrap();
    server.control(&["auth", "enable"]).unwrap();
    assert!(store.commit(put("k", "w")).await.unwrap());
    server.restart().unwrap();
    assert_eq!(store.get(b"k").await.unwrap().unwrap(), b"w");
}
