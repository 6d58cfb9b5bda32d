use std::fs::File;
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use coppice_bucket::Buckets;
use coppice_catalog::Catalog;
use coppice_files::Files;
use coppice_log::store::{DiskStore, SegmentStore};
use coppice_log::{Keyring, Segments, Stores, ZoneSet};
use coppice_objects::Objects;
use coppice_reclaim::Reclaimer;
use coppice_runtime::{Budget, Runtime};
use coppice_volume::quota::Quotas;
use coppice_volume::tables::VolumeId;
use coppice_volume::{Hosts, SoleHost, Volumes};
use futures::FutureExt;
use tokio::task::JoinHandle;

use crate::cluster::Cluster;
use crate::command::Command;
use crate::keys::{KeySource, keep_following};
use crate::{
    Attachment, BlockVolume, Description, Error, FsckReport, GcReport, Label, ListPlace, Parts,
    Pinned, Reference, Staged, Storage, Usage, VolumeError, VolumeName, installation,
};

/// With the one volume that it may be confined to, and the zones of the volumes that it makes.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>, pub(crate) Option<VolumeId>, pub(crate) ZoneSet);

pub(crate) struct Shared {
    pub volumes: Volumes,
    pub files: Files,
    pub objects: Objects,
    /// Tells this process from an earlier one of the same host.
    pub life: [u8; 8],
    pub buckets: Buckets,
    pub reclaimer: Reclaimer,
    pub cluster: Option<Arc<Cluster>>,
    pub key_source: Arc<dyn KeySource>,
    buffers: Budget,
    pub mount_buffers: Budget,
    /// None of them ends by itself.
    pub background: Vec<JoinHandle<()>>,
    pub directory_lock: OnceLock<File>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.background.iter().for_each(JoinHandle::abort);
    }
}

/// Those of file volumes come and go by themselves.
fn of_blocks(mut attachments: Vec<Attachment>) -> Vec<Attachment> {
    attachments.retain(|attachment| !attachment.is_of_files());
    attachments
}

impl Engine {
    pub async fn open(parts: Parts) -> Result<Self, Error> {
        let Parts { runtime, storage, cold, cache, catalog, counts, key_source, limits } = parts;
        let keys = installation::join(&catalog, &storage, &*key_source).await?;
        let (hot, hosts, cluster): (Arc<dyn SegmentStore>, Arc<dyn Hosts>, _) = match storage {
            Storage::Local(disk) => (Arc::new(DiskStore::local(disk)), Arc::new(SoleHost), None),
            Storage::Cluster(parts) => {
                let cluster = Arc::new(Cluster::join(parts, &runtime, &catalog, &limits).await?);
                (cluster.zones.clone(), cluster.presence.clone(), Some(cluster))
            }
        };
        let stores = Stores { hot, cold, cache };
        let segments =
            Segments::new(runtime.clone(), stores, catalog, keys.clone(), limits.segments);
        let volumes = Volumes::open(segments, hosts, limits.volumes).await?;
        let reclaimer = Reclaimer::new(volumes.clone(), counts);
        let buckets = Buckets::new(volumes.clone(), limits.buffer_bytes);
        let files = Files::new(volumes.clone(), Arc::new(buckets.clone()));
        let objects =
            Objects::new(files.clone(), volumes.segments().catalog().clone(), runtime.clone());
        let mut background = vec![
            runtime.spawn(files.clone().resume().then(|()| std::future::pending())),
            runtime.spawn(volumes.clone().run()),
            runtime.spawn(reclaimer.clone().run()),
            runtime.spawn(keep_following(keys, key_source.clone())),
        ];
        background
            .extend(cluster.clone().map(|cluster| runtime.spawn(cluster.run(volumes.clone()))));
        let (buffers, directory_lock) = (Budget::new(limits.buffer_bytes), OnceLock::new());
        Ok(Self(
            Arc::new(Shared {
                volumes,
                files,
                objects,
                life: runtime.random_bytes(),
                buckets,
                reclaimer,
                cluster,
                key_source,
                buffers,
                mount_buffers: Budget::new(limits.buffer_bytes / 2),
                background,
                directory_lock,
            }),
            None,
            ZoneSet::default(),
        ))
    }

