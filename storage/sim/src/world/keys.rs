//! A host's key files.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use coppice_engine::{Error, KeyError, KeySource};
use coppice_log::{KeyId, MasterKey};
use parking_lot::Mutex;

/// A key is 32 times one byte. They outlast any crash.
#[derive(Clone)]
pub struct SimulatedKeys(Arc<Mutex<(u8, Option<u8>)>>);

impl Default for SimulatedKeys {
    fn default() -> Self {
        Self(Arc::new(Mutex::new((Self::FIRST, None))))
    }
}

impl SimulatedKeys {
    pub const FIRST: u8 = 7;

    pub fn key(byte: u8) -> MasterKey {
        MasterKey::new([byte; 32])
    }

    /// The usual key and the next.
    pub fn get(&self) -> (u8, Option<u8>) {
        *self.0.lock()
    }

    pub fn set(&self, usual: u8, next: Option<u8>) {
        *self.0.lock() = (usual, next);
    }
}

#[async_trait]
impl KeySource for SimulatedKeys {
    async fn usual(&self) -> Result<MasterKey, Error> {
        Ok(Self::key(self.get().0))
    }

    async fn next(&self) -> Result<MasterKey, Error> {
        self.get().1.map(Self::key).ok_or(KeyError::NoNext(self.next_path()).into())
    }

    async fn promote(&self, current: KeyId) -> Result<(), Error> {
        if let Some(next) = self.get().1.filter(|next| Self::key(*next).id() == current) {
            self.set(next, None);
        }
        Ok(())
    }

    fn next_path(&self) -> PathBuf {
        "master.key.next".into()
    }
}
