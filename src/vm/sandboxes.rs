//! A sandbox's life on the host.
//!
//! Its folder is made before its disk is attached and removed after that is detached, so whatever
//! step a crash cuts short, the folders tell the next host what to adopt or to release.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_vm::{DISK_SOCKET, KvmProbe, Sandbox, Settings};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::api;
use crate::api::{ApiError, AttachRequest, Code, Protocol, Reference, VolumeName};
use crate::host::Host;

const FLUSH_WAIT: Duration = Duration::from_secs(20);

pub struct Sandboxes {
    root: PathBuf,
    probe: KvmProbe,
    entries: Mutex<BTreeMap<VolumeName, Entry>>,
}

/// Holds a volume's name from the beginning of a start to the end of the release.
struct Entry {
    /// The guest, or why it cannot be used.
    sandbox: Result<Arc<Sandbox>, ApiError>,
    /// How the release went. Its receivers wake when that is known.
    released: watch::Sender<Result<(), ApiError>>,
}

impl Sandboxes {
    pub fn new(data_directory: &Path) -> Self {
        Self {
            root: data_directory.join("sandboxes"),
            probe: KvmProbe::remembering_in(data_directory.join("kvm.json")),
            entries: Mutex::default(),
        }
    }

    pub(super) fn list(&self) -> Vec<api::Sandbox> {
        let entries = self.entries.lock();
        let running = entries.iter().filter_map(|(volume, entry)| {
            entry.sandbox.as_ref().ok().map(|sandbox| describe(volume, sandbox))
        });
        running.collect()
    }

    pub(super) fn get(&self, volume: &VolumeName) -> Result<Arc<Sandbox>, ApiError> {
        self.entries.lock().get(volume).ok_or_else(|| not_running(volume))?.sandbox.clone()
    }

    /// Has the guest on `volume`, if there is one, write out its file systems. A guest that will
    /// not do so cannot hold up the caller: its disk is consistent anyway, as after a power cut.
    pub async fn flush(&self, volume: &VolumeName) {
        if let Ok(sandbox) = self.get(volume)
            && let Err(error) = sandbox.flush(FLUSH_WAIT).await
        {
            tracing::warn!(%volume, %error, "going on without the guest's unsynced writes");
        }
    }

    /// Fails if detaching `socket`, or everything, would take the disk from under a guest.
    pub fn guard_disk(&self, reference: &Reference, socket: Option<&Path>) -> Result<(), ApiError> {
        let volume = &reference.volume;
        let is_root_disk = |socket: &Path| {
            socket.canonicalize().is_ok_and(|socket| socket == self.disk_socket(volume))
        };
        if reference.label.is_none() && self.get(volume).is_ok() && socket.is_none_or(is_root_disk)
        {
            return Err(in_use(volume));
        }
        Ok(())
    }

    fn folder(&self, volume: &VolumeName) -> PathBuf {
        self.root.join(volume.to_string())
    }

    fn disk_socket(&self, volume: &VolumeName) -> PathBuf {
        self.folder(volume).join(DISK_SOCKET)
    }

    fn reserve(&self, volume: &VolumeName) -> Result<(), ApiError> {
        let mut entries = self.entries.lock();
        let slot = match entries.entry(volume.clone()) {
            Occupied(old) => return old.get().sandbox.clone().and(Err(in_use(volume))),
            Vacant(slot) => slot,
        };
        let message = format!("the sandbox {volume} is starting: wait for that to end");
        let sandbox = Err(ApiError::new(Code::InUse, message));
        slot.insert(Entry { sandbox, released: watch::Sender::new(Ok(())) });
        Ok(())
    }

    fn publish(&self, volume: &VolumeName, sandbox: Result<Arc<Sandbox>, ApiError>) {
        if let Some(entry) = self.entries.lock().get_mut(volume) {
            entry.sandbox = sandbox;
        }
    }

    /// Synced, because the attachment that follows outlasts a power cut.
    fn make_folder(&self, volume: &VolumeName) -> io::Result<()> {
        let folder = self.folder(volume);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        folder.ancestors().skip(1).take(2).try_for_each(|parent| File::open(parent)?.sync_all())
    }
}

