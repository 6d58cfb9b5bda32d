//! The record that ties a catalog to a format and a master key.

use coppice_catalog::{Catalog, Table};
use coppice_log::{KeyId, Keyring, LogError, Rotation};
use serde::{Deserialize, Serialize};

use crate::keys::{KeySource, short_id};
use crate::{Error, KeyError, Storage};

const FORMAT_AT_FIRST: u32 = 1;
/// Adds rotated keys and volumes that are held to zones.
const NEWEST_FORMAT: u32 = 2;
const INSTALLATION: Table<(), Installation> = Table::new("installation");

#[derive(Serialize, Deserialize)]
struct Installation {
    format: u32,
    first_key: KeyId,
}

pub(crate) async fn exists(catalog: &Catalog) -> Result<bool, Error> {
    Ok(catalog.get(&INSTALLATION, &()).await?.is_some())
}

/// Keeps out the versions that would misread what is about to be stored.
pub(crate) async fn raise_format(catalog: &Catalog) -> Result<(), Error> {
    let is_older = |old: &Installation| old.format < NEWEST_FORMAT;
    while let Some(old) = catalog.get(&INSTALLATION, &()).await?.filter(is_older) {
        let new = Installation { format: NEWEST_FORMAT, ..old };
        catalog.commit(INSTALLATION.replace(&(), &old, &new)).await?;
    }
    Ok(())
}

/// Checks that this host's key and version can open what is stored, or starts a new installation.
pub(crate) async fn join(
    catalog: &Catalog,
    storage: &Storage,
    source: &dyn KeySource,
) -> Result<Keyring, Error> {
    loop {
        match catalog.get(&INSTALLATION, &()).await? {
            Some(Installation { format, .. }) if format > NEWEST_FORMAT => {
                return Err(Error::NewerFormat(format));
            }
            Some(Installation { first_key, .. }) => {
                return unlock(catalog, first_key, source).await;
            }
            None => {}
        }
        // A new catalog would take the segments for strays, and remove them.
        if let Storage::Local(disk) = storage
            && !disk.list().await.map_err(LogError::from)?.is_empty()
        {
            return Err(Error::MissingCatalog);
        }
        let first_key = source.usual().await?.id();
        let installation = Installation { format: FORMAT_AT_FIRST, first_key };
        catalog.commit(INSTALLATION.insert(&(), &installation)).await?;
    }
}

async fn unlock(
    catalog: &Catalog,
    first_key: KeyId,
    source: &dyn KeySource,
) -> Result<Keyring, Error> {
    let rotation = Rotation::latest(catalog).await?;
    let wanted = rotation.as_ref().map_or(first_key, |rotation| rotation.current);
    // In this order, another host's promotion cannot hide the key from both looks.
    let key = match source.next().await {
        Ok(next) if next.id() == wanted => next,
        _ => source.usual().await?,
    };
    match rotation {
        _ if key.id() == wanted => {}
        Some(rotation) if rotation.former.contains(&key.id()) => {
            let (old, current) = (short_id(key.id()), short_id(wanted));
            return Err(KeyError::Replaced { old, current, next_path: source.next_path() }.into());
        }
        _ => return Err(Error::WrongKey),
    }
    let keys = Keyring::new(catalog.clone(), key);
    keys.refresh().await?;
    Ok(keys)
}
