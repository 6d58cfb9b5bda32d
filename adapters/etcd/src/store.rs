//! One namespace. Its rows are the keys `NAME/KEY`, and every change also rewrites the key `NAME`.

use std::collections::BTreeMap;

use async_trait::async_trait;
use coppice_catalog::{CatalogError, Row, Span, Store, Transaction};
use etcd_client::CompareOp::Equal;
use etcd_client::{
    Compare, GetOptions, GetResponse, KeyValue, ResponseHeader, Txn, TxnOp, TxnOpResponse,
};

use crate::connection::Resend;
use crate::{Etcd, EtcdError};

const ROWS_PER_PAGE: i64 = 1024;
/// By default etcd takes 128 operations in a transaction.
const FIRST_PAGES_MAX: usize = 64;
const SCAN_RESTARTS_MAX: usize = 4;

pub struct EtcdStore {
    etcd: Etcd,
    name: Vec<u8>,
}

impl EtcdStore {
    pub(crate) fn new(etcd: Etcd, name: String) -> Self {
        Self { etcd, name: name.into_bytes() }
    }

    fn full_key(&self, key: &[u8]) -> Vec<u8> {
        [&self.name[..], b"/", key].concat()
    }

    async fn entry(&self, full_key: Vec<u8>) -> Result<Option<KeyValue>, EtcdError> {
        Ok(self.etcd.get(full_key, GetOptions::new()).await?.take_kvs().pop())
    }

    fn rows(&self, mut page: GetResponse) -> impl Iterator<Item = Row> {
        let entries = page.take_kvs().into_iter().map(KeyValue::into_key_value);
        entries.map(|(key, value)| (key[self.name.len() + 1..].to_vec(), value))
    }

    /// One request fetches the first page of each prefix, and fixes the revision for the rest.
    async fn scan_once(&self, prefixes: &[Vec<u8>]) -> Result<Vec<Vec<Row>>, EtcdError> {
        let reads = prefixes.iter().take(FIRST_PAGES_MAX).map(|prefix| self.full_key(prefix));
        let reads = reads.map(|start| TxnOp::get(start.clone(), Some(page_under(&start))));
        let reads = Txn::new().and_then(Vec::from_iter(reads));
        let reply = self.etcd.transact(Resend::Harmless, reads).await?;
        let revision = reply.header().map_or(0, ResponseHeader::revision);
        let mut first_pages = reply.op_responses().into_iter();
        let mut tables = Vec::new();
        for prefix in prefixes {
            let first_page = match first_pages.next() {
                Some(TxnOpResponse::Get(page)) => Some(page),
                _ => None,
            };
            tables.push(self.rows_under(prefix, revision, first_page).await?);
        }
        Ok(tables)
    }

    async fn rows_under(
        &self,
        prefix: &[u8],
        revision: i64,
        mut fetched: Option<GetResponse>,
    ) -> Result<Vec<Row>, EtcdError> {
        let mut start = self.full_key(prefix);
        let options = page_under(&start).with_revision(revision);
        let mut rows = Vec::new();
        loop {
            let page = match fetched.take() {
                Some(page) => page,
                None => self.etcd.get(start, options.clone()).await?,
            };
            let next =
                page.kvs().last().filter(|_| page.more()).map(|last| [last.key(), &[0]].concat());
            rows.extend(self.rows(page));
            let Some(next) = next else { return Ok(rows) };
            start = next;
        }
    }
}

/// A page that ends where the keys with this prefix end, wherever it starts.
fn page_under(full_prefix: &[u8]) -> GetOptions {
    let mut end = full_prefix.to_vec();
    while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
    // The slash after the namespace is always left.
    if let Some(last) = end.last_mut() {
        *last += 1;
    }
    GetOptions::new().with_range(end).with_limit(ROWS_PER_PAGE)
}

#[async_trait]
impl Store for EtcdStore {
    async fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, CatalogError> {
        Ok(self.entry(self.full_key(key)).await?.map(|entry| entry.into_key_value().1))
    }

    async fn scan(&self, prefixes: Vec<Vec<u8>>) -> Result<Vec<Vec<Row>>, CatalogError> {
        for _ in 0..SCAN_RESTARTS_MAX {
            match self.scan_once(&prefixes).await {
                Err(EtcdError::Compacted) => {}
                outcome => return Ok(outcome?),
            }
        }
        Ok(self.scan_once(&prefixes).await?)
    }

    async fn page(&self, spans: Vec<Span>, rows_max: usize) -> Result<Vec<Vec<Row>>, CatalogError> {
        let read = |span: Span| {
            let options = GetOptions::new().with_range(self.full_key(&span.end));
            let limit = i64::try_from(rows_max).unwrap_or(i64::MAX);
            TxnOp::get(self.full_key(&span.start), Some(options.with_limit(limit)))
        };
        let reads = Txn::new().and_then(Vec::from_iter(spans.into_iter().map(read)));
        let pages = self.etcd.transact(Resend::Harmless, reads).await?.op_responses().into_iter();
        Ok(Vec::from_iter(pages.map(|page| match page {
            TxnOpResponse::Get(page) => self.rows(page).collect(),
            _ => Vec::new(),
        })))
    }

    async fn commit(&self, transaction: Transaction) -> Result<bool, CatalogError> {
        let conditions = transaction.conditions.into_iter().map(|(key, value)| match value {
            Some(value) => Compare::value(self.full_key(&key), Equal, value),
            None => Compare::version(self.full_key(&key), Equal, 0),
        });
        // etcd refuses two changes to one key, so only the last is sent.
        let mut changes = BTreeMap::new();
        changes.extend(transaction.changes);
        let (resend, own_operation) = if changes.is_empty() {
            // With no operation at all, a member would judge the conditions by its own stale copy.
            (Resend::Harmless, TxnOp::get(self.name.clone(), None))
        } else {
            (Resend::Never, TxnOp::put(self.name.clone(), [], None))
        };
        let operations = changes.into_iter().map(|(key, value)| match value {
            Some(value) => TxnOp::put(self.full_key(&key), value, None),
            None => TxnOp::delete(self.full_key(&key), None),
        });
        let operations = Vec::from_iter(operations.chain([own_operation]));
        let request = Txn::new().when(Vec::from_iter(conditions)).and_then(operations);
        Ok(self.etcd.transact(resend, request).await?.succeeded())
    }

    async fn revision(&self) -> Result<u64, CatalogError> {
        let entry = self.entry(self.name.clone()).await?;
        Ok(entry.map_or(0, |entry| entry.mod_revision().cast_unsigned()))
    }
}
