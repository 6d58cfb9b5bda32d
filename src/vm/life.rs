//! A sandbox's life on the host.
//!
//! Its folder is made before its disk is attached and removed after that is detached, so whatever
//! step a crash cuts short, the folders tell the next host what to adopt or to release.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use coppice_engine::Annex;
use coppice_vm::{Sandbox, Settings, Store};

use super::sandboxes::{Turn, not_running};
use super::{api, mounts, paused};
use crate::api::{ApiError, Code, VolumeName};
use crate::host::Host;

pub async fn start(
    host: &Host,
    volume: &VolumeName,
    settings: &Settings,
) -> Result<api::Sandbox, ApiError> {
    let boot = async |store: &Store<Annex>| {
        paused::refuse_if_paused(host.engine(), volume, store.find().await?).await?;
        host.begin_boot(volume).await;
        let (folder, probe) = (host.sandboxes().folder(volume), &host.sandboxes().probe);
        let (name, settings) = (volume.to_string(), mounts::resolve(host, settings).await?);
        let sandbox = Arc::new(Sandbox::launch(&folder, &name, &settings, probe).await?);
        let booted = async {
            mounts::serve(host, &name, &sandbox, false).await?;
            host.sandboxes().publish(volume, Ok(sandbox.clone()));
            Ok::<_, ApiError>(sandbox.booted().await?)
        };
        if let Err(error) = host.until_stopped(booted).await {
            sandbox.stop(Duration::ZERO).await;
            return Err(error);
        }
        Ok(sandbox)
    };
    let turn = host.sandboxes().reserve(volume)?;
    let booted = async { boot(&attach(host, volume).await?).await }.await;
    settle(host, volume, turn, booted).await
}

/// Ends a start or resume. One that failed must have left no QEMU.
pub async fn settle(
    host: &Host,
    volume: &VolumeName,
    turn: Turn,
    outcome: Result<Arc<Sandbox>, ApiError>,
) -> Result<api::Sandbox, ApiError> {
    match &outcome {
        Ok(sandbox) => {
            unseal(host, volume).await;
            supervise(host, volume.clone(), sandbox.clone(), turn);
        }
        Err(_) => drop(release(host, volume).await),
    }
    outcome.map(|sandbox| super::sandboxes::describe(volume, &sandbox))
}

/// Tells whether the guest shut down cleanly. Returns when the volume is free.
pub async fn stop(host: &Host, volume: &VolumeName, patience: Duration) -> Result<bool, ApiError> {
    let Some(running) = host.sandboxes().find(volume)? else {
        return discard(host, volume).await.map(|()| false);
    };
    let stop = async {
        let clean = running.sandbox.stop(patience).await;
        running.released().await.map(|()| clean)
    };
    host.until_stopped(stop).await
}

/// Ends a paused sandbox, even one that cannot be read.
async fn discard(host: &Host, volume: &VolumeName) -> Result<(), ApiError> {
    match paused::find(host.engine(), &volume.head()).await {
        Ok(None) | Err(ApiError { code: Code::NotFound, .. }) => return Err(not_running(volume)),
        _ => {}
    }
    let _turn = host.sandboxes().reserve(volume)?;
    let discarded = async { Ok(attach(host, volume).await?.discard().await?) }.await;
    let released = release(host, volume).await;
    discarded.and(released)
}

/// Makes the folder and serves the disk there. Call it with the name reserved.
pub async fn attach(host: &Host, volume: &VolumeName) -> Result<Store<Annex>, ApiError> {
    let folder = host.sandboxes().folder(volume);
    make_folder(&folder).map_err(|error| folder_error(&folder, &error))?;
    host.attach_root_disk(volume).await?;
    store(host, volume)
}

/// Fails if the disk's attachment has.
pub fn store(host: &Host, volume: &VolumeName) -> Result<Store<Annex>, ApiError> {
    Ok(Store(host.root_disk(volume)?.annex()))
}

/// Keeps a running guest from also counting as paused. Its first write would do that anyway.
pub async fn unseal(host: &Host, volume: &VolumeName) {
    if let Err(error) = async { Ok::<_, ApiError>(store(host, volume)?.unseal().await?) }.await {
        tracing::warn!(%volume, %error, "cannot mark a sandbox as running");
    }
}

/// Releases the volume when its guest ends, whoever ended it. A stopping host leaves it running.
pub fn supervise(host: &Host, volume: VolumeName, sandbox: Arc<Sandbox>, turn: Turn) {
    let (host, turns) = (host.clone(), Turn::mutex(&turn).clone());
    host.tasks().clone().spawn(async move {
        if let Some(console) = host.stopping().run_until_cancelled(sandbox.ended()).await {
            tracing::info!(%volume, "a sandbox has ended{console}");
            sandbox.unmounted().await;
            let _turn = turns.lock().await;
            drop(release(&host, &volume).await);
        }
    });
}

/// Call it in a turn, once no QEMU is left. A failure has been logged.
pub async fn release(host: &Host, volume: &VolumeName) -> Result<(), ApiError> {
    // Pages without a seal are only the base of a next pause, and now there will be none.
    if let Ok(store) = store(host, volume)
        && let Ok(None) = store.find().await
        && let Err(error) = store.discard().await
    {
        tracing::warn!(%volume, %error, "cannot free the memory that a sandbox once saved");
    }
    let sandboxes = host.sandboxes();
    let folder = sandboxes.folder(volume);
    let outcome = match host.detach_here(&volume.head(), &sandboxes.disk_socket(volume)).await {
        Err(error) => Err(error),
        Ok(()) => fs::remove_dir_all(&folder).map_err(|error| folder_error(&folder, &error)),
    };
    if let Err(error) = &outcome {
        tracing::warn!(%volume, %error, "cannot release a sandbox's volume");
    }
    sandboxes.remove(volume, outcome.clone());
    outcome
}

/// Synced, because the attachment that follows outlasts a power cut.
fn make_folder(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    folder.ancestors().skip(1).take(2).try_for_each(|parent| File::open(parent)?.sync_all())
}

pub fn folder_error(folder: &Path, error: &io::Error) -> ApiError {
    ApiError::new(Code::Unavailable, format!("cannot use {}: {error}", folder.display()))
}
