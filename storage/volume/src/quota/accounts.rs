//! The accounts that are in use on this host, kept in step with the catalog.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use coppice_catalog::{Catalog, CatalogError};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Account;
use super::tables::{FOUNDERS, QUOTA_CHANGES, QUOTAS};
use crate::context::Context;
use crate::tables::VolumeId;

/// How late a host may see a quota that was set on another.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Accounts {
    by_founder: Mutex<BTreeMap<VolumeId, Arc<Account>>>,
    readings: AtomicU64,
}

impl Accounts {
    pub async fn of_family(
        &self,
        catalog: &Catalog,
        founder: VolumeId,
    ) -> Result<Arc<Account>, CatalogError> {
        // Listed before it is loaded, so that no change falls between the two.
        let new = || Arc::new(Account::new(founder));
        let account = self.by_founder.lock().entry(founder).or_insert_with(new).clone();
        if !account.is_loaded() {
            self.reload(catalog, &account).await?;
        }
        Ok(account)
    }

    pub async fn of_volume(
        &self,
        catalog: &Catalog,
        id: VolumeId,
    ) -> Result<Arc<Account>, CatalogError> {
        self.of_family(catalog, catalog.get(&FOUNDERS, &id).await?.unwrap_or(id)).await
    }

    pub async fn reload(&self, catalog: &Catalog, account: &Account) -> Result<(), CatalogError> {
        let reading = self.begin_reading();
        let quota = catalog.get(&QUOTAS, &VolumeId(account.founder())).await?;
        account.adopt(quota.unwrap_or_default(), reading);
        Ok(())
    }

    fn begin_reading(&self) -> u64 {
        self.readings.fetch_add(1, Ordering::Relaxed) + 1
    }

    async fn take_up_changes(
        &self,
        catalog: &Catalog,
        seen: &mut Option<u64>,
    ) -> Result<(), CatalogError> {
        let changes = catalog.get(&QUOTA_CHANGES, &()).await?;
        if changes != *seen {
            let reading = self.begin_reading();
            let quotas = BTreeMap::from_iter(catalog.list(&QUOTAS).await?);
            for (founder, account) in &*self.by_founder.lock() {
                account.adopt(quotas.get(founder).copied().unwrap_or_default(), reading);
            }
            *seen = changes;
        }
        Ok(())
    }
}

impl Context {
    /// Never returns.
    pub async fn keep_accounts(&self) {
        let (accounts, mut seen) = (&self.accounts, None);
        loop {
            sleep(LOOK_INTERVAL).await;
            let is_needed = |it: &Arc<Account>| Arc::strong_count(it) > 1 || !it.is_paid();
            accounts.by_founder.lock().retain(|_, account| is_needed(account));
            if !accounts.by_founder.lock().is_empty() {
                // Limits stay as they are while the catalog is away.
                _ = accounts.take_up_changes(self.catalog(), &mut seen).await;
            }
        }
    }
}
