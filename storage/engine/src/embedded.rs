//! The engine on one local directory.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_catalog::{Catalog, CatalogError, RocksStore};
use coppice_disk::{Disk, LocalDisk};
use coppice_log::MasterKey;
use coppice_runtime::Runtime;

use crate::{Engine, Error, Limits, Parts, installation};

pub struct EmbeddedOptions {
    /// The budget for caches and queues.
    pub memory_bytes: u64,
    /// `master.key` in the directory if not given. A new installation makes it if it is missing.
    pub master_key: Option<PathBuf>,
}

impl Engine {
    pub async fn open_embedded(directory: &Path, options: EmbeddedOptions) -> Result<Self, Error> {
        let runtime = Runtime::system();
        let [segments, catalog, counts] =
            ["segments", "catalog", "counts"].map(|name| directory.join(name));
        for path in [&segments, &catalog, &counts] {
            make_directory(path).map_err(at(path))?;
        }
        let lock = lock(directory)?;
        let disk = LocalDisk::open(&segments, runtime.clone()).map_err(at(&segments))?;
        let limits =
            Limits::new(options.memory_bytes, disk.space().map_err(at(&segments))?.total_bytes)?;
        let catalog = Catalog::new(Arc::new(RocksStore::open(&catalog, runtime.clone()).await?));

        let key_path = options.master_key.unwrap_or_else(|| directory.join("master.key"));
        let master_key = match fs::read_to_string(&key_path) {
            Ok(text) => parse_key(&text).ok_or(Error::MalformedKey(key_path))?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(at(&key_path)(error));
            }
            Err(_) if installation::exists(&catalog).await? => {
                return Err(Error::MissingKey(key_path));
            }
            Err(_) => write_key(&key_path, runtime.random_bytes()).map_err(at(&key_path))?,
        };
        let counts = Catalog::new(Arc::new(open_counts(&counts, &runtime).await?));
        let parts = Parts { runtime, disk: Arc::new(disk), catalog, counts, master_key, limits };
        Ok(Self::open(parts).await?.holding(lock))
    }
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::File { path: path.to_owned(), cause }
}

/// Makes `path` and its missing ancestors, for the owner alone, and makes their names durable.
fn make_directory(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing: Vec<&Path> = path.ancestors().take_while(|path| !path.is_dir()).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    missing.into_iter().try_for_each(sync_with_name)
}

fn sync_with_name(path: &Path) -> io::Result<()> {
    path.ancestors().take(2).try_for_each(|path| File::open(path)?.sync_all())
}

fn lock(directory: &Path) -> Result<File, Error> {
    let lock = File::open(directory).map_err(at(directory))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(Error::DirectoryInUse(directory.to_owned())),
        Err(TryLockError::Error(cause)) => Err(at(directory)(cause)),
    }
}

fn parse_key(text: &str) -> Option<MasterKey> {
    let digits = text.trim_start_matches('\u{feff}').trim();
    hex::FromHex::from_hex(digits).ok().map(MasterKey::new)
}

fn write_key(path: &Path, bytes: [u8; 32]) -> io::Result<MasterKey> {
    let path = std::path::absolute(path)?;
    // A crash must not leave half a key under the real name.
    let draft = path.with_added_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    writeln!(file, "{}", hex::encode(bytes))?;
    file.sync_all()?;
    fs::rename(&draft, &path)?;
    sync_with_name(&path)?;
    Ok(MasterKey::new(bytes))
}

/// The counts are derived from the trees, so a store that does not open is started afresh.
async fn open_counts(path: &Path, runtime: &Runtime) -> Result<RocksStore, Error> {
    match RocksStore::open(path, runtime.clone()).await {
        Err(error @ CatalogError::Unavailable(_)) => {
            tracing::warn!(%error, "discarding the reference counts, which will be rebuilt");
            fs::remove_dir_all(path).and_then(|()| make_directory(path)).map_err(at(path))?;
            Ok(RocksStore::open(path, runtime.clone()).await?)
        }
        opened => Ok(opened?),
    }
}
