use std::ops::Range;
use std::sync::Arc;

use coppice_runtime::Runtime;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use crate::{CatalogError, Key, Row, Span, Store, Table, Transaction};

/// The lowest id that nobody has been given.
const NEXT_ID: Table<(), u64> = Table::new("next-id");
const INSTALLATION_ID: Table<(), InstallationId> = Table::new("installation-id");
const IDS_PER_LEASE: u64 = 256;
/// Keeps a transaction within what any store accepts.
const CHANGES_PER_TRANSACTION_MAX: usize = 64;

/// Tells the files of one installation from another's, on a node or in a bucket.
pub type InstallationId = [u8; 16];

/// Typed access to a [`Store`].
#[derive(Clone)]
pub struct Catalog {
    store: Arc<dyn Store>,
    leased_ids: Arc<Mutex<Range<u64>>>,
}

impl Catalog {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, leased_ids: Arc::default() }
    }

    pub async fn get<K: Key, V: Serialize + DeserializeOwned>(
        &self,
        table: &Table<K, V>,
        key: &K,
    ) -> Result<Option<V>, CatalogError> {
        self.store.get(&table.key(key)).await?.map(|value| table.decode(&value)).transpose()
    }

    pub async fn list<K: Key, V: Serialize + DeserializeOwned>(
        &self,
        table: &Table<K, V>,
    ) -> Result<Vec<(K, V)>, CatalogError> {
        let [rows] = self.scan([table.prefix()]).await?;
        table.decode_rows(rows)
    }

    /// The records whose key begins with `first`, by the rest of their key.
    pub async fn list_under<A: Key, B: Key, V: Serialize + DeserializeOwned>(
        &self,
        table: &Table<(A, B), V>,
        first: &A,
    ) -> Result<Vec<(B, V)>, CatalogError> {
        let [rows] = self.scan([table.key(first)]).await?;
        Ok(table.decode_rows(rows)?.into_iter().map(|((_, rest), value)| (rest, value)).collect())
    }

    /// Several tables as of one moment, for [`Table::decode_rows`].
    pub async fn scan<const N: usize>(
        &self,
        prefixes: [Vec<u8>; N],
    ) -> Result<[Vec<Row>; N], CatalogError> {
        let mut tables = self.store.scan(prefixes.into()).await?.into_iter();
        Ok(std::array::from_fn(|_| tables.next().unwrap_or_default()))
    }

    /// The first `rows_max` rows, at least one, of each span as of one moment.
    pub async fn page<const N: usize>(
        &self,
        spans: [Span; N],
        rows_max: usize,
    ) -> Result<[Vec<Row>; N], CatalogError> {
        let mut tables = self.store.page(spans.into(), rows_max).await?.into_iter();
        Ok(std::array::from_fn(|_| tables.next().unwrap_or_default()))
    }

    /// Returns false, having changed nothing, if a condition does not hold.
    pub async fn commit(&self, transaction: Transaction) -> Result<bool, CatalogError> {
        self.store.commit(transaction).await
    }

    /// Commits any number of independent small transactions, several at a time. Returns whether
    /// all were applied; one whose condition fails takes its neighbours with it.
    pub async fn commit_each(&self, parts: Vec<Transaction>) -> Result<bool, CatalogError> {
        let mut all_applied = true;
        for group in parts.chunks(CHANGES_PER_TRANSACTION_MAX / 2) {
            all_applied &= self.commit(group.iter().cloned().collect()).await?;
        }
        Ok(all_applied)
    }

    /// Differs from an earlier answer if anything may have changed since.
    pub async fn revision(&self) -> Result<u64, CatalogError> {
        self.store.revision().await
    }

    /// Made by whoever first asks.
    pub async fn installation_id(&self, runtime: &Runtime) -> Result<InstallationId, CatalogError> {
        loop {
            if let Some(id) = self.get(&INSTALLATION_ID, &()).await? {
                return Ok(id);
            }
            self.commit(INSTALLATION_ID.insert(&(), &runtime.random_bytes())).await?;
        }
    }

    /// A number above zero that this installation has never used and will never use again.
    pub async fn new_id(&self) -> Result<u64, CatalogError> {
        let mut leased = self.leased_ids.lock().await;
        loop {
            if let Some(id) = leased.next() {
                return Ok(id);
            }
            let (first, unchanged) = match self.get(&NEXT_ID, &()).await? {
                Some(first) => (first, NEXT_ID.require(&(), &first)),
                None => (1, NEXT_ID.require_absent(&())),
            };
            if self.commit(unchanged.and(NEXT_ID.put(&(), &(first + IDS_PER_LEASE)))).await? {
                *leased = first..first + IDS_PER_LEASE;
            }
        }
    }
}
