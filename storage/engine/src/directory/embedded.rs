use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::key::{KeyFiles, MASTER_KEY_FILE, create_master_key};
use super::{ColdDisk, Directory, EMBEDDED, cold_disk};
use crate::{Engine, Error, Limits, Parts, Storage, installation};

pub struct EmbeddedOptions {
    /// The budget for caches and queues.
    pub memory_bytes: u64,
    /// The most disk space for copies of what is in the cold store.
    pub cache_bytes: u64,
    /// `master.key` in the directory if not given. A new installation makes it if it is missing.
    pub master_key: Option<PathBuf>,
    pub cold: Option<ColdDisk>,
}

impl Engine {
    /// Opens the engine on one local directory.
    pub async fn open_embedded(path: &Path, options: EmbeddedOptions) -> Result<Self, Error> {
        let directory = Directory::lock(path, EMBEDDED)?;
        let (disk, disk_bytes) = directory.disk("segments")?;
        let mut limits = Limits::embedded(options.memory_bytes, disk_bytes, options.cache_bytes)?;
        if options.cold.is_none() {
            // With nothing remote there is no outage to sit out.
            limits.volumes.outage_max = std::time::Duration::ZERO;
        }
        let catalog = directory.catalog("catalog").await?;
        let key_path = options.master_key.unwrap_or_else(|| path.join(MASTER_KEY_FILE));
        if !key_path.exists() && !installation::exists(&catalog).await? {
            create_master_key(&key_path)?;
        }
        let key_source = Arc::new(KeyFiles::new(key_path, directory.runtime.clone()));
        let (runtime, counts) = (directory.runtime.clone(), directory.counts().await?);
        let cold = cold_disk(options.cold, &catalog, &runtime).await?;
        let cache = Some(directory.disk("cache")?.0);
        let storage = Storage::Local(disk);
        let engine = Self::open(Parts {
            runtime,
            storage,
            cold,
            cache,
            catalog,
            counts,
            key_source,
            limits,
        })
        .await?;
        engine.0.directory_lock.get_or_init(|| directory.lock);
        Ok(engine)
    }
}
