//! The stores of this crate against the contract.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::sync::Arc;

use coppice_catalog::contract::{PAIRS_TOO, keeps_the_contract};
use coppice_catalog::{Catalog, CatalogError, MemoryStore, RocksStore};
use coppice_runtime::Runtime;
use tempfile::TempDir;

#[tokio::test(flavor = "multi_thread")]
async fn memory() {
    keeps_the_contract(Arc::new(MemoryStore::default())).await;
}

async fn open_rocks(directory: &TempDir) -> Result<RocksStore, CatalogError> {
    RocksStore::open(directory.path(), Runtime::system()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn rocksdb() {
    let directory = TempDir::new().unwrap();
    keeps_the_contract(Arc::new(open_rocks(&directory).await.unwrap())).await;
    let reopened = Catalog::new(Arc::new(open_rocks(&directory).await.unwrap()));
    assert_eq!(reopened.get(&PAIRS_TOO, &0).await.unwrap(), Some(40));
}

/// A closed store of 50 transactions, whose journal `damage` has changed.
async fn damaged(damage: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let directory = TempDir::new().unwrap();
    let catalog = Catalog::new(Arc::new(open_rocks(&directory).await.unwrap()));
    for key in 0..50 {
        assert!(catalog.commit(PAIRS_TOO.put(&key, &key)).await.unwrap());
    }
    drop(catalog);
    let files = std::fs::read_dir(directory.path()).unwrap().map(|entry| entry.unwrap().path());
    let journal =
        files.filter(|path| path.extension().is_some_and(|end| end == "log")).max().unwrap();
    let mut bytes = std::fs::read(&journal).unwrap();
    damage(&mut bytes);
    std::fs::write(&journal, bytes).unwrap();
    directory
}

#[tokio::test]
async fn rocksdb_refuses_to_drop_acknowledged_transactions() {
    let first = damaged(|journal| journal[20] ^= 1).await;
    let last = damaged(|journal| *journal.last_mut().unwrap() ^= 1).await;
    for directory in [first, last] {
        let error = open_rocks(&directory).await.err().unwrap();
        assert!(error.to_string().contains("Corruption"), "{error}");
    }
}

#[tokio::test]
async fn rocksdb_opens_after_a_write_that_grew_its_journal_and_was_torn() {
    let directory = damaged(|journal| {
        let record_bytes = journal.len() / 50;
        journal.extend_from_within(..record_bytes / 2);
        journal.resize(51 * record_bytes, 0);
    });
    let directory = directory.await;
    let catalog = Catalog::new(Arc::new(open_rocks(&directory).await.unwrap()));
    assert_eq!(catalog.list(&PAIRS_TOO).await.unwrap().len(), 50);
}
