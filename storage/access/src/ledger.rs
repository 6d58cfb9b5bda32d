//! What is remembered of requests that had an idempotency key. It is in the catalog, so that every
//! host finds it, and sealed, because a reply may hold a token.

use std::collections::BTreeMap;
use std::time::Duration;

use coppice_catalog::{Catalog, CatalogError, Table};
use coppice_log::{Keyring, LogError};
use coppice_runtime::Runtime;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Grant;

/// By `SHARE/HASH`: whose share it counts against, and the hash of the token's id and the key.
const REQUESTS: Table<String, Row> = Table::new("request");
const DAMAGED: CatalogError = CatalogError::Damaged { table: "request" };
/// From the first request's end.
const LIFE: Duration = Duration::from_secs(3600);
pub const SWEEP_INTERVAL: Duration = Duration::from_secs(300);
const SWEEP_ROWS_MAX: usize = 512;
/// A key counts as one, and as one more for each whole unit of its reply.
const UNIT_BYTES: usize = 1 << 10;
const ADMIN_UNITS_MAX: usize = 100_000;
const TENANT_UNITS_MAX: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error(
        "{0} idempotency keys are in use, which is the limit: wait until some are an hour old, or send the request without one"
    )]
    Full(usize),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(transparent)]
    Key(#[from] LogError),
}

pub fn fingerprint(request: &[&[u8]]) -> [u8; 32] {
    blake3::hash(&request.concat()).into()
}

/// No two are alike, since each is sealed with a salt of its own.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    expires_unix_ms: u64,
    sealed: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    /// Of the method, path, query and body.
    pub fingerprint: [u8; 32],
    pub progress: Progress,
}

#[derive(Serialize, Deserialize)]
pub enum Progress {
    /// Its host writes the row again and again, to show that it lives.
    Running,
    /// `None` for a body that was too long to keep.
    Ended { status: u16, body: Option<Vec<u8>> },
}

/// Where one caller's key is kept.
pub struct Slot {
    name: String,
    units_max: usize,
}

impl Slot {
    pub fn new(grant: &Grant, key: &[u8]) -> Self {
        let caller = grant.token().map_or_else(|| "socket".to_owned(), |id| id.to_string());
        let hash = blake3::hash(&[caller.as_bytes(), b"/", key].concat()).to_hex();
        // A tenant can make tokens, by branching, so they all have one share.
        let (share, units_max) = match grant.tenant() {
            Some(tenant) => (format!("family-{tenant}"), TENANT_UNITS_MAX),
            None => (caller, ADMIN_UNITS_MAX),
        };
        Self { name: format!("{share}/{}", &hash[..32]), units_max }
    }
}

fn share(name: &str) -> String {
    name.split('/').next().unwrap_or_default().to_owned()
}

pub struct Ledger {
    catalog: Catalog,
    runtime: Runtime,
    keys: Keyring,
    /// By share: what the last sweep left, and what this host has added since.
    units: Mutex<BTreeMap<String, usize>>,
}

impl Ledger {
    pub fn new(catalog: Catalog, runtime: Runtime, keys: Keyring) -> Self {
        Self { catalog, runtime, keys, units: Mutex::default() }
    }

    /// Gives `None` if the caller now has the slot and must run the request, or else what is there.
    pub async fn claim(&self, slot: &Slot, running: &Record) -> Result<Option<Row>, LedgerError> {
        let catalog = &self.catalog;
        // Each further round follows another's claim, and so finds it.
        loop {
            let old = catalog.get(&REQUESTS, &slot.name).await?;
            if old.as_ref().is_some_and(|row| !self.has_expired(row)) {
                return Ok(old);
            }
            self.require_room(slot)?;
            let row = self.seal(slot, running).await?;
            let claim = match &old {
                Some(expired) => REQUESTS.replace(&slot.name, expired, &row),
                None => REQUESTS.insert(&slot.name, &row),
            };
            match catalog.commit(claim).await {
                Ok(true) => break,
                Ok(false) => {}
                Err(error) => {
                    // It may have been applied, and would then look like a request that began.
                    _ = catalog.commit(REQUESTS.remove(&slot.name, &row)).await;
                    return Err(error.into());
                }
            }
        }
        self.count(&slot.name, 1);
        Ok(None)
    }

    /// For whoever has the slot.
    pub async fn write(&self, slot: &Slot, record: &Record) -> Result<(), LedgerError> {
        let row = self.seal(slot, record).await?;
        self.catalog.commit(REQUESTS.put(&slot.name, &row)).await?;
        self.count(&slot.name, row.sealed.len() / UNIT_BYTES);
        Ok(())
    }

    /// For whoever has the slot, if the request has had no effect.
    pub async fn release(&self, slot: &Slot) -> Result<(), LedgerError> {
        Ok(self.catalog.commit(REQUESTS.delete(&slot.name)).await.map(drop)?)
    }

    pub async fn open(&self, slot: &Slot, row: &Row) -> Result<Record, LedgerError> {
        let plain = self.keys.open(slot.name.as_bytes(), &row.sealed).await?;
        let record = plain.and_then(|plain| postcard::from_bytes(&plain).ok());
        Ok(record.ok_or(DAMAGED)?)
    }

    async fn seal(&self, slot: &Slot, record: &Record) -> Result<Row, LedgerError> {
        let (runtime, key) = (&self.runtime, self.keys.latest().await?);
        let plain = postcard::to_stdvec(record).map_err(|_| DAMAGED)?;
        let sealed = key.seal(slot.name.as_bytes(), runtime.random_bytes(), &plain);
        Ok(Row { expires_unix_ms: runtime.unix_millis() + LIFE.as_millis() as u64, sealed })
    }

    fn has_expired(&self, row: &Row) -> bool {
        row.expires_unix_ms <= self.runtime.unix_millis()
    }

    fn require_room(&self, Slot { name, units_max }: &Slot) -> Result<(), LedgerError> {
        if self.units.lock().get(&share(name)).is_none_or(|units| units < units_max) {
            return Ok(());
        }
        Err(LedgerError::Full(*units_max))
    }

    fn count(&self, name: &str, units: usize) {
        *self.units.lock().entry(share(name)).or_default() += units;
    }

    /// Never returns.
    pub async fn keep_sweeping(&self) {
        loop {
            if let Err(error) = self.sweep().await {
                tracing::warn!(%error, "cannot remove expired idempotency keys yet");
            }
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }

    /// Removes what has expired, and counts the rest.
    async fn sweep(&self) -> Result<(), CatalogError> {
        let (catalog, mut units) = (&self.catalog, BTreeMap::new());
        let mut next = Some(String::new());
        while let Some(first) = next {
            let [rows] = catalog.page([REQUESTS.span_from(&first)], SWEEP_ROWS_MAX + 1).await?;
            let (mut rows, mut removals) = (REQUESTS.decode_rows(rows)?, Vec::new());
            next = rows.get(SWEEP_ROWS_MAX).map(|(name, _)| name.clone());
            rows.truncate(SWEEP_ROWS_MAX);
            for (name, row) in rows {
                if !self.has_expired(&row) {
                    *units.entry(share(&name)).or_default() += 1 + row.sealed.len() / UNIT_BYTES;
                } else if row.sealed.len() < UNIT_BYTES {
                    removals.push(REQUESTS.remove(&name, &row));
                } else {
                    // Its condition holds the row, and many such would pass what etcd takes at once.
                    catalog.commit(REQUESTS.remove(&name, &row)).await?;
                }
            }
            catalog.commit_each(removals).await?;
        }
        *self.units.lock() = units;
        Ok(())
    }
}

#[cfg(test)]
mod tests;
