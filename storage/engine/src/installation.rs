//! The record that ties a catalog to a format and a master key.

use coppice_catalog::{Catalog, Table};
use coppice_log::{KeyId, LogError, MasterKey};
use serde::{Deserialize, Serialize};

use crate::{Error, Storage};

const FORMAT_VERSION: u32 = 1;
const INSTALLATION: Table<(), Installation> = Table::new("installation");

#[derive(Serialize, Deserialize)]
struct Installation {
    format: u32,
    master_key: KeyId,
}

pub(crate) async fn exists(catalog: &Catalog) -> Result<bool, Error> {
    Ok(catalog.get(&INSTALLATION, &()).await?.is_some())
}

/// Checks that `key` and this version can open what is stored, or starts a new installation.
pub(crate) async fn join(
    catalog: &Catalog,
    storage: &Storage,
    key: &MasterKey,
) -> Result<(), Error> {
    loop {
        match catalog.get(&INSTALLATION, &()).await? {
            Some(Installation { format, .. }) if format > FORMAT_VERSION => {
                return Err(Error::NewerFormat(format));
            }
            Some(Installation { master_key, .. }) if master_key != key.id() => {
                return Err(Error::WrongKey);
            }
            Some(_) => return Ok(()),
            None => {}
        }
        // A new catalog would take the segments for strays, and remove them.
        if let Storage::Local(disk) = storage
            && !disk.list().await.map_err(LogError::from)?.is_empty()
        {
            return Err(Error::MissingCatalog);
        }
        let installation = Installation { format: FORMAT_VERSION, master_key: key.id() };
        catalog.commit(INSTALLATION.insert(&(), &installation)).await?;
    }
}
