//! The master key's file, of 64 hexadecimal digits, and those that a rotation puts beside it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use coppice_log::{KeyId, MasterKey};
use coppice_runtime::Runtime;

use super::{at, sync_with_name, write_line};
use crate::keys::{KeySource, short_id};
use crate::{Error, KeyError};

/// Its usual name.
pub const MASTER_KEY_FILE: &str = "master.key";

fn read_master_key(path: &Path) -> Result<MasterKey, Error> {
    let text = fs::read_to_string(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::MissingKey(path.to_owned()),
        io::ErrorKind::InvalidData => Error::MalformedKey(path.to_owned()),
        _ => at(path)(error),
    })?;
    let digits = text.trim_start_matches('\u{feff}').trim();
    hex::FromHex::from_hex(digits)
        .map(MasterKey::new)
        .map_err(|_| Error::MalformedKey(path.to_owned()))
}

/// Writes a new key to `path`, which must not exist. Call it within a tokio runtime.
pub fn create_master_key(path: &Path) -> Result<MasterKey, Error> {
    if path.symlink_metadata().is_ok() {
        return Err(KeyError::Exists(path.to_owned()).into());
    }
    let key = MasterKey::new(Runtime::system().random_bytes());
    let draft = path.with_added_extension(short_id(key.id()));
    // Unlike a rename, a link cannot replace a key that has appeared meanwhile.
    let linked =
        write_line(&draft, &hex::encode(key.bytes())).and_then(|()| fs::hard_link(&draft, path));
    _ = fs::remove_file(&draft);
    linked.and_then(|()| sync_with_name(&std::path::absolute(path)?)).map_err(at(path))?;
    Ok(key)
}

/// Several hosts may share these files, and none of them may be writable.
#[derive(Clone)]
pub(super) struct KeyFiles {
    path: PathBuf,
    next_path: PathBuf,
    runtime: Runtime,
}

impl KeyFiles {
    pub fn new(path: PathBuf, runtime: Runtime) -> Self {
        Self { next_path: path.with_added_extension("next"), path, runtime }
    }

    fn read_next(&self) -> Result<MasterKey, Error> {
        let path = &self.next_path;
        let key = read_master_key(path).map_err(|error| match error {
            Error::MissingKey(path) => KeyError::NoNext(path).into(),
            other => other,
        })?;
        // Whatever copied it here need not have synced it.
        match std::path::absolute(path).and_then(|path| sync_with_name(&path)) {
            // A file system that takes no writes has no sync.
            Err(error) if error.kind() != io::ErrorKind::InvalidInput => Err(at(path)(error)),
            _ => Ok(key),
        }
    }

    fn promote_next(&self, current: KeyId) -> Result<(), Error> {
        let holds_current = |path| read_master_key(path).is_ok_and(|key| key.id() == current);
        if !holds_current(&self.next_path) {
            return Ok(());
        }
        // NFS locks only a file that is open for writing. Elsewhere a read-only one will do.
        let writable = File::options().read(true).write(true).open(&self.next_path);
        let next = match writable.or_else(|_| File::open(&self.next_path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened.map_err(at(&self.next_path))?,
        };
        // While one host has the lock, the file is where that host found it.
        match next.try_lock() {
            Ok(()) if holds_current(&self.next_path) => {}
            Ok(()) | Err(TryLockError::WouldBlock) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(at(&self.next_path)(error)),
        }
        match read_master_key(&self.path) {
            // Backups from before the rotation open with that key only.
            Ok(old) if old.id() != current => {
                let kept = self.path.with_added_extension(format!("old-{}", short_id(old.id())));
                write_line(&kept, &hex::encode(old.bytes())).map_err(at(&kept))?;
            }
            Ok(_) | Err(Error::MissingKey(_)) => {}
            Err(error) => return Err(error),
        }
        let renamed = fs::rename(&self.next_path, &self.path);
        renamed
            .and_then(|()| sync_with_name(&std::path::absolute(&self.path)?))
            .map_err(at(&self.path))
    }
}

#[async_trait]
impl KeySource for KeyFiles {
    async fn usual(&self) -> Result<MasterKey, Error> {
        let path = self.path.clone();
        self.runtime.blocking(move || read_master_key(&path)).await
    }

    async fn next(&self) -> Result<MasterKey, Error> {
        let files = self.clone();
        self.runtime.blocking(move || files.read_next()).await
    }

    async fn promote(&self, current: KeyId) -> Result<(), Error> {
        let files = self.clone();
        self.runtime.blocking(move || files.promote_next(current)).await
    }

    fn next_path(&self) -> PathBuf {
        self.next_path.clone()
    }
}
