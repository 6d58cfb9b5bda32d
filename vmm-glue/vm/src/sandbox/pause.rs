//! Saving a running guest, and starting a saved one.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use coppice_device::BlockDevice;
use tokio::sync::{MutexGuard, Semaphore};
use tokio::time::timeout;

use super::{GREETING_WAIT, Sandbox};
use crate::folder::{Folder, Mark};
use crate::link::{Hold, Link};
use crate::monitor::Monitor;
use crate::{Error, Saved, Store, memory, qemu};

/// For the guest to write out its file systems.
const SYNC_WAIT: Duration = Duration::from_secs(120);
const HOLD_WAIT: Duration = Duration::from_secs(20);

/// A guest that stands still, and is stored. End that with [`Self::proceed`] or [`Self::end`].
#[must_use]
pub struct Halted<'a> {
    /// How much of its memory differed from the last save.
    pub changed_bytes: u64,
    sandbox: &'a Sandbox,
    /// QEMU passes what the host sends into the memory of even a stopped guest, so nothing may be
    /// sent, and no new connection made.
    _quiet: (Hold, MutexGuard<'a, Option<Link>>),
}

/// The memory of a guest that has ended. Freeing it takes a while and falls to its last holder,
/// so drop this where nobody waits.
pub struct Remains {
    _memory: Option<File>,
}

impl Halted<'_> {
    pub async fn proceed(self) -> Result<(), Error> {
        self.sandbox.proceed().await
    }

    pub async fn end(self) -> Remains {
        let memory = self.sandbox.vmm.memory();
        self.sandbox.vmm.kill().await;
        Remains { _memory: memory.ok() }
    }
}

impl Sandbox {
    /// Stops the guest and stores it in the annex of its disk. If that fails, the guest runs on.
    /// It takes one of `copies` once the guest has done its part. Poll this to its end.
    pub async fn save<D: BlockDevice + Clone>(
        &self,
        store: &Store<D>,
        volume_id: u64,
        copies: &Semaphore,
    ) -> Result<Halted<'_>, Error> {
        // Besides making the disk whole by itself, this shows that QEMU is connected to it. Only
        // then does a stop finish the requests that an earlier host process left in flight.
        self.flush(SYNC_WAIT).await?;
        let link = timeout(HOLD_WAIT, self.link.lock()).await.map_err(|_| Error::Silent)?;
        let hold = timeout(HOLD_WAIT, link.as_ref().ok_or(Error::Disconnected)?.hold()).await;
        let _quiet = (hold.map_err(|_| Error::Silent)??, link);
        let mut halted = Halted { changed_bytes: 0, sandbox: self, _quiet };
        let _copying = copies.acquire().await;
        match self.store_in(store, volume_id).await {
            Ok(changed_bytes) => halted.changed_bytes = changed_bytes,
            Err(error) => {
                halted.proceed().await?;
                // A full disk needs its room back. If this fails too, the pages only take space.
                let _ = store.discard().await;
                return Err(error);
            }
        }
        Ok(halted)
    }

    async fn store_in<D: BlockDevice + Clone>(
        &self,
        store: &Store<D>,
        volume_id: u64,
    ) -> Result<u64, Error> {
        let memory = Arc::new(self.vmm.memory()?);
        let stopped = self.while_alive(async {
            let mut monitor = Monitor::connect(&self.folder).await?;
            monitor.stop().await?;
            store.0.flush().await?;
            self.folder.set(Mark::Halted)?;
            Ok((monitor.connections().await?, monitor.save_devices().await?, monitor))
        });
        let (connections, devices, mut monitor) = stopped.await?;
        let draft = store.save(volume_id, &self.machine, &devices, &memory).await?;
        // Should QEMU tell the stopped guest that a port has closed, its memory would no longer
        // fit its devices. A QEMU that has died tells it nothing.
        if monitor.connections().await.is_ok_and(|now| now != connections) {
            return Err(Error::Disturbed);
        }
        store.seal(&draft).await.map(|()| draft.changed_bytes)
    }

    /// Starts QEMU in `folder` as [`Self::launch`] does, and loads the guest into it. Follow this
    /// with [`Self::wake`]. If it fails, no QEMU is left.
    pub async fn load<D: BlockDevice + Clone>(
        folder: &Path,
        host_name: &str,
        store: &Store<D>,
        saved: &Saved,
    ) -> Result<Self, Error> {
        Folder::open(folder)?.set(Mark::Loading)?;
        let memory = Arc::new(memory::create(saved.machine.memory_bytes)?);
        let command = qemu::resume(folder, &saved.machine);
        let sandbox = Self::spawn(folder, host_name, saved.machine.clone(), command, &memory)?;
        let loaded = sandbox.while_alive(async {
            let devices = store.load(saved, &memory).await?;
            Monitor::connect(&sandbox.folder).await?.load_devices(&devices).await
        });
        match loaded.await {
            Ok(()) => Ok(sandbox),
            Err(error) => Err(sandbox.give_up_resuming(error).await),
        }
    }

    /// Runs a loaded guest, and returns when it takes commands. If that fails, QEMU has ended,
    /// unless the guest is only [`Error::Silent`].
    pub async fn wake(&self) -> Result<(), Error> {
        let woken = async {
            self.folder.clear(Mark::Loading)?;
            self.carry_on().await
        };
        match woken.await {
            outcome @ (Ok(()) | Err(Error::Silent)) => outcome,
            Err(error) => Err(self.give_up_resuming(error).await),
        }
    }

    /// Has the guest run and its commands thaw, whatever step of a save it was left in.
    pub async fn carry_on(&self) -> Result<(), Error> {
        self.proceed().await?;
        self.channel(GREETING_WAIT).await.map(drop)
    }

    /// Whether the guest has stood still since all its writes were made durable.
    pub fn is_halted(&self) -> bool {
        self.folder.has(Mark::Halted)
    }

    async fn proceed(&self) -> Result<(), Error> {
        self.folder.clear(Mark::Halted)?;
        self.while_alive(async { Monitor::connect(&self.folder).await?.proceed().await }).await
    }

    async fn give_up_resuming(&self, cause: Error) -> Error {
        self.vmm.kill().await;
        match cause {
            Error::Storage(_) => cause,
            _ => Error::Resume { cause: Box::new(cause), console: self.ended().await },
        }
    }
}