    /// An engine for a volume's token. Its commands find only the volume with this id, even if its
    /// name has passed to another by the time that they run, and are held to the family's counts.
    pub fn confined_to(&self, volume_id: Option<u64>) -> Self {
        Self(self.0.clone(), volume_id.map(VolumeId), self.2.clone())
    }

    pub fn runtime(&self) -> &Runtime {
        self.0.volumes.segments().runtime()
    }

    /// For the tables of the layers above.
    pub fn catalog(&self) -> &Catalog {
        self.0.volumes.segments().catalog()
    }

    pub fn keys(&self) -> &Keyring {
        self.0.volumes.segments().keys()
    }

    /// The budget for the request buffers of all front ends.
    pub fn buffers(&self) -> Budget {
        self.0.buffers.clone()
    }

    pub fn quotas(&self) -> Quotas {
        self.0.volumes.confined_to(self.1).quotas()
    }

    /// The size is rounded up to whole sectors.
    pub async fn create(&self, name: &VolumeName, size_bytes: u64) -> Result<Description, Error> {
        let name = name.clone();
        Ok(self
            .complete(|engine| async move { engine.placing().create(&name, size_bytes).await })
            .await?)
    }

    /// A volume that nobody sees until it is committed.
    pub async fn stage(&self, name: &VolumeName, size_bytes: u64) -> Result<Staged, Error> {
        let name = name.clone();
        Ok(self
            .complete(|engine| async move { engine.placing().stage(&name, size_bytes).await })
            .await?)
    }

    /// Like [`Self::stage`], but it shares what it can with an earlier import of the image.
    pub async fn import(
        &self,
        name: &VolumeName,
        size_bytes: u64,
        image: Option<crate::ImageId>,
    ) -> Result<crate::Import, Error> {
        let name = name.clone();
        Ok(self
            .complete(
                |engine| async move { engine.placing().import(&name, size_bytes, image).await },
            )
            .await?)
    }

    /// A volume that shares all with an earlier import of the image at this size, if one is kept.
    pub async fn reuse_image(
        &self,
        name: &VolumeName,
        image: &crate::ImageId,
        size_bytes: u64,
    ) -> Result<Option<Description>, Error> {
        let (name, image) = (name.clone(), image.clone());
        Ok(self
            .complete(|engine| async move {
                engine.placing().reuse_image(&name, &image, size_bytes).await
            })
            .await?)
    }

    pub async fn checkpoint(&self, name: &VolumeName, label: &Label) -> Result<Description, Error> {
        self.command(Command::Checkpoint(name.clone(), label.clone())).await
    }

    pub async fn branch(
        &self,
        source: &Reference,
        name: &VolumeName,
    ) -> Result<Description, Error> {
        self.command(Command::Branch(source.clone(), name.clone())).await
    }

    /// Returns the checkpoint that keeps the state which the volume leaves.
    pub async fn restore(&self, name: &VolumeName, label: &Label) -> Result<Description, Error> {
        self.command(Command::Restore(name.clone(), label.clone())).await
    }

    pub async fn delete(&self, reference: &Reference, with_checkpoints: bool) -> Result<(), Error> {
        self.command(Command::Delete { reference: reference.clone(), with_checkpoints }).await
    }

    pub async fn resize(&self, name: &VolumeName, size_bytes: u64) -> Result<Description, Error> {
        self.command(Command::Resize { name: name.clone(), size_bytes }).await
    }

    pub async fn list(&self) -> Result<Vec<Description>, Error> {
        Ok(self.0.volumes.list().await?)
    }

    /// Volumes by id, each followed by its checkpoints by label, and where the next page starts.
    /// With `only`, no other volume is read.
    pub async fn list_page(
        &self,
        only: Option<u64>,
        start: ListPlace,
        items_max: usize,
    ) -> Result<(Vec<Description>, Option<ListPlace>), Error> {
        Ok(self.0.volumes.list_page(only, start, items_max).await?)
    }

