//! Certificates and keys that the user names.

use std::io;
use std::path::{Path, PathBuf};

use rustls::pki_types::pem::PemObject;

#[derive(Debug, thiserror::Error)]
pub enum PemError {
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    #[error("{0} holds no {1}: give a PEM file that does, without a passphrase")]
    Malformed(PathBuf, &'static str),
}

/// At least one.
pub fn read<T: PemObject>(path: &Path, noun: &'static str) -> Result<Vec<T>, PemError> {
    let bytes = std::fs::read(path).map_err(|error| PemError::Read(path.to_owned(), error))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let items = T::pem_slice_iter(text).collect::<Result<Vec<_>, _>>().ok();
    let items = items.filter(|items| !items.is_empty());
    items.ok_or_else(|| PemError::Malformed(path.to_owned(), noun))
}
