//! The master key, and those that it has replaced.
//!
//! All that is new is encrypted under the current key. The catalog holds the former ones, sealed
//! under the current one, so one compare-and-swap rotates and one key opens everything.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use coppice_catalog::{Catalog, CatalogError, Table, Transaction};
use coppice_runtime::Runtime;
use futures::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::{KeyId, LogError, MasterKey, Salt};

/// Absent until the first rotation.
const ROTATION: Table<(), Rotation> = Table::new("rotation");
const DAMAGED: CatalogError = CatalogError::Damaged { table: "rotation" };
const CONTEXT: &[u8] = b"former master keys";
/// How much of a key's id a marked salt starts with.
const MARK_BYTES: usize = 8;

/// The latest rotation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rotation {
    pub current: KeyId,
    pub unix_ms: u64,
    /// Oldest first.
    pub former: Vec<KeyId>,
    sealed_former: Vec<u8>,
}

impl Rotation {
    pub async fn latest(catalog: &Catalog) -> Result<Option<Self>, CatalogError> {
        catalog.get(&ROTATION, &()).await
    }

    /// Whether a salt from [`Keyring::mark`] belongs to a former key.
    pub fn came_after(&self, salt: &Salt) -> bool {
        !is_marked(salt, &self.current)
    }
}

#[derive(Clone)]
pub struct Keyring(Arc<Shared>);

struct Shared {
    catalog: Catalog,
    ring: RwLock<Arc<Ring>>,
    /// Keys that a rotation, perhaps on another host, may make current.
    offered: Mutex<BTreeMap<KeyId, MasterKey>>,
    /// Keeps an older reading of the catalog from following a newer.
    refreshing: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Ring {
    rotation: Option<Rotation>,
    current: (KeyId, MasterKey),
    /// Oldest first.
    former: Vec<(KeyId, MasterKey)>,
    /// Whether the catalog names a newer key than `current`.
    is_behind: bool,
}

impl Ring {
    fn open(rotation: Rotation, key: MasterKey) -> Result<Self, LogError> {
        let plain = key.open(CONTEXT, &rotation.sealed_former);
        let plain = plain.ok_or(DAMAGED)?;
        let former = plain.as_chunks().0.iter().map(|bytes| with_id(MasterKey::new(*bytes)));
        let former = former.collect();
        Ok(Self { rotation: Some(rotation), current: with_id(key), former, is_behind: false })
    }

    /// Oldest first.
    fn all(&self) -> impl DoubleEndedIterator<Item = &(KeyId, MasterKey)> {
        self.former.iter().chain([&self.current])
    }

    fn unchanged(&self) -> Transaction {
        match &self.rotation {
            Some(rotation) => ROTATION.require(&(), rotation),
            None => ROTATION.require_absent(&()),
        }
    }
}

fn is_marked(salt: &Salt, key: &KeyId) -> bool {
    salt[..MARK_BYTES] == key[..MARK_BYTES]
}

fn with_id(key: MasterKey) -> (KeyId, MasterKey) {
    (key.id(), key)
}

/// It passes as soon as the key is there, so writers wait for it.
fn behind() -> LogError {
    let why = "the master key has been rotated and this host lacks the new one: `coppice key \
               status` says where it belongs";
    io::Error::new(io::ErrorKind::NotConnected, why).into()
}

impl Keyring {
    /// It knows of no rotation until it is refreshed.
    pub fn new(catalog: Catalog, key: MasterKey) -> Self {
        let offered = Mutex::new(BTreeMap::from([with_id(key.clone())]));
        let ring =
            Ring { rotation: None, current: with_id(key), former: Vec::new(), is_behind: false };
        let (ring, refreshing) = (RwLock::new(Arc::new(ring)), Default::default());
        Self(Arc::new(Shared { catalog, ring, offered, refreshing }))
    }

    fn ring(&self) -> Arc<Ring> {
        self.0.ring.read().clone()
    }

    /// As of the last refresh that succeeded.
    pub fn current(&self) -> MasterKey {
        self.0.ring.read().current.1.clone()
    }

    pub fn rotation(&self) -> Option<Rotation> {
        self.0.ring.read().rotation.clone()
    }

    /// Whether new data may still be written under this key, as far as this host has heard.
    pub(crate) fn is_current(&self, id: KeyId) -> bool {
        let ring = self.0.ring.read();
        ring.current.0 == id && !ring.is_behind
    }

