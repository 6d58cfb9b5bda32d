//! All the buckets of a host, and their settings in the catalog.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};

use async_trait::async_trait;
use coppice_catalog::{Catalog, Table};
use coppice_files::{FilesError, Mirror, Mirrors, Owner};
use coppice_log::Keyring;
use coppice_runtime::{Budget, Runtime};
use coppice_volume::tables::{CHECKPOINTS, VOLUMES, VolumeId};
use coppice_volume::{Description, Pinned, Reference, VolumeError, VolumeName, Volumes};
use parking_lot::Mutex;

use crate::cache::Cache;
use crate::error::Result;
use crate::link::Link;
use crate::store::{Connector, Store, StoreError};
use crate::{BucketError, BucketMirror, Credentials, Settings};

/// By the id of the source, its sealed [`Settings`]. They stay while any branch does.
const SETTINGS: Table<VolumeId, Vec<u8>> = Table::new("bucket");

type Connection = (Arc<dyn Connector>, Arc<dyn Pins>);
type Sealed = Vec<u8>;

/// Reads a volume that any host may own.
#[async_trait]
pub trait Pins: Send + Sync + 'static {
    async fn pin(&self, reference: &Reference) -> std::result::Result<Pinned, String>;
}

#[derive(Clone)]
pub struct Buckets(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub volumes: Volumes,
    pub cache: Cache,
    pub uploads: Budget,
    connection: OnceLock<Connection>,
    /// Each with the sealed settings that its client was made from.
    links: Mutex<BTreeMap<u64, (Sealed, Weak<Link>)>>,
}

/// What has a source's files.
#[derive(Default)]
pub(crate) struct Family {
    pub source: Option<VolumeName>,
    pub has_checkpoints: bool,
    pub has_branches: bool,
    /// Holds the old objects that the source had kept, once that is deleted.
    pub keeper: Option<VolumeName>,
}

fn keeper_name(source: u64) -> String {
    format!("kept-for-bucket-{source}")
}

impl Buckets {
    pub fn new(volumes: Volumes, memory_bytes: u64) -> Self {
        Self(Arc::new(Shared {
            cache: Cache::new(volumes.segments().clone(), memory_bytes * 2 / 3),
            uploads: Budget::new(memory_bytes / 3),
            volumes,
            connection: OnceLock::new(),
            links: Mutex::default(),
        }))
    }

    pub fn cache_reading(&self) -> coppice_runtime::CacheReading {
        self.0.cache.reading()
    }

    /// Until this is called, no volume on a bucket can be opened.
    pub fn connect(&self, connector: Arc<dyn Connector>, pins: Arc<dyn Pins>) {
        _ = self.0.connection.set((connector, pins));
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        self.0.volumes.segments().runtime()
    }

    fn catalog(&self) -> &Catalog {
        self.0.volumes.segments().catalog()
    }

    fn keys(&self) -> &Keyring {
        self.0.volumes.segments().keys()
    }

    fn connection(&self) -> Result<&Connection> {
        self.0.connection.get().ok_or(FilesError::NewTenure.into())
    }

    fn client(&self, settings: &Settings) -> Result<Arc<dyn Store>> {
        self.connection()?.0.connect(settings).map_err(BucketError::Settings)
    }

    fn seal(&self, source: VolumeId, settings: &Settings) -> Vec<u8> {
        let plain = coppice_posix::layout::encode(settings);
        self.keys().current().seal(&source.0.to_le_bytes(), self.runtime().random_bytes(), &plain)
    }

    async fn settings(&self, source: u64) -> Result<(Vec<u8>, Settings)> {
        let sealed = self.catalog().get(&SETTINGS, &VolumeId(source)).await?;
        let sealed = sealed.ok_or(BucketError::NoSettings)?;
        let plain = self.keys().open(&source.to_le_bytes(), &sealed).await;
        let plain = plain.map_err(VolumeError::from)?;
        let settings = plain.and_then(|plain| coppice_posix::layout::decode(0, &plain).ok());
        Ok((sealed, settings.ok_or(BucketError::NoSettings)?))
    }

    /// Lists one key and looks at it. Nothing is written to find out whether writing is allowed.
    async fn check(&self, settings: &Settings) -> Result<()> {
        // They are about to be sealed, which must not be under a key that was replaced.
        self.keys().refresh().await.map_err(VolumeError::from)?;
        let link = Link::new(0, settings, self.client(settings), self.runtime().clone());
        let is_plain = |key: &str| key.split('/').all(crate::listing::is_name);
        match link.probe().await?.objects.pop().filter(|(key, _)| is_plain(key)) {
            Some((key, _)) => link.head(&key).await.map(drop),
            None => Ok(()),
        }
    }

    pub async fn create(&self, name: &VolumeName, settings: &Settings) -> Result<Description> {
        self.check(settings).await?;
        let link = |source| SETTINGS.put(&source, &self.seal(source, settings));
        Ok(self.0.volumes.create_on_bucket(name, link).await?)
    }

