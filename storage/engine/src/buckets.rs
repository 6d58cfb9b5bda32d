//! Volumes on the user's own bucket: their commands, and what other commands need of them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use coppice_bucket::store::Connector;
use coppice_bucket::{
    BucketError, BucketMirror, Credentials, Pins, Prefetched, Settings, Status, Stillness,
};
use coppice_files::Use;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::command::Command;
use crate::engine::Shared;
use crate::{Description, Engine, Error, Pinned, Reference, VolumeName};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Errand {
    Status,
    Sync,
    Refresh,
    Prefetch(String),
    AllowDiscarding(bool),
}

struct EnginePins(Weak<Shared>);

#[async_trait]
impl Pins for EnginePins {
    async fn pin(&self, reference: &Reference) -> Result<Pinned, String> {
        let engine =
            Engine(self.0.upgrade().ok_or("the host is stopping")?, None, Default::default());
        engine.pin(reference).await.map_err(|error| error.to_string())
    }
}

impl Engine {
    /// Lets this host serve volumes on buckets. Call it once.
    pub fn connect_buckets(&self, connector: Arc<dyn Connector>) {
        let shared = Arc::downgrade(&self.0);
        self.0.buckets.connect(connector, Arc::new(EnginePins(shared.clone())));
        self.runtime().spawn(async move {
            while let Some(engine) =
                shared.upgrade().map(|shared| Self(shared, None, Default::default()))
            {
                if let Err(error) = engine.tend_buckets().await {
                    tracing::debug!(%error, "cannot tend the volumes on buckets");
                }
                drop(engine);
                sleep(UPKEEP_INTERVAL).await;
            }
        });
    }

    /// Write-back must go on after its host has died, even if nobody uses the volume.
    async fn tend_buckets(&self) -> Result<(), Error> {
        self.0.buckets.reload().await;
        if self.0.cluster.as_ref().is_some_and(|it| it.leader() != self.0.volumes.hosts().me()) {
            return Ok(());
        }
        for name in self.0.buckets.sources().await? {
            self.0.files.adopt(&name.head()).await;
        }
        Ok(self.0.buckets.collect().await?)
    }

    /// It checks access, and copies nothing.
    pub async fn create_on_bucket(
        &self,
        name: &VolumeName,
        settings: Settings,
    ) -> Result<Description, Error> {
        if !self.2.is_anywhere() {
            return Err(Error::BucketInZones);
        }
        let name = name.clone();
        Ok(self
            .complete(|engine| async move { engine.0.buckets.create(&name, &settings).await })
            .await?)
    }

    /// For the volume, and for all that shares its bucket by descent.
    pub async fn replace_credentials(
        &self,
        name: &VolumeName,
        credentials: Credentials,
    ) -> Result<(), Error> {
        let source = self.describe(&name.head()).await?.bucket_source;
        let source = source.ok_or_else(|| BucketError::NoBucket(name.head()))?;
        Ok(self.0.buckets.replace_credentials(source, credentials).await?)
    }

    pub async fn bucket_status(&self, reference: &Reference) -> Result<Status, Error> {
        self.command(Command::Bucket(reference.clone(), Errand::Status)).await
    }

    /// Returns when the bucket has every write that had completed.
    pub async fn sync_bucket(&self, name: &VolumeName) -> Result<Status, Error> {
        self.command(Command::Bucket(name.head(), Errand::Sync)).await
    }

    pub async fn refresh_bucket(&self, name: &VolumeName) -> Result<Status, Error> {
        self.command(Command::Bucket(name.head(), Errand::Refresh)).await
    }

    /// Into the cache of the host that serves it.
    pub async fn prefetch(&self, reference: &Reference, path: &str) -> Result<Prefetched, Error> {
        self.command(Command::Bucket(reference.clone(), Errand::Prefetch(path.into()))).await
    }

