//! Pause, resume and fork.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use coppice_vm::{Error, Halted, Sandbox};
use futures::{StreamExt, stream};

use super::sandboxes::{Running, not_running};
use super::{api, life, mounts, paused};
use crate::api::{ApiError, Code, Description, HostId, Reference, VolumeName};
use crate::host::Host;

/// Copies of one fork that start at once.
const CONCURRENCY: usize = 4;

/// Returns when the guest is durable and its volume is free, with the bytes that had changed.
pub async fn pause(host: &Host, volume: &VolumeName) -> Result<u64, ApiError> {
    let running = host.sandboxes().get(volume)?;
    let turn = running.turn().await.ok_or_else(|| not_running(volume))?;
    let halted = save(host, volume, &running).await?;
    let changed_bytes = halted.changed_bytes;
    let remains = halted.end().await;
    drop(turn);
    let released = host.until_stopped(running.released()).await;
    tokio::task::spawn_blocking(|| drop(remains));
    released.map(|()| changed_bytes).map_err(|error| ApiError {
        message: format!("{volume} is paused, but its volume is not free yet: {error}"),
        ..error
    })
}

/// If it fails before the guest has written to its disk, it can be tried again.
pub async fn resume(host: &Host, volume: &VolumeName) -> Result<api::Sandbox, ApiError> {
    let sandboxes = host.sandboxes();
    let turn = sandboxes.reserve(volume)?;
    let mut greeting = Ok(());
    let resumed = async {
        let store = life::attach(host, volume).await?;
        let saved = store.find().await?.ok_or_else(|| paused::not_paused(&volume.head()))?;
        let copying = sandboxes.copies.acquire().await;
        let folder = sandboxes.folder(volume);
        let sandbox = Arc::new(Sandbox::load(&folder, &volume.to_string(), &store, &saved).await?);
        drop(copying);
        if let Err(error) = mounts::serve(host, &volume.to_string(), &sandbox, true).await {
            sandbox.stop(Duration::ZERO).await;
            return Err(error);
        }
        sandboxes.publish(volume, Ok(sandbox.clone()));
        match sandbox.wake().await {
            Err(Error::Silent) if matches!(store.find().await, Ok(Some(_))) => {
                sandbox.stop(Duration::ZERO).await;
                return Err(Error::Silent.into());
            }
            // It has written to its disk, so the running guest is all that is left of it.
            Err(Error::Silent) => greeting = Err(Error::Silent),
            woken => woken?,
        }
        Ok(sandbox)
    };
    let sandbox = life::settle(host, volume, turn, resumed.await).await?;
    Ok(greeting.map(|()| sandbox)?)
}

/// `source` is a running sandbox, which runs on, or a volume or checkpoint that holds a paused one.
pub async fn fork(
    host: &Host,
    source: &Reference,
    names: &[VolumeName],
) -> Result<Vec<api::Sandbox>, ApiError> {
    check_names(host, names).await?;
    let running = match source.label {
        None => host.sandboxes().find(&source.volume)?,
        Some(_) => None,
    };
    let mut kept = None;
    if let Some(running) = &running
        && let Some(_turn) = running.turn().await
    {
        let halted = save(host, &source.volume, running).await?;
        let branched = branch_all(host, source, names).await;
        if branched.is_ok() {
            kept = keep_in_cluster(host, &source.volume).await;
        }
        // If QEMU has died meanwhile, the seal stays and the source can be resumed.
        if halted.proceed().await.is_ok() {
            life::unseal(host, &source.volume).await;
        }
        branched?;
    } else {
        paused::find(host.engine(), source).await?.ok_or_else(|| nothing_to_fork(source))?;
        branch_all(host, source, names).await?;
    }
    let start = |name: VolumeName| async move {
        resume(host, &name).await.map_err(|ApiError { code, message, .. }| {
            let message = format!(
                "the copy {name} was made but did not start; `coppice vm list --all` shows each \
                 copy, to resume or delete: {message}"
            );
            ApiError::new(code, message)
        })
    };
    let starts = stream::iter(names.to_vec()).map(start).buffered(CONCURRENCY);
    let started = starts.collect::<Vec<_>>().await;
    if let Some(Description { reference, volume_id, .. }) = kept
        && let Err(error) =
            host.engine().confined_to(Some(volume_id)).delete(&reference, false).await
    {
        tracing::warn!(%reference, %error, "cannot delete the checkpoint of a fork");
    }
    started.into_iter().collect()
}

/// In a cluster a host's death fails the disks of the guests that are running by then. They can be
/// brought back from this checkpoint, which lasts until the fork returns.
async fn keep_in_cluster(host: &Host, volume: &VolumeName) -> Option<Description> {
    let engine = Some(host.engine()).filter(|engine| engine.host_id() != HostId::SOLE)?;
    let label = format!("forking-{}", engine.runtime().unix_millis()).parse().ok()?;
    let kept = engine.checkpoint(volume, &label).await;
    kept.inspect_err(|error| tracing::warn!(%volume, %error, "cannot checkpoint a fork")).ok()
}

/// Call it in a turn.
async fn save<'a>(
    host: &Host,
    volume: &VolumeName,
    running: &'a Running,
) -> Result<Halted<'a>, ApiError> {
    let store = life::store(host, volume)?;
    let volume_id = host.engine().describe(&volume.head()).await?.volume_id;
    Ok(running.sandbox.save(&store, volume_id, &host.sandboxes().copies).await?)
}

/// Before the source is stopped for nothing.
async fn check_names(host: &Host, names: &[VolumeName]) -> Result<(), ApiError> {
    if !(1..=api::COPIES_MAX.into()).contains(&names.len()) {
        let message = format!("a fork makes 1 to {} copies", api::COPIES_MAX);
        return Err(ApiError::new(Code::Invalid, message));
    }
    let mut seen = BTreeSet::new();
    for name in names {
        if !seen.insert(name) || host.engine().describe(&name.head()).await.is_ok() {
            let message = format!("the name {name} is taken: give each copy a new one");
            return Err(ApiError::new(Code::Exists, message));
        }
    }
    Ok(())
}

/// Makes all of the branches, or none.
async fn branch_all(host: &Host, source: &Reference, names: &[VolumeName]) -> Result<(), ApiError> {
    let mut made = Vec::new();
    for name in names {
        match host.engine().branch(source, name).await {
            Ok(branch) => made.push(branch),
            Err(error) => {
                for branch in made {
                    let engine = host.engine().confined_to(Some(branch.volume_id));
                    // One that stays is a paused copy like any other.
                    let _ = engine.delete(&branch.reference, false).await;
                }
                return Err(error.into());
            }
        }
    }
    Ok(())
}

fn nothing_to_fork(source: &Reference) -> ApiError {
    let message = format!(
        "{source} has no sandbox that is paused or runs on this host: start one, \
         or copy the disk alone with `coppice branch`"
    );
    ApiError::new(Code::NotFound, message)
}