    /// Other hosts take them up at their next [`Self::reload`].
    pub async fn replace_credentials(&self, source: u64, mut new: Credentials) -> Result<()> {
        let (sealed, old) = self.settings(source).await?;
        // These say where the bucket is.
        for (name, value) in &old.credentials.variables {
            if name.ends_with("_REGION") || name.ends_with("_ACCOUNT_NAME") {
                new.variables.entry(name.clone()).or_insert_with(|| value.clone());
            }
        }
        let (settings, id) = (Settings { credentials: new, ..old }, VolumeId(source));
        self.check(&settings).await?;
        if !self.catalog().commit(SETTINGS.replace(&id, &sealed, &self.seal(id, &settings))).await?
        {
            let cause = "they were replaced at the same moment: try again".into();
            return Err(BucketError::Settings(StoreError::Unavailable(cause)));
        }
        self.link(source).await.map(drop)
    }

    /// With the latest credentials.
    async fn link(&self, source: u64) -> Result<Arc<Link>> {
        self.connection()?;
        let (sealed, settings) = self.settings(source).await?;
        let mut links = self.0.links.lock();
        links.retain(|_, (_, link)| link.strong_count() > 0);
        let link = match links.get(&source).and_then(|(old, link)| Some((old, link.upgrade()?))) {
            Some((old, link)) if *old == sealed => return Ok(link),
            Some((_, link)) => {
                link.replace_store(self.client(&settings));
                link
            }
            None => {
                let store = self.client(&settings);
                Arc::new(Link::new(source, &settings, store, self.runtime().clone()))
            }
        };
        links.insert(source, (sealed, Arc::downgrade(&link)));
        Ok(link)
    }

    /// Takes up credentials that were replaced through another host.
    pub async fn reload(&self) {
        let sources = Vec::from_iter(self.0.links.lock().keys().copied());
        for source in sources {
            _ = self.link(source).await;
        }
    }

    /// As of one moment.
    pub(crate) async fn family(&self, source: u64) -> Result<Family> {
        let tables = [VOLUMES.prefix(), CHECKPOINTS.prefix()];
        let ([volumes, checkpoints], mut family) =
            (self.catalog().scan(tables).await?, Family::default());
        for (id, record) in VOLUMES.decode_rows(volumes)? {
            if id.0 == source {
                family.source = Some(record.name);
            } else if record.base.shape.bucket_source() != Some(source) {
            } else if record.name.to_string() == keeper_name(source) {
                family.keeper = Some(record.name);
            } else {
                family.has_branches = true;
            }
        }
        let checkpoints = CHECKPOINTS.decode_rows(checkpoints)?;
        family.has_checkpoints = checkpoints.iter().any(|((id, _), _)| id.0 == source);
        Ok(family)
    }

    /// The state that holds the old objects which a source has kept, if any does.
    pub(crate) async fn pin_kept(&self, link: &Link) -> Result<Option<Pinned>> {
        let Family { source, keeper, .. } = self.family(link.source).await?;
        let Some(holder) = source.or(keeper) else { return Ok(None) };
        let pinned = self.connection()?.1.pin(&holder.head()).await;
        let (action, url) = ("find the old objects of", link.url(""));
        pinned.map(Some).map_err(|cause| BucketError::Unavailable { action, url, cause })
    }

    /// The volumes that were made on a bucket.
    pub async fn sources(&self) -> Result<Vec<VolumeName>> {
        let mut names = Vec::new();
        for (id, _) in self.catalog().list(&SETTINGS).await? {
            names.extend(self.catalog().get(&VOLUMES, &id).await?.map(|record| record.name));
        }
        Ok(names)
    }

    /// Before a volume is deleted, and when nothing serves it.
    pub async fn prepare_deletion(
        &self,
        volume: &Description,
        keeps_objects: bool,
        with_checkpoints: bool,
    ) -> Result<()> {
        let Some(source) = volume.bucket_source else { return Ok(()) };
        let (family, name) = (self.family(source).await?, &volume.reference.volume);
        if family.keeper.as_ref() == Some(name) && family.has_branches {
            return Err(BucketError::Keeper(name.clone()));
        }
        let will_go = volume.volume_id == source && (with_checkpoints || !family.has_checkpoints);
        if will_go && family.has_branches && keeps_objects {
            if let Some(stale) = family.keeper {
                self.0.volumes.delete(&stale.head(), true).await?;
            }
            let keeper = keeper_name(source).parse().map_err(|_| BucketError::NoSettings)?;
            self.0.volumes.branch(&volume.reference, &keeper).await?;
        }
        Ok(())
    }

    /// Removes the settings and old objects that no volume needs any more.
    pub async fn collect(&self) -> Result<()> {
        for (id, _) in self.catalog().list(&SETTINGS).await? {
            if self.catalog().get(&VOLUMES, &id).await?.is_some() {
                continue;
            }
            let family = self.family(id.0).await?;
            if !family.has_branches {
                if let Some(keeper) = family.keeper {
                    self.0.volumes.delete(&keeper.head(), true).await?;
                }
                self.catalog().commit(SETTINGS.delete(&id)).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Mirrors for Buckets {
    async fn open(
        &self,
        owner: &Arc<Owner>,
        source: u64,
    ) -> std::result::Result<Arc<dyn Mirror>, FilesError> {
        let link = self.link(source).await.map_err(|error| match error {
            BucketError::NoSettings => VolumeError::MalformedItem(0).into(),
            other => FilesError::from(other),
        })?;
        Ok(Arc::new(BucketMirror::open(self.clone(), link, owner).await?))
    }
}
