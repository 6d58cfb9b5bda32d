//! The file volumes of a sandbox, on the host's side.

use coppice_engine::{Kind, VolumeError};
use coppice_vm::files::Mount;
use coppice_vm::{Error, Sandbox, Settings};
use tokio::process::Command;

use crate::api::{ApiError, Code, Description};
use crate::host::Host;
use crate::mount::Source;

/// Ties each mount to the volume that has its name now, so that no resume finds another's there.
pub async fn resolve(host: &Host, settings: &Settings) -> Result<Settings, ApiError> {
    let mut settings = settings.clone();
    for mount in &mut settings.mounts {
        mount.volume_id = Some(find(host, mount).await?.volume_id);
    }
    Ok(settings)
}

/// Starts the servers. A volume or directory that went during a pause costs only its mount.
pub async fn serve(
    host: &Host,
    name: &str,
    sandbox: &Sandbox,
    is_resumed: bool,
) -> Result<(), ApiError> {
    for (index, mount) in sandbox.machine().mounts.iter().enumerate() {
        let Description { volume_id, created_unix_ms, .. } = match find(host, mount).await {
            Err(error) if error.code == Code::NotFound => {
                tracing::warn!(sandbox = name, %error, "a sandbox has lost a mount");
                continue;
            }
            found => found?,
        };
        // This very program, even if an upgrade has replaced its file.
        let mut server = Command::new("/proc/self/exe");
        server.arg0("coppice").arg("--data").arg(host.directory());
        server.args(["serve-guest-mount", &mount.source, &mount.path, name]);
        server.args([volume_id, created_unix_ms].map(|number| number.to_string()));
        server.args(mount.read_only.then_some("--read-only"));
        match sandbox.serve_mount(index, server).await {
            Err(error @ Error::Mount { is_absent: true, .. }) if is_resumed => {
                tracing::warn!(sandbox = name, %error, "a sandbox has lost a mount");
            }
            served => served?,
        }
    }
    Ok(())
}

async fn find(host: &Host, mount: &Mount) -> Result<Description, ApiError> {
    let source: Source =
        mount.source.parse().map_err(|error| ApiError::new(Code::Invalid, error))?;
    let found = host.engine().describe(&source.reference).await?;
    if mount.volume_id.is_some_and(|id| id != found.volume_id) {
        return Err(VolumeError::NotFound(source.reference).into());
    }
    found.kind.require(Kind::Files, &source.reference)?;
    Ok(found)
}