    pub async fn describe(&self, reference: &Reference) -> Result<Description, Error> {
        Ok(self.0.volumes.describe(reference).await?)
    }

    /// A state that stays readable until it is dropped.
    pub async fn pin(&self, reference: &Reference) -> Result<Pinned, Error> {
        let reference = reference.clone();
        self.complete(|engine| async move {
            let account = engine.quotas().account_of(&reference.volume).await?;
            engine
                .0
                .volumes
                .pin_for(account, |ticket| engine.command(Command::Pin(reference, ticket)))
                .await
        })
        .await
    }

    /// Takes the volume from a host that is gone, or that holds it without serving it.
    pub async fn attach(
        &self,
        reference: &Reference,
        endpoint: &str,
        read_only: bool,
    ) -> Result<(Attachment, BlockVolume), Error> {
        let (reference, endpoint) = (reference.clone(), endpoint.to_owned());
        self.complete(|engine| async move {
            let mut persistence = engine.persistence();
            loop {
                let error = match engine.0.volumes.attach(&reference, &endpoint, read_only).await {
                    Ok(attached) => return Ok(attached),
                    Err(error @ VolumeError::OwnedElsewhere(owner)) => {
                        let released = engine
                            .forward(owner, &Command::Release(reference.volume.clone()))
                            .await;
                        released.err().unwrap_or(error.into())
                    }
                    Err(error) => error.into(),
                };
                persistence.after(error).await?;
            }
        })
        .await
    }

    /// Those of this host.
    pub async fn attachments(&self) -> Result<Vec<Attachment>, Error> {
        Ok(of_blocks(self.0.volumes.attachments().await?))
    }

    /// Those of the volumes with these ids and of their checkpoints, on every host.
    pub async fn attachments_within(
        &self,
        ids: RangeInclusive<u64>,
    ) -> Result<Vec<Attachment>, Error> {
        Ok(of_blocks(self.0.volumes.attachments_within(ids).await?))
    }

    /// Those of a volume and its checkpoints, on every host.
    pub async fn attachments_of(&self, name: &VolumeName) -> Result<Vec<Attachment>, Error> {
        Ok(of_blocks(self.0.volumes.attachments_of(name).await?))
    }

    /// Fails with [`VolumeError::WritesLost`] if completed writes may be gone.
    pub async fn reattach(&self, attachment: &Attachment) -> Result<BlockVolume, Error> {
        let attachment = attachment.clone();
        self.complete(|engine| async move {
            let mut persistence = engine.persistence();
            loop {
                match engine.0.volumes.reattach(&attachment).await {
                    Ok(device) => return Ok(device),
                    Err(VolumeError::OwnedElsewhere(_)) => {
                        return Err(VolumeError::Displaced(attachment.reference).into());
                    }
                    Err(error) => persistence.after(error.into()).await?,
                }
            }
        })
        .await
    }

    /// For one of this host's, call it once the front end has stopped. Another host is asked to stop
    /// its own.
    pub async fn detach(&self, attachment: &Attachment) -> Result<(), Error> {
        self.command(Command::Detach(attachment.clone())).await
    }

    pub async fn usage(&self, reference: &Reference) -> Result<Usage, Error> {
        self.command::<()>(Command::Settle(reference.clone())).await?;
        self.command(Command::Usage(reference.clone())).await
    }

    pub async fn gc(&self) -> Result<GcReport, Error> {
        self.settle_other_hosts().await;
        self.command(Command::Gc).await
    }

    pub async fn fsck(&self) -> Result<FsckReport, Error> {
        self.settle_other_hosts().await;
        self.command(Command::Fsck).await
    }

    /// Makes every write durable and closes every log, so that the next start has nothing to
    /// recover. The front ends must have stopped.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let settled = self.settle_all().await;
        self.0.background.iter().for_each(JoinHandle::abort);
        if let Some(cluster) = &self.0.cluster {
            cluster.presence.leave().await;
        }
        Ok(settled?)
    }
}
