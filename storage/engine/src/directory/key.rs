//! The master key's file: 64 hexadecimal digits.

use std::path::Path;
use std::{fs, io};

use coppice_log::MasterKey;
use coppice_runtime::Runtime;

use super::{at, write_line};
use crate::Error;

/// Its usual name.
pub const MASTER_KEY_FILE: &str = "master.key";

pub(super) fn read_master_key(path: &Path) -> Result<MasterKey, Error> {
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
        return Err(at(path)(io::ErrorKind::AlreadyExists.into()));
    }
    let bytes = Runtime::system().random_bytes();
    write_line(path, &hex::encode(bytes)).map_err(at(path))?;
    Ok(MasterKey::new(bytes))
}
