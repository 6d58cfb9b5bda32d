//! The engine's parts on a real directory: an embedded host's, a cluster host's or a node's.

mod embedded;
mod host;
mod key;
mod node;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_catalog::{Catalog, CatalogError, InstallationId, RocksStore};
use coppice_disk::{Disk, LocalDisk};
use coppice_runtime::Runtime;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
pub use embedded::EmbeddedOptions;
pub use host::ClusterOptions;
pub use key::{MASTER_KEY_FILE, create_master_key};
pub use node::StorageNode;

/// Gives the cold store's place for one installation.
pub type ColdDisk = Box<dyn FnOnce(InstallationId) -> Arc<dyn Disk> + Send>;

const IDENTITY_FORMAT: u32 = 1;

/// What a directory is for, by the entry that only that kind has.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Kind {
    marker: &'static str,
    name: &'static str,
}

const EMBEDDED: Kind = Kind { marker: "catalog", name: "a host without --etcd" };
const HOST: Kind = Kind { marker: "host.json", name: "a cluster's host" };
const NODE: Kind = Kind { marker: "node.json", name: "a storage node" };

/// A directory that this process has to itself.
struct Directory {
    path: PathBuf,
    kind: Kind,
    lock: File,
    runtime: Runtime,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

impl Directory {
    fn lock(path: &Path, kind: Kind) -> Result<Self, Error> {
        make_directory(path).map_err(at(path))?;
        let lock = File::open(path).map_err(at(path))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::DirectoryInUse(path.to_owned()),
            TryLockError::Error(cause) => at(path)(cause),
        })?;
        match [EMBEDDED, HOST, NODE]
            .into_iter()
            .find(|other| *other != kind && path.join(other.marker).exists())
        {
            Some(other) => Err(Error::OtherKind { path: path.to_owned(), kind: other.name }),
            None => Ok(Self { path: path.to_owned(), kind, lock, runtime: Runtime::system() }),
        }
    }

    fn folder(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.path.join(name);
        make_directory(&path).map_err(at(&path))?;
        Ok(path)
    }

    /// With the size of the file system that it is on.
    fn disk(&self, name: &str) -> Result<(Arc<dyn Disk>, u64), Error> {
        let path = self.folder(name)?;
        let disk = LocalDisk::open(&path, self.runtime.clone()).map_err(at(&path))?;
        let total_bytes = disk.space().map_err(at(&path))?.total_bytes;
        Ok((Arc::new(disk), total_bytes))
    }

    async fn catalog(&self, name: &str) -> Result<Catalog, Error> {
        Ok(Catalog::new(Arc::new(
            RocksStore::open(&self.folder(name)?, self.runtime.clone()).await?,
        )))
    }

    /// The counts are derived from the trees, so a store that does not open is started afresh.
    async fn counts(&self) -> Result<Catalog, Error> {
        match self.catalog("counts").await {
            Err(error) if error.is_transient() => {
                tracing::warn!(%error, "discarding the reference counts, which will be rebuilt");
                self.discard_counts()?;
                self.catalog("counts").await
            }
            opened => opened,
        }
    }

    fn discard_counts(&self) -> Result<(), Error> {
        let path = self.folder("counts")?;
        fs::remove_dir_all(&path).map_err(at(&path))
    }

    fn identity<T: DeserializeOwned>(&self) -> Result<Option<T>, Error> {
        let path = self.path.join(self.kind.marker);
        let text = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(at(&path))?,
        };
        let malformed = |error: serde_json::Error| at(&path)(error.into());
        match serde_json::from_slice::<Versioned<serde_json::Value>>(&text).map_err(malformed)? {
            Versioned { format: IDENTITY_FORMAT, content } => {
                Ok(Some(T::deserialize(content).map_err(malformed)?))
            }
            Versioned { format, .. } => Err(Error::NewerFormat(format)),
        }
    }

    fn set_identity(&self, content: &impl Serialize) -> Result<(), Error> {
        let path = self.path.join(self.kind.marker);
        let text = serde_json::to_string(&Versioned { format: IDENTITY_FORMAT, content });
        text.map_err(io::Error::from).and_then(|text| write_line(&path, &text)).map_err(at(&path))
    }
}

async fn cold_disk(
    cold: Option<ColdDisk>,
    catalog: &Catalog,
    runtime: &Runtime,
) -> Result<Option<Arc<dyn Disk>>, CatalogError> {
    let Some(cold) = cold else { return Ok(None) };
    Ok(Some(cold(catalog.installation_id(runtime).await?)))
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

/// Makes a durable file for the owner alone. A crash leaves all of it or none.
fn write_line(path: &Path, line: &str) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let draft = path.with_added_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    writeln!(file, "{line}")?;
    file.sync_all()?;
    fs::rename(&draft, &path)?;
    sync_with_name(&path)
}
