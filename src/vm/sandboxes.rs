//! The sandboxes of this host.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::ops::Bound::{Included, Unbounded};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_vm::{DISK_SOCKET, KvmProbe, Sandbox};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, Semaphore, watch};

use super::api;
use crate::api::{ApiError, Code, Reference, VolumeName};

const FLUSH_WAIT: Duration = Duration::from_secs(20);
/// Memories that are saved or loaded at once. Each takes 8 MiB; the others wait their turn.
const COPIES_MAX: usize = 4;

pub struct Sandboxes {
    pub(super) root: PathBuf,
    pub(super) probe: KvmProbe,
    pub(super) copies: Semaphore,
    entries: Mutex<BTreeMap<VolumeName, Entry>>,
}

/// Holds a volume's name from the beginning of a start to the end of the release.
struct Entry {
    /// The guest, or why it cannot be used.
    sandbox: Result<Arc<Sandbox>, ApiError>,
    turn: Arc<tokio::sync::Mutex<()>>,
    /// How the release went. Its receivers wake when that is known.
    released: watch::Sender<Result<(), ApiError>>,
}

/// The sole right to start, save or release one sandbox, and so to use its volume's annex.
pub(super) type Turn = OwnedMutexGuard<()>;

/// A sandbox that was running when it was looked up.
pub(super) struct Running {
    pub sandbox: Arc<Sandbox>,
    turn: Arc<tokio::sync::Mutex<()>>,
    released: watch::Receiver<Result<(), ApiError>>,
}

impl Running {
    /// `None` if the guest has ended by then.
    pub async fn turn(&self) -> Option<Turn> {
        let turn = self.turn.clone().lock_owned().await;
        (!self.sandbox.has_ended()).then_some(turn)
    }

    /// Returns when the guest has ended and its volume is free.
    pub async fn released(mut self) -> Result<(), ApiError> {
        let _ = self.released.changed().await;
        self.released.borrow().clone()
    }
}

impl Sandboxes {
    pub fn new(data_directory: &Path) -> Self {
        Self {
            root: data_directory.join("sandboxes"),
            probe: KvmProbe::remembering_in(data_directory.join("kvm.json")),
            copies: Semaphore::new(COPIES_MAX),
            entries: Mutex::default(),
        }
    }

    pub(super) fn list(&self, first: Option<VolumeName>, count_max: usize) -> Vec<api::Sandbox> {
        let entries = self.entries.lock();
        let span = (first.map_or(Unbounded, Included), Unbounded);
        let running = entries.range(span).filter_map(|(volume, entry)| {
            entry.sandbox.as_ref().ok().map(|sandbox| describe(volume, sandbox))
        });
        running.take(count_max).collect()
    }

    /// Fails if there is a sandbox, but it cannot be used.
    pub(super) fn find(&self, volume: &VolumeName) -> Result<Option<Running>, ApiError> {
        let entries = self.entries.lock();
        let Some(Entry { sandbox, turn, released }) = entries.get(volume) else { return Ok(None) };
        let (turn, released) = (turn.clone(), released.subscribe());
        Ok(Some(Running { sandbox: sandbox.clone()?, turn, released }))
    }

    pub(super) fn get(&self, volume: &VolumeName) -> Result<Running, ApiError> {
        self.find(volume)?.ok_or_else(|| not_running(volume))
    }

    /// Has the guest on `volume`, if there is one, write out its file systems. A guest that will
    /// not do so cannot hold up the caller: its disk is consistent anyway, as after a power cut.
    pub async fn flush(&self, volume: &VolumeName) {
        if let Ok(running) = self.get(volume)
            && let Err(error) = running.sandbox.flush(FLUSH_WAIT).await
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
        let has_guest = self.entries.lock().contains_key(volume);
        if reference.label.is_none() && has_guest && socket.is_none_or(is_root_disk) {
            return Err(in_use(volume));
        }
        Ok(())
    }

    pub(super) fn folder(&self, volume: &VolumeName) -> PathBuf {
        self.root.join(volume.to_string())
    }

    pub fn disk_socket(&self, volume: &VolumeName) -> PathBuf {
        self.folder(volume).join(DISK_SOCKET)
    }

    /// Takes the name until [`Self::remove`].
    pub(super) fn reserve(&self, volume: &VolumeName) -> Result<Turn, ApiError> {
        let mut entries = self.entries.lock();
        let slot = match entries.entry(volume.clone()) {
            Occupied(old) => return old.get().sandbox.clone().and(Err(in_use(volume))),
            Vacant(slot) => slot,
        };
        let message = format!("the sandbox {volume} is starting: wait for that to end");
        let sandbox = Err(ApiError::new(Code::InUse, message));
        let entry = Entry { sandbox, turn: Arc::default(), released: watch::Sender::new(Ok(())) };
        let turn = slot.insert(entry).turn.clone().try_lock_owned();
        turn.map_err(|error| ApiError::new(Code::Internal, error))
    }

    pub(super) fn publish(&self, volume: &VolumeName, sandbox: Result<Arc<Sandbox>, ApiError>) {
        if let Some(entry) = self.entries.lock().get_mut(volume) {
            entry.sandbox = sandbox;
        }
    }

    pub(super) fn remove(&self, volume: &VolumeName, outcome: Result<(), ApiError>) {
        if let Some(entry) = self.entries.lock().remove(volume) {
            entry.released.send_modify(|result| *result = outcome);
        }
    }
}

pub(super) fn describe(volume: &VolumeName, sandbox: &Sandbox) -> api::Sandbox {
    api::Sandbox::running(volume.clone(), sandbox.pid(), sandbox.machine().clone())
}

pub(super) fn not_running(volume: &VolumeName) -> ApiError {
    let message = format!(
        "no sandbox runs on {volume} on this host: see `coppice vm list --all`, \
         then `vm start` or `vm resume`"
    );
    ApiError::new(Code::NotFound, message)
}

fn in_use(volume: &VolumeName) -> ApiError {
    let message = format!("a sandbox runs on {volume}: end it with `coppice vm stop {volume}`");
    ApiError::new(Code::InUse, message)
}