    /// The key for a new segment, and the condition under which it is still current.
    pub(crate) fn for_writing(&self) -> Result<(MasterKey, Transaction), LogError> {
        let ring = self.ring();
        if ring.is_behind { Err(behind()) } else { Ok((ring.current.1.clone(), ring.unchanged())) }
    }

    /// Keeps `key` ready for a rotation to it.
    pub fn offer(&self, key: MasterKey) {
        self.0.offered.lock().insert(key.id(), key);
    }

    /// Takes up the latest rotation. Fails if its key has not been offered.
    pub fn refresh(&self) -> BoxFuture<'_, Result<(), LogError>> {
        // Boxed, so that the futures of reads and writes stay small.
        Box::pin(self.read_rotation())
    }

    async fn read_rotation(&self) -> Result<(), LogError> {
        let (latest, ring) = (Rotation::latest(&self.0.catalog).await?, self.ring());
        if latest == ring.rotation && !ring.is_behind {
            return Ok(());
        }
        let _refreshing = self.0.refreshing.lock().await;
        let opened = match Rotation::latest(&self.0.catalog).await? {
            Some(latest) => {
                let key = self.0.offered.lock().get(&latest.current).cloned();
                key.ok_or_else(behind).and_then(|key| Ring::open(latest, key))
            }
            None => Err(DAMAGED.into()),
        };
        let mut ring = self.0.ring.write();
        match opened {
            Ok(opened) => *ring = Arc::new(opened),
            Err(error) => {
                Arc::make_mut(&mut ring).is_behind = true;
                return Err(error);
            }
        }
        Ok(())
    }

    /// The change that makes `next` current, unless another rotation has come since the last refresh.
    pub fn rotate_to(&self, next: &MasterKey, runtime: &Runtime) -> Result<Transaction, LogError> {
        let ring = self.ring();
        let plain: Vec<u8> = ring.all().flat_map(|(_, key)| key.bytes()).collect();
        let rotation = Rotation {
            current: next.id(),
            unix_ms: runtime.unix_millis(),
            former: ring.all().map(|(id, _)| *id).collect(),
            sealed_former: next.seal(CONTEXT, runtime.random_bytes(), &plain),
        };
        // All data will hang on this record, so it is tried before it is stored.
        let tried = Ring::open(rotation.clone(), next.clone())?;
        if !tried.former.iter().map(|(id, _)| id).eq(&rotation.former) {
            return Err(DAMAGED.into());
        }
        Ok(ring.unchanged().and(ROTATION.put(&(), &rotation)))
    }

    /// What the newest key that has an answer gives, even if it has only just become current.
    async fn search<T>(
        &self,
        answer: impl Fn(&KeyId, &MasterKey) -> Option<T>,
    ) -> Result<Option<T>, LogError> {
        let search = || self.ring().all().rev().find_map(|(id, key)| answer(id, key));
        if let Some(found) = search() {
            return Ok(Some(found));
        }
        self.refresh().await?;
        Ok(search())
    }

    pub(crate) fn find(&self, wanted: KeyId) -> BoxFuture<'_, Result<Option<MasterKey>, LogError>> {
        Box::pin(self.search(move |id, key| (*id == wanted).then(|| key.clone())))
    }

    /// The key that is current now, for what lies in no segment.
    pub async fn latest(&self) -> Result<MasterKey, LogError> {
        self.refresh().await?;
        Ok(self.current())
    }

    /// Opens what any key, current or former, has sealed.
    pub async fn open(&self, context: &[u8], sealed: &[u8]) -> Result<Option<Vec<u8>>, LogError> {
        self.search(|_, key| key.open(context, sealed)).await
    }

    /// Makes a random salt name the current key, for a secret that is derived from the two.
    pub async fn mark(&self, mut salt: Salt) -> Result<Salt, LogError> {
        salt[..MARK_BYTES].copy_from_slice(&self.latest().await?.id()[..MARK_BYTES]);
        Ok(salt)
    }

    /// The key that a salt names. One that names none belongs to the first.
    pub async fn key_of(&self, salt: &Salt) -> Result<MasterKey, LogError> {
        let named = |id: &KeyId, key: &MasterKey| is_marked(salt, id).then(|| key.clone());
        let (named, ring) = (self.search(named).await?, self.ring());
        Ok(named.unwrap_or_else(|| ring.former.first().unwrap_or(&ring.current).1.clone()))
    }
}
