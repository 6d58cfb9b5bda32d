//! File volumes: bringing a call to the host that owns one, and what commands need of its mounts.

use bytes::Bytes;
use coppice_files::protocol::{self, Ask, Call, Failure};
use coppice_files::{FilesError, Mount, Target, Use};
use coppice_network::Message;
use coppice_runtime::Budget;
use futures::FutureExt;
use serde::{Deserialize, Serialize};

use crate::cluster::Request;
use crate::command::Command;
use crate::{Description, Engine, Error, Kind, Reference, VolumeError, VolumeName};

/// A mount's call with what its host has checked.
#[derive(Serialize, Deserialize)]
pub(crate) struct Relayed {
    target: Target,
    may_write: bool,
    call: Call,
}

impl Relayed {
    pub fn renews_lease(&self) -> bool {
        matches!(self.call.ask, Ask::Watch(_))
    }
}

impl Engine {
    pub async fn create_files(&self, name: &VolumeName) -> Result<Description, Error> {
        let name = name.clone();
        Ok(self
            .complete(|engine| async move { engine.placing().create_files(&name).await })
            .await?)
    }

    pub async fn target(&self, reference: &Reference) -> Result<Target, Error> {
        let Description { volume_id, kind, .. } =
            self.0.volumes.confined_to(self.1).describe(reference).await?;
        kind.require(Kind::Files, reference)?;
        Ok(Target { reference: reference.clone(), volume_id })
    }

    /// Fails with [`VolumeError::OwnedElsewhere`] if another host serves it.
    pub async fn open_files(&self, target: &Target) -> Result<Use, FilesError> {
        self.0.files.open(target).await
    }

    /// Those of a checkpoint are known only to the hosts that serve them.
    pub async fn mounts(&self, reference: &Reference) -> Result<Vec<Mount>, Error> {
        self.command(Command::Mounts(reference.clone())).await
    }

    /// Apart from [`Self::buffers`], whose holders may be waiting for a mount.
    pub fn mount_buffers(&self) -> Budget {
        self.0.mount_buffers.clone()
    }

    /// Answers a mount, on whichever host owns its volume. Poll this to its end.
    pub async fn call_files(
        &self,
        target: &Target,
        may_write: bool,
        call: Call,
        body: Bytes,
    ) -> Message {
        let mut opened = self.0.files.open(target).await;
        if let (Err(FilesError::Volume(VolumeError::OwnedElsewhere(host))), Ask::Join(_)) =
            (&opened, &call.ask)
        {
            // A volume that is idle there is better served here.
            _ = self.forward(*host, &Command::Release(target.reference.volume.clone())).await;
            self.0.files.forget_route(target);
            opened = self.0.files.open(target).await;
        }
        match (opened, &self.0.cluster) {
            (Ok(owner), _) => {
                owner.answer(call, body, may_write).boxed().await.unwrap_or_else(protocol::failure)
            }
            (Err(FilesError::Volume(VolumeError::OwnedElsewhere(host))), Some(cluster)) => {
                let relayed = Relayed { target: target.clone(), may_write, call };
                let silent =
                    || protocol::failure(Failure::Unavailable(Error::HostSilent(host).to_string()));
                cluster
                    .relay(host, Request::Files(relayed), vec![body])
                    .await
                    .unwrap_or_else(silent)
            }
            (Err(error), _) => protocol::failure(error),
        }
    }

    pub(crate) async fn answer_relayed(&self, relayed: Relayed, body: Vec<Bytes>) -> Message {
        let answer = |engine: Self| async move {
            let owner = engine.0.files.open(&relayed.target).await?;
            owner.answer(relayed.call, protocol::join(body), relayed.may_write).boxed().await
        };
        self.complete(answer).await.unwrap_or_else(protocol::failure)
    }

    pub(crate) async fn prepare_files(&self, command: &Command) -> Result<(), FilesError> {
        let (files, volumes) = (&self.0.files, self.0.volumes.confined_to(self.1));
        let is_head = |reference: &Reference| reference.label.is_none();
        let name = match command {
            Command::Checkpoint(name, _) | Command::Restore(name, _) | Command::Release(name) => {
                name
            }
            Command::Delete { reference, .. } => &reference.volume,
            Command::DeleteIfEmpty(name) => name,
            Command::Branch(source, _) | Command::Pin(source, _) if is_head(source) => {
                &source.volume
            }
            Command::Settle(source) if is_head(source) => &source.volume,
            Command::SettleAll | Command::Gc => {
                if matches!(command, Command::Gc) {
                    self.0.objects.expire_all(self.runtime().now().into()).boxed().await;
                }
                files.reclaim().await;
                return Ok(());
            }
            _ => return Ok(()),
        };
        let Description { kind, volume_id, .. } = volumes.describe(&name.head()).await?;
        if kind != Kind::Files {
            return Ok(());
        }
        match command {
            Command::Restore(..) => self.clear(name, volume_id, is_head).await,
            Command::DeleteIfEmpty(_) => self.clear(name, volume_id, |_| true).await,
            Command::Release(_) => files.let_go(name, is_head, false).await,
            Command::Delete { reference, .. } => {
                self.clear(name, volume_id, |other| is_head(reference) || other == reference).await
            }
            // Measuring space is no reason to fence a mount.
            Command::Settle(_)
                if files.mounts(&name.head()).await?.iter().any(|it| !it.responsive) =>
            {
                Ok(())
            }
            _ => files.settle(name).await,
        }
    }

    /// Stops serving the chosen states.
    async fn clear(
        &self,
        name: &VolumeName,
        volume_id: u64,
        is_chosen: impl Fn(&Reference) -> bool,
    ) -> Result<(), FilesError> {
        self.end_stranded_transfers(volume_id).boxed().await;
        self.0.files.let_go(name, is_chosen, true).await
    }
}
