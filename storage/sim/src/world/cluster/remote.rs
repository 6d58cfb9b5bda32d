use std::time::Duration;

use async_trait::async_trait;
use coppice_catalog::{CatalogError, Row, Span, Store, Transaction};
use tokio::time::sleep;

use super::Machine;
use super::network::Port;
use crate::world::SimulatedStore;

/// A store across the network. A commit that it gives up on may land much later.
pub(super) struct RemoteStore {
    pub port: Port,
    pub store: SimulatedStore,
}

impl RemoteStore {
    async fn time_out(&self) -> CatalogError {
        let dice = self.port.network.weather.dice();
        sleep(Duration::from_millis(dice.one_of([5, 200, 2000]))).await;
        CatalogError::unavailable("no answer")
    }

    async fn call<T>(
        &self,
        effect: impl Future<Output = Result<T, CatalogError>>,
    ) -> Result<T, CatalogError> {
        let Port { network, machine } = &self.port;
        if !network.is_cut(*machine, Machine::Catalog) {
            let outcome = effect.await;
            if !network.is_cut(Machine::Catalog, *machine) {
                return outcome;
            }
        }
        Err(self.time_out().await)
    }
}

#[async_trait]
impl Store for RemoteStore {
    async fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, CatalogError> {
        self.call(self.store.get(key)).await
    }

    async fn scan(&self, prefixes: Vec<Vec<u8>>) -> Result<Vec<Vec<Row>>, CatalogError> {
        self.call(self.store.scan(prefixes)).await
    }

    async fn page(&self, spans: Vec<Span>, rows_max: usize) -> Result<Vec<Vec<Row>>, CatalogError> {
        self.call(self.store.page(spans, rows_max)).await
    }

    async fn commit(&self, transaction: Transaction) -> Result<bool, CatalogError> {
        let network = &self.port.network;
        if network.is_trapped(&transaction) {
            return Err(self.time_out().await);
        }
        let dice = network.weather.dice();
        if !dice.one_in(network.traffic().late_one_in / 4) {
            return self.call(self.store.commit(transaction)).await;
        }
        network.weather.count("messages", "late commit");
        let (store, delay_ms) = (self.store.clone(), dice.within(1..dice.one_of([30, 400, 4000])));
        tokio::spawn(async move {
            sleep(Duration::from_millis(delay_ms)).await;
            store.commit(transaction).await
        });
        Err(self.time_out().await)
    }

    async fn revision(&self) -> Result<u64, CatalogError> {
        self.call(self.store.revision()).await
    }
}
