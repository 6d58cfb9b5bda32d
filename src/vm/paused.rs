//! Finding paused guests, and protecting them from being lost by accident.

use coppice_device::DeviceError;
use coppice_engine::{BlockVolume, Engine, Kind, ListPlace, VolumeError};
use coppice_vm::{Error, Saved, Store};
use futures::{StreamExt, stream};

use super::api;
use crate::api::{ApiError, Code, Reference, VolumeName};
use crate::host::Host;

/// Looking into a volume mostly waits for the catalog.
const CONCURRENCY: usize = 16;

pub async fn find(engine: &Engine, reference: &Reference) -> Result<Option<Saved>, ApiError> {
    if engine.describe(reference).await?.kind != Kind::Block {
        return Ok(None);
    }
    let pinned = engine.pin(reference).await?;
    Ok(Store(pinned.device().annex()).find().await?)
}

/// Those of all hosts, within one page of the list of volumes. It looks into every volume that has no
/// writer, and passes over any that cannot be read.
pub async fn page(
    host: &Host,
    start: ListPlace,
    items_max: usize,
) -> Result<(Vec<api::Sandbox>, Option<ListPlace>), ApiError> {
    let engine = host.engine();
    let (listed, next) = engine.list_page(None, start, items_max).await?;
    let attached = host.attachments_on_page(&listed).await?;
    let has_writer = |reference: &Reference| {
        attached.get(reference).is_some_and(|all| all.iter().any(|each| !each.read_only))
    };
    let mut references = Vec::from_iter(listed.into_iter().map(|it| it.reference));
    references.retain(|reference| reference.label.is_none() && !has_writer(reference));
    let describe = |reference: Reference| async move {
        let saved = find(engine, &reference).await.ok()??;
        Some(api::Sandbox::paused(reference.volume, saved.machine))
    };
    let found: Vec<_> =
        stream::iter(references).map(describe).buffered(CONCURRENCY).collect().await;
    Ok((found.into_iter().flatten().collect(), next))
}

/// A volume that was itself paused takes no writer but its guest. A branch of it does.
pub async fn refuse_if_paused(
    engine: &Engine,
    volume: &VolumeName,
    saved: Option<Saved>,
) -> Result<(), ApiError> {
    let Some(saved) = saved else { return Ok(()) };
    if saved.volume_id != engine.describe(&volume.head()).await?.volume_id {
        return Ok(());
    }
    let message = format!(
        "a sandbox is paused on {volume}, and a write would end it: bring it back with \
         `coppice vm resume {volume}`, end it with `vm stop {volume}`, or use a branch"
    );
    Err(ApiError::new(Code::InUse, message))
}

/// Prepares a newly attached disk for a writer that is no sandbox.
pub async fn admit_writer(
    engine: &Engine,
    volume: &VolumeName,
    disk: &BlockVolume,
) -> Result<(), ApiError> {
    let store = Store(disk.annex());
    match store.find().await {
        // A damaged volume can still be attached, and its first write still clears the seal.
        Err(Error::Storage(DeviceError::Io(cause)))
            if cause.downcast_ref().is_some_and(VolumeError::is_damage) =>
        {
            return Ok(());
        }
        found => refuse_if_paused(engine, volume, found?).await?,
    }
    Ok(store.discard().await?)
}

pub fn not_paused(reference: &Reference) -> ApiError {
    let message = format!(
        "{reference} holds no paused sandbox: none was paused, or it has run or been written to \
         since. Boot the disk with `coppice vm start`"
    );
    ApiError::new(Code::NotFound, message)
}
