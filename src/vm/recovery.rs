//! What a new host process does with the sandboxes of the last.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use coppice_vm::Sandbox;

use super::sandboxes::Turn;
use super::{life, paused};
use crate::api::{ApiError, Code, VolumeName};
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
        match adopt(host, &volume).await {
            Ok(Some(sandbox)) => carry_on(host, volume, Arc::new(sandbox), turn),
            Ok(None) => drop(life::release(host, &volume).await),
            Err(error) => {
                tracing::warn!(%volume, %error, "cannot adopt a sandbox");
                sandboxes.publish(&volume, Err(error));
            }
        }
    }
    Ok(())
}

/// `None` if no QEMU is left. After an error it is left as it is, for the next host process.
async fn adopt(host: &Host, volume: &VolumeName) -> Result<Option<Sandbox>, ApiError> {
    let found = Sandbox::adopt(&host.sandboxes().folder(volume), &volume.to_string()).await?;
    if let Some(sandbox) = &found
        && !may_run_on(host, volume, sandbox).await?
    {
        sandbox.stop(Duration::ZERO).await;
        return Ok(None);
    }
    Ok(found)
}

/// In a cluster a host's death fails its attachments, since completed writes may be gone. That
/// need not cost a guest that was being saved: it has none that are not durable.
async fn may_run_on(host: &Host, volume: &VolumeName, sandbox: &Sandbox) -> Result<bool, ApiError> {
    if host.root_disk(volume).is_ok() {
        return Ok(true);
    }
    if let Ok(Some(_)) = paused::find(host.engine(), &volume.head()).await {
        return Ok(false);
    }
    if !sandbox.is_halted() {
        return Ok(true);
    }
    match host.renew_root_disk(volume).await {
        Ok(()) => Ok(true),
        Err(error) if matches!(error.code, Code::InUse | Code::NotFound) => {
            tracing::warn!(%volume, %error, "a sandbox has lost its disk");
            Ok(false)
        }
        Err(ApiError { code, message, .. }) => {
            let message = format!("{volume} is stopped until the host is restarted: {message}");
            Err(ApiError::new(code, message))
        }
    }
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
