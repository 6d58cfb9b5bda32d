use std::fs::File;
use std::sync::Arc;

use coppice_catalog::Catalog;
use coppice_disk::Disk;
use coppice_log::{MasterKey, Segments};
use coppice_reclaim::Reclaimer;
use coppice_runtime::{Budget, Runtime};
use coppice_volume::Volumes;
use tokio::task::JoinHandle;

use crate::{
    Attachment, BlockVolume, Description, Error, FsckReport, GcReport, Label, Limits, Pinned,
    Reference, Staged, Usage, VolumeName, installation,
};

/// All that the engine takes from its surroundings.
pub struct Parts {
    pub runtime: Runtime,
    pub disk: Arc<dyn Disk>,
    pub catalog: Catalog,
    /// For reference counts, which can be rebuilt.
    pub counts: Catalog,
    pub master_key: MasterKey,
    pub limits: Limits,
}

#[derive(Clone)]
pub struct Engine {
    volumes: Volumes,
    reclaimer: Reclaimer,
    buffers: Budget,
    background: Arc<Background>,
    directory_lock: Option<Arc<File>>,
}

struct Background([JoinHandle<()>; 2]);

impl Background {
    fn stop(&self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Commands run on the engine's own tasks, so that they finish even if the caller goes away.
macro_rules! commands {
    ($($(#[$doc:meta])* $part:ident.$name:ident($($borrowed:ident: &$type:ty),* $(; $($copied:ident: $plain:ty),*)?) -> $output:ty;)*) => {
        impl Engine {$(
            $(#[$doc])*
            pub async fn $name(&self, $($borrowed: &$type,)* $($($copied: $plain),*)?) -> Result<$output, Error> {
                let part = self.$part.clone();
                $(let $borrowed = $borrowed.to_owned();)*
                let command = async move { part.$name($(&$borrowed,)* $($($copied),*)?).await };
                Ok(self.volumes.segments().runtime().complete(command).await?)
            }
        )*}
    };
}

commands! {
    /// The size is rounded up to whole sectors.
    volumes.create(name: &VolumeName; size_bytes: u64) -> Description;
    /// A volume that nobody sees until it is committed.
    volumes.stage(name: &VolumeName; size_bytes: u64) -> Staged;
    volumes.checkpoint(name: &VolumeName, label: &Label) -> Description;
    volumes.branch(source: &Reference, name: &VolumeName) -> Description;
    /// Returns the checkpoint that keeps the state which the volume leaves.
    volumes.restore(name: &VolumeName, label: &Label) -> Description;
    volumes.delete(reference: &Reference; with_checkpoints: bool) -> ();
    volumes.resize(name: &VolumeName; size_bytes: u64) -> Description;
    volumes.list() -> Vec<Description>;
    volumes.describe(reference: &Reference) -> Description;
    /// A state that stays readable until it is dropped.
    volumes.pin(reference: &Reference) -> Pinned;
    volumes.attach(reference: &Reference, endpoint: &str; read_only: bool) -> (Attachment, BlockVolume);
    volumes.attachments() -> Vec<Attachment>;
    /// Fails with [`crate::VolumeError::WritesLost`] if completed writes may be gone.
    volumes.reattach(attachment: &Attachment) -> BlockVolume;
    /// Call it once the front end has stopped.
    volumes.detach(attachment: &Attachment) -> ();
    reclaimer.usage(reference: &Reference) -> Usage;
    reclaimer.gc() -> GcReport;
    reclaimer.fsck() -> FsckReport;
}

impl Engine {
    pub async fn open(parts: Parts) -> Result<Self, Error> {
        let Parts { runtime, disk, catalog, counts, master_key, limits } = parts;
        installation::join(&catalog, &*disk, &master_key).await?;
        let segments = Segments::new(runtime.clone(), disk, catalog, master_key, limits.segments);
        let volumes = Volumes::open(segments, limits.volumes).await?;
        let reclaimer = Reclaimer::new(volumes.clone(), counts);
        let tasks = [runtime.spawn(volumes.clone().run()), runtime.spawn(reclaimer.clone().run())];
        Ok(Self {
            volumes,
            reclaimer,
            buffers: Budget::new(limits.buffer_bytes),
            background: Arc::new(Background(tasks)),
            directory_lock: None,
        })
    }

    pub(crate) fn holding(mut self, directory_lock: File) -> Self {
        self.directory_lock = Some(Arc::new(directory_lock));
        self
    }

    /// The budget for the request buffers of all front ends.
    pub fn buffers(&self) -> Budget {
        self.buffers.clone()
    }

    /// Makes every write durable and closes every log, so that the next start has nothing to
    /// recover. The front ends must have stopped.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.background.stop();
        let unsettled = self.volumes.settle_all().await?;
        unsettled.volumes.into_iter().next().map_or(Ok(()), |(_, error)| Err(error.into()))
    }
}
