//! The embedded store.

mod ballast;
mod recovery;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use coppice_runtime::Runtime;
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use rocksdb::{
    DB, DBCompressionType, IterateBounds, LogLevel, Options, PrefixRange, ReadOptions, WriteBatch,
    WriteOptions,
};

use crate::{CatalogError, Row, Span, Store, Transaction};
use ballast::Ballast;
use recovery::SyncedNote;

const WRITE_BUFFER_BYTES: usize = 2 << 20;
/// RocksDB stops at its first failed write, so it is not taken to the end of the disk.
const ROOM_TO_COMMIT_BYTES: u64 = 256 << 10;
const ROOM_TO_OPEN_BYTES: u64 = 3 << 20;

pub struct RocksStore {
    database: Arc<Database>,
    runtime: Runtime,
}

struct Database {
    path: PathBuf,
    /// Closed after a failed write, whose outcome only recovery can tell.
    open: RwLock<Option<DB>>,
    /// Held from checking a transaction's conditions until it is applied.
    writer: Mutex<SyncedNote>,
    ballast: Mutex<Ballast>,
    revision: AtomicU64,
}

impl RocksStore {
    /// Opens the store in the directory `path`, which must exist, or starts one there.
    pub async fn open(path: &Path, runtime: Runtime) -> Result<Self, CatalogError> {
        let database = Arc::new(Database {
            path: path.to_owned(),
            open: RwLock::new(None),
            writer: Mutex::new(SyncedNote::new(path)),
            ballast: Mutex::new(Ballast::new(path)),
            revision: AtomicU64::new(0),
        });
        let opening = database.clone();
        runtime.blocking(move || opening.handle().map(drop)).await?;
        Ok(Self { database, runtime })
    }
}

fn options() -> Options {
    let mut options = Options::default();
    options.create_if_missing(true);
    // Builds of RocksDB differ in the compressors that they have.
    options.set_compression_type(DBCompressionType::None);
    options.set_write_buffer_size(WRITE_BUFFER_BYTES);
    options.set_max_manifest_file_size(WRITE_BUFFER_BYTES);
    options.set_target_file_size_base(4 * WRITE_BUFFER_BYTES as u64);
    options.set_max_open_files(128);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(2);
    options.set_stats_dump_period_sec(0);
    options
}

impl From<rocksdb::Error> for CatalogError {
    fn from(error: rocksdb::Error) -> Self {
        Self::unavailable(error)
    }
}

impl Database {
    fn handle(&self) -> Result<MappedRwLockReadGuard<'_, DB>, CatalogError> {
        loop {
            if let Ok(handle) = RwLockReadGuard::try_map(self.open.read(), Option::as_ref) {
                return Ok(handle);
            }
            let mut open = self.open.write();
            if open.is_none() {
                // Opening writes out what the journal holds.
                self.ballast.lock().make_room(ROOM_TO_OPEN_BYTES)?;
                *open = Some(recovery::open(&options(), &self.path)?);
            }
        }
    }

    fn scan(
        &self,
        spans: impl IntoIterator<Item: IterateBounds>,
        rows_max: usize,
    ) -> Result<Vec<Vec<Row>>, CatalogError> {
        let handle = self.handle()?;
        let moment = handle.snapshot();
        let rows_in = |span| {
            let mut bounds = ReadOptions::default();
            bounds.set_iterate_range(span);
            let rows = moment.iterator_opt(rocksdb::IteratorMode::Start, bounds).take(rows_max);
            rows.map(|row| Ok(row.map(|(key, value)| (key.into(), value.into()))?)).collect()
        };
        spans.into_iter().map(rows_in).collect()
    }

    fn commit(&self, transaction: Transaction) -> Result<bool, CatalogError> {
        let synced_note = self.writer.lock();
        self.ballast.lock().make_room(ROOM_TO_COMMIT_BYTES)?;
        let handle = self.handle()?;
        for (key, expected) in &transaction.conditions {
            if handle.get_pinned(key)?.as_deref() != expected.as_deref() {
                return Ok(false);
            }
        }
        let mut batch = WriteBatch::default();
        for (key, value) in transaction.changes {
            match value {
                Some(value) => batch.put(key, value),
                None => batch.delete(key),
            }
        }
        let mut synced = WriteOptions::default();
        synced.set_sync(true);
        let written = handle.write_opt(batch, &synced).inspect(|()| synced_note.update(&handle));
        drop(handle);
        if written.is_err() {
            *self.open.write() = None;
        }
        self.revision.fetch_add(1, Ordering::SeqCst);
        Ok(written.map(|()| true)?)
    }
}

#[async_trait]
impl Store for RocksStore {
    async fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, CatalogError> {
        // The catalog is small and stays in memory, so this is quicker than a change of thread.
        Ok(self.database.handle()?.get(key)?)
    }

    async fn scan(&self, prefixes: Vec<Vec<u8>>) -> Result<Vec<Vec<Row>>, CatalogError> {
        let database = self.database.clone();
        self.runtime
            .blocking(move || database.scan(prefixes.into_iter().map(PrefixRange), usize::MAX))
            .await
    }

    async fn page(&self, spans: Vec<Span>, rows_max: usize) -> Result<Vec<Vec<Row>>, CatalogError> {
        let database = self.database.clone();
        self.runtime.blocking(move || database.scan(spans, rows_max)).await
    }

    async fn commit(&self, transaction: Transaction) -> Result<bool, CatalogError> {
        let database = self.database.clone();
        self.runtime.blocking(move || database.commit(transaction)).await
    }

    async fn revision(&self) -> Result<u64, CatalogError> {
        Ok(self.database.revision.load(Ordering::SeqCst))
    }
}