/// Adopts the guests that outlived the last host, and releases the volumes of those that did not.
pub async fn recover(host: &Host) -> Result<(), ApiError> {
    let sandboxes = host.sandboxes();
    let folders = match fs::read_dir(&sandboxes.root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        folders => folders.map_err(|error| folder_error(&sandboxes.root, &error))?,
    };
    for volume in folders.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()) {
        sandboxes.reserve(&volume)?;
        match Sandbox::adopt(&sandboxes.folder(&volume)).await {
            Ok(Some(sandbox)) => {
                let sandbox = Arc::new(sandbox);
                sandboxes.publish(&volume, Ok(sandbox.clone()));
                supervise(host, volume, sandbox);
            }
            Ok(None) => release(host, &volume).await,
            Err(error) => {
                tracing::warn!(%volume, %error, "cannot adopt a sandbox");
                sandboxes.publish(&volume, Err(error.into()));
            }
        }
    }
    Ok(())
}

pub async fn start(
    host: &Host,
    volume: &VolumeName,
    settings: &Settings,
) -> Result<api::Sandbox, ApiError> {
    host.sandboxes().reserve(volume)?;
    let booted = boot(host, volume, settings).await;
    match &booted {
        Ok(sandbox) => supervise(host, volume.clone(), sandbox.clone()),
        Err(_) => release(host, volume).await,
    }
    booted.map(|sandbox| describe(volume, &sandbox))
}

/// Tells whether the guest shut down cleanly. Returns when the volume is free.
pub async fn stop(host: &Host, volume: &VolumeName, patience: Duration) -> Result<bool, ApiError> {
    let (sandbox, mut released) = match host.sandboxes().entries.lock().get(volume) {
        Some(entry) => (entry.sandbox.clone()?, entry.released.subscribe()),
        None => return Err(not_running(volume)),
    };
    let clean = sandbox.stop(patience).await;
    let _ = released.changed().await;
    released.borrow().clone().map(|()| clean)
}

/// If it fails, no QEMU is left.
async fn boot(
    host: &Host,
    volume: &VolumeName,
    settings: &Settings,
) -> Result<Arc<Sandbox>, ApiError> {
    let sandboxes = host.sandboxes();
    let folder = sandboxes.folder(volume);
    sandboxes.make_folder(volume).map_err(|error| folder_error(&folder, &error))?;
    let socket = sandboxes.disk_socket(volume);
    let request = AttachRequest { protocol: Protocol::VhostUser, socket, read_only: false };
    host.attach(&head(volume), request).await?;
    let launched = Sandbox::launch(&folder, &volume.to_string(), settings, &sandboxes.probe).await;
    let sandbox = Arc::new(launched?);
    sandboxes.publish(volume, Ok(sandbox.clone()));
    if let Err(error) = host.until_stopped(sandbox.booted()).await {
        sandbox.stop(Duration::ZERO).await;
        return Err(error);
    }
    Ok(sandbox)
}

/// Releases the volume when its guest ends, whoever ended it. A stopping host leaves it running.
fn supervise(host: &Host, volume: VolumeName, sandbox: Arc<Sandbox>) {
    let host = host.clone();
    host.tasks().clone().spawn(async move {
        if let Some(console) = host.stopping().run_until_cancelled(sandbox.ended()).await {
            tracing::info!(%volume, "a sandbox has ended{console}");
            release(&host, &volume).await;
        }
    });
}

async fn release(host: &Host, volume: &VolumeName) {
    let sandboxes = host.sandboxes();
    let folder = sandboxes.folder(volume);
    let outcome = match host.detach_here(&head(volume), &sandboxes.disk_socket(volume)).await {
        Err(error) => Err(error),
        Ok(()) => fs::remove_dir_all(&folder).map_err(|error| folder_error(&folder, &error)),
    };
    if let Err(error) = &outcome {
        tracing::warn!(%volume, %error, "cannot release a sandbox's volume");
    }
    if let Some(entry) = sandboxes.entries.lock().remove(volume) {
        entry.released.send_modify(|result| *result = outcome);
    }
}

fn describe(volume: &VolumeName, sandbox: &Sandbox) -> api::Sandbox {
    api::Sandbox { volume: volume.clone(), pid: sandbox.pid(), machine: sandbox.machine().clone() }
}

fn head(volume: &VolumeName) -> Reference {
    Reference { volume: volume.clone(), label: None }
}

fn not_running(volume: &VolumeName) -> ApiError {
    let message = format!("no sandbox runs on {volume}: see `coppice vm list` and `vm start`");
    ApiError::new(Code::NotFound, message)
}

fn in_use(volume: &VolumeName) -> ApiError {
    let message = format!("a sandbox runs on {volume}: end it with `coppice vm stop {volume}`");
    ApiError::new(Code::InUse, message)
}

fn folder_error(folder: &Path, error: &io::Error) -> ApiError {
    ApiError::new(Code::Unavailable, format!("cannot use {}: {error}", folder.display()))
}
