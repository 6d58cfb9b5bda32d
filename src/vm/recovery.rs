//! What a new host process does with the sandboxes of the last.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use coppice_vm::Sandbox;

use super::sandboxes::Turn;
use super::{life, paused};
use crate::api::{ApiError, VolumeName};
use crate::host::Host;

/// Adopts the guests that outlived the last host, and releases the volumes of those that did not.
pub async fn recover(host: &Host) -> Result<(), ApiError> {
    let sandboxes = host.sandboxes();
    let folders = match fs::read_dir(&sandboxes.root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        folders => folders.map_err(|error| life::folder_error(&sandboxes.root, &error))?,
    };
    for volume in folders.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()) {
        let turn = sandboxes.reserve(&volume)?;
        match Sandbox::adopt(&sandboxes.folder(&volume), &volume.to_string()).await {
            Ok(Some(sandbox)) if may_run_on(host, &volume, &sandbox).await => {
                carry_on(host, volume, Arc::new(sandbox), turn);
            }
            Ok(found) => {
                if let Some(sandbox) = found {
                    sandbox.stop(Duration::ZERO).await;
                }
                drop(life::release(host, &volume).await);
            }
            Err(error) => {
                tracing::warn!(%volume, %error, "cannot adopt a sandbox");
                sandboxes.publish(&volume, Err(error.into()));
            }
        }
    }
    Ok(())
}

/// In a cluster a host's death fails its attachments, since completed writes may be gone. That
/// need not cost a guest that was being saved: it has none that are not durable.
async fn may_run_on(host: &Host, volume: &VolumeName, sandbox: &Sandbox) -> bool {
    if host.root_disk(volume).is_ok() {
        return true;
    }
    if let Ok(Some(_)) = paused::find(host.engine(), &volume.head()).await {
        return false;
    }
    if !sandbox.is_halted() {
        return true;
    }
    let renewed = host.renew_root_disk(volume).await;
    renewed.inspect_err(|error| tracing::warn!(%volume, %error, "a sandbox lost its disk")).is_ok()
}

/// In the background, so that no guest holds up the host's start.
fn carry_on(host: &Host, volume: VolumeName, sandbox: Arc<Sandbox>, turn: Turn) {
    host.sandboxes().publish(&volume, Ok(sandbox.clone()));
    let host = host.clone();
    host.tasks().clone().spawn(async move {
        match host.until_stopped(sandbox.carry_on()).await {
            Ok(()) => life::unseal(&host, &volume).await,
            Err(error) => tracing::warn!(%volume, %error, "an adopted sandbox does not answer"),
        }
        life::supervise(&host, volume, sandbox, turn);
    });
}
