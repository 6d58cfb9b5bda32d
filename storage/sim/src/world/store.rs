use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use coppice_catalog::{CatalogError, MemoryStore, Row, Span, Store, Transaction};
use parking_lot::Mutex;

use super::{Fault, Step, Weather};

/// A store that is slow and fails, but keeps its contract.
#[derive(Clone)]
pub struct SimulatedStore {
    weather: Weather,
    name: &'static str,
    rows: Arc<Mutex<Arc<MemoryStore>>>,
}

impl SimulatedStore {
    pub(super) fn new(weather: Weather, name: &'static str) -> Self {
        Self { weather, name, rows: Arc::default() }
    }

    /// The rows themselves, which take no step to reach.
    pub fn rows(&self) -> Arc<MemoryStore> {
        self.rows.lock().clone()
    }

    /// Only between two lives.
    pub fn wipe(&self) {
        *self.rows.lock() = Arc::default();
    }

    pub(super) async fn keys(&self) -> Vec<String> {
        let rows = self.rows().scan(vec![Vec::new()]).await.into_iter().flatten().flatten();
        rows.map(|(key, _)| key.escape_ascii().to_string()).collect()
    }

    async fn call<T>(
        &self,
        step: Step,
        effect: impl Future<Output = Result<T, CatalogError>>,
    ) -> Result<T, CatalogError> {
        self.weather.step(step).await;
        if self.weather.lasts(Fault::Outage) || self.weather.strikes(Fault::Outage) {
            return Err(CatalogError::unavailable(Fault::Outage.name()));
        }
        let outcome = effect.await;
        self.weather.travel().await;
        outcome
    }

    fn fail_at(&self, fault: Fault) -> Result<(), CatalogError> {
        let strikes = self.weather.strikes(fault);
        if strikes { Err(CatalogError::unavailable(fault.name())) } else { Ok(()) }
    }

    async fn apply(&self, transaction: Transaction) -> Result<bool, CatalogError> {
        let changes = fmt::from_fn(|out| {
            transaction.changes.iter().try_for_each(|(key, value)| {
                let key = key.escape_ascii().to_string().replace("\\x00", "");
                write!(out, " {}{key}", if value.is_some() { '+' } else { '-' })
            })
        });
        self.weather.note(format_args!("Commit to the {}:{changes}", self.name));
        self.fail_at(Fault::CommitRefused)?;
        let is_applied = self.rows().commit(transaction).await?;
        if !is_applied {
            self.weather.note(format_args!("a condition failed"));
        }
        self.fail_at(Fault::CommitUnanswered).map(|()| is_applied)
    }
}

#[async_trait]
impl Store for SimulatedStore {
    async fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, CatalogError> {
        self.call(Step::Get, self.rows().get(key)).await
    }

    async fn scan(&self, prefixes: Vec<Vec<u8>>) -> Result<Vec<Vec<Row>>, CatalogError> {
        self.call(Step::Scan, self.rows().scan(prefixes)).await
    }

    async fn page(&self, spans: Vec<Span>, rows_max: usize) -> Result<Vec<Vec<Row>>, CatalogError> {
        self.call(Step::Scan, self.rows().page(spans, rows_max)).await
    }

    async fn commit(&self, transaction: Transaction) -> Result<bool, CatalogError> {
        self.call(Step::Commit, self.apply(transaction)).await
    }

    async fn revision(&self) -> Result<u64, CatalogError> {
        self.call(Step::Revision, self.rows().revision()).await
    }
}
