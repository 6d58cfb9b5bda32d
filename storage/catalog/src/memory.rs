use std::collections::BTreeMap;

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::{CatalogError, Row, Span, Store, Transaction};

/// The plainest store that keeps the contract: the model for the others, and the simulation's.
#[derive(Default)]
pub struct MemoryStore {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rows: BTreeMap<Vec<u8>, Vec<u8>>,
    revision: u64,
}

#[async_trait]
impl Store for MemoryStore {
    async fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, CatalogError> {
        Ok(self.state.lock().rows.get(key).cloned())
    }

    async fn scan(&self, prefixes: Vec<Vec<u8>>) -> Result<Vec<Vec<Row>>, CatalogError> {
        let state = self.state.lock();
        let rows_under = |prefix: &Vec<u8>| {
            let rows = state.rows.range(prefix.clone()..);
            let rows = rows.take_while(|(key, _)| key.starts_with(prefix));
            rows.map(|(key, value)| (key.clone(), value.clone())).collect()
        };
        Ok(prefixes.iter().map(rows_under).collect())
    }

    async fn page(&self, spans: Vec<Span>, rows_max: usize) -> Result<Vec<Vec<Row>>, CatalogError> {
        let state = self.state.lock();
        let rows_in = |span| {
            let rows = state.rows.range(span).take(rows_max);
            rows.map(|(key, value)| (key.clone(), value.clone())).collect()
        };
        Ok(spans.into_iter().map(rows_in).collect())
    }

    async fn commit(&self, transaction: Transaction) -> Result<bool, CatalogError> {
        let mut state = self.state.lock();
        if transaction.conditions.iter().any(|(key, value)| state.rows.get(key) != value.as_ref()) {
            return Ok(false);
        }
        for (key, value) in transaction.changes {
            match value {
                Some(value) => state.rows.insert(key, value),
                None => state.rows.remove(&key),
            };
        }
        state.revision += 1;
        Ok(true)
    }

    async fn revision(&self) -> Result<u64, CatalogError> {
        Ok(self.state.lock().revision)
    }
}
