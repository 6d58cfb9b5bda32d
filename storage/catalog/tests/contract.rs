//! The stores of this crate against the contract.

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

#[tokio::test]
async fn rocksdb_refuses_to_drop_transactions_behind_a_damaged_one() {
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
    bytes[20] ^= 1;
    std::fs::write(&journal, bytes).unwrap();
    let error = open_rocks(&directory).await.err().unwrap();
    assert!(error.to_string().contains("Corruption"), "{error}");
}
