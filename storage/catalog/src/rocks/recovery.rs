//! Opening a store whose journal may end in a torn write.
//!
//! RocksDB either refuses any record that fails its checksum, or drops all that follows one. The
//! first would keep a host down after a power cut, and the second would hide a loss.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rocksdb::{DB, DBRecoveryMode, ErrorKind, Options};

pub(super) fn open(options: &Options, path: &Path) -> Result<DB, rocksdb::Error> {
    let with_mode = |mode| {
        let mut options = options.clone();
        options.set_wal_recovery_mode(mode);
        options
    };
    let damage = match DB::open(&with_mode(DBRecoveryMode::TolerateCorruptedTailRecords), path) {
        Err(error) if error.kind() == ErrorKind::Corruption => error,
        opened => return opened,
    };
    let reach = |mode| {
        DB::open_for_read_only(&with_mode(mode), path, false).map(|db| db.latest_sequence_number())
    };
    let Ok(intact) = reach(DBRecoveryMode::PointInTime) else { return Err(damage) };
    let noted = fs::read(note_path(path)).ok().and_then(|bytes| bytes.try_into().ok());
    if noted.map(u64::from_le_bytes) > Some(intact)
        || reach(DBRecoveryMode::SkipAnyCorruptedRecord) != Ok(intact)
    {
        return Err(damage);
    }
    tracing::warn!(path = %path.display(), %damage, "cut a torn transaction off the catalog's journal");
    DB::open(&with_mode(DBRecoveryMode::PointInTime), path)
}

/// Says how far the journal is known to be synced. It is not synced itself, so it may say less.
pub(super) struct SyncedNote(Option<File>);

impl SyncedNote {
    pub fn new(path: &Path) -> Self {
        Self(File::options().write(true).create(true).truncate(false).open(note_path(path)).ok())
    }

    pub fn update(&self, database: &DB) {
        if let Some(file) = &self.0 {
            _ = file.write_at(&database.latest_sequence_number().to_le_bytes(), 0);
        }
    }
}

fn note_path(path: &Path) -> PathBuf {
    path.join("synced")
}