    /// Lets a deletion that follows at once lose what the bucket lacks.
    pub async fn allow_discarding(&self, name: &VolumeName, is_allowed: bool) -> Result<(), Error> {
        self.command::<Status>(Command::Bucket(name.head(), Errand::AllowDiscarding(is_allowed)))
            .await
            .map(drop)
    }

    async fn mirror(&self, reference: &Reference) -> Result<(Use, BucketMirror), Error> {
        let owner = self.open_files(&self.target(reference).await?).await?;
        let mirror =
            BucketMirror::of(&owner).ok_or_else(|| BucketError::NoBucket(reference.clone()))?;
        Ok((owner, mirror))
    }

    pub(crate) async fn run_errand(
        &self,
        reference: &Reference,
        errand: &Errand,
    ) -> crate::command::Outcome {
        let (_open, mirror) = self.mirror(reference).await?;
        match errand {
            Errand::Status => {}
            Errand::Prefetch(path) => return crate::command::encode(mirror.prefetch(path).await),
            _ if !mirror.is_source() => return Err(BucketError::Branch(reference.clone()).into()),
            Errand::Sync => mirror.sync().await?,
            Errand::Refresh => mirror.refresh().await?,
            Errand::AllowDiscarding(is_allowed) => mirror.allow_discarding(*is_allowed),
        }
        crate::command::encode(mirror.status().await)
    }

    /// What it returns must live until the command is done.
    pub(crate) async fn prepare_bucket(
        &self,
        command: &Command,
    ) -> Result<Option<(Use, Stillness)>, Error> {
        let head = match command {
            Command::Checkpoint(name, _)
            | Command::Restore(name, _)
            | Command::DeleteIfEmpty(name) => name.head(),
            Command::Branch(reference, _) | Command::Delete { reference, .. }
                if reference.label.is_none() =>
            {
                reference.clone()
            }
            Command::Gc => return self.collect_buckets().await.map(|()| None),
            _ => return Ok(None),
        };
        let volume = self.0.volumes.confined_to(self.1).describe(&head).await?;
        let is_source = volume.bucket_source == Some(volume.volume_id);
        match command {
            Command::Delete { with_checkpoints, .. } if volume.bucket_source.is_some() => {
                self.prepare_deletion(&volume, is_source, *with_checkpoints).await.map(|()| None)
            }
            // What has not been listed would pass for nothing.
            Command::DeleteIfEmpty(name) if volume.bucket_source.is_some() => {
                Err(BucketError::ThroughGateway(name.clone()).into())
            }
            _ if !is_source => Ok(None),
            Command::Restore(name, _) => Err(BucketError::Restore(name.clone()).into()),
            _ => {
                let (owner, mirror) = self.mirror(&head).await?;
                Ok(Some((owner, mirror.hold_still().await?)))
            }
        }
    }

    async fn prepare_deletion(
        &self,
        volume: &Description,
        is_source: bool,
        with_checkpoints: bool,
    ) -> Result<(), Error> {
        let (name, mut keeps_objects) = (&volume.reference.volume, false);
        if is_source {
            match self.mirror(&volume.reference).await {
                Ok((_open, mirror)) => {
                    mirror.require_synced(name).await?;
                    keeps_objects = mirror.keeps_objects().await?;
                }
                // A volume that cannot be read can still be deleted.
                Err(error) if error.kind() == crate::ErrorKind::Damaged => {}
                Err(error) => return Err(error),
            }
            self.0.files.let_go(name, |_| true, true).await?;
        }
        Ok(self.0.buckets.prepare_deletion(volume, keeps_objects, with_checkpoints).await?)
    }

    async fn collect_buckets(&self) -> Result<(), Error> {
        for name in self.0.buckets.sources().await? {
            if let Ok((_open, mirror)) = self.mirror(&name.head()).await {
                mirror.collect().await?;
            }
        }
        Ok(self.0.buckets.collect().await?)
    }
}
