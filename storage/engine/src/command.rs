//! The commands that any host takes, and that run on the host that owns the volume or leads.

use std::time::Duration;

use coppice_catalog::Transaction;
use coppice_volume::PinTicket;
use coppice_volume::keyed::Blob;
use futures::FutureExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::objects::ObjectCall;
use crate::{Attachment, Engine, Error, HostId, Label, Reference, VolumeError, VolumeName};

/// Longer than it takes to tell that a host is gone.
const PERSISTENCE: Duration = Duration::from_secs(10);
const PAUSE_MILLIS_MAX: u64 = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    Checkpoint(VolumeName, Label),
    Branch(Reference, VolumeName),
    Restore(VolumeName, Label),
    Delete {
        reference: Reference,
        with_checkpoints: bool,
    },
    Resize {
        name: VolumeName,
        size_bytes: u64,
    },
    Pin(Reference, PinTicket),
    Detach(Attachment),
    Release(VolumeName),
    Settle(Reference),
    SettleAll,
    Usage(Reference),
    Gc,
    Fsck,
    FailedAttachments,
    Mounts(Reference),
    /// A request that must run at most once, and its bytes.
    Objects(Box<ObjectCall>, Blob),
    DeleteIfEmpty(VolumeName),
    Bucket(Reference, crate::buckets::Errand),
    Keys,
    Reencrypt,
    Gateway,
}

/// A command's result, in the form in which it can cross the network.
pub(crate) type Outcome = Result<Vec<u8>, Error>;

pub(crate) fn encode<T: Serialize>(result: Result<T, impl Into<Error>>) -> Outcome {
    postcard::to_stdvec(&result.map_err(Into::into)?).map_err(|_| Error::Incompatible)
}

impl Engine {
    /// Runs on the engine's own tasks, so that it finishes even if the caller goes away.
    pub(crate) async fn complete<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> F,
    ) -> T {
        self.runtime().complete(work(self.clone())).await
    }

    pub(crate) async fn command<T: DeserializeOwned>(&self, command: Command) -> Result<T, Error> {
        let routed = self.complete(|engine| async move {
            let mut persistence = engine.persistence();
            loop {
                match engine.route(&command).await {
                    Err(error) => persistence.after(error).await?,
                    outcome => return outcome,
                }
            }
        });
        postcard::from_bytes(&routed.await?).map_err(|_| Error::Incompatible)
    }

    async fn route(&self, command: &Command) -> Outcome {
        let is_for_leader =
            matches!(command, Command::Usage(_) | Command::Gc | Command::Fsck | Command::Reencrypt);
        let leader =
            self.0.cluster.as_ref().filter(|_| is_for_leader).map(|cluster| cluster.leader());
        let outcome = match leader {
            Some(leader) if leader != self.0.volumes.hosts().me() => {
                return self.forward(leader, command).await;
            }
            _ => self.execute(command).await,
        };
        match outcome {
            Err(Error::Volume(VolumeError::OwnedElsewhere(owner))) => {
                self.forward(owner, command).await
            }
            outcome => outcome,
        }
    }

    pub(crate) async fn forward(&self, host: HostId, command: &Command) -> Outcome {
        let cluster = self.0.cluster.as_ref().ok_or(VolumeError::OwnedElsewhere(host))?;
        cluster.forward(host, command, self.1).await
    }

    /// For a command that changes nothing. Waits for a silent host until it answers or counts as
    /// gone. `None` if it is gone.
    pub(crate) async fn inquire<T: DeserializeOwned>(
        &self,
        host: HostId,
        command: &Command,
    ) -> Result<Option<T>, Error> {
        let mut persistence = self.persistence();
        while self.0.volumes.hosts().absence(host).await?.is_none() {
            match self.forward(host, command).await {
                Ok(answer) => {
                    return postcard::from_bytes(&answer)
                        .map(Some)
                        .map_err(|_| Error::Incompatible);
                }
                Err(Error::HostLost(_)) => persistence.after(Error::HostSilent(host)).await?,
                Err(error) => persistence.after(error).await?,
            }
        }
        Ok(None)
    }

    pub(crate) async fn execute(&self, command: &Command) -> Outcome {
        let (volumes, reclaimer) = (self.0.volumes.confined_to(self.1), &self.0.reclaimer);
        let _stillness = self.prepare_bucket(command).boxed().await?;
        let check = self.check_for(command).boxed().await?;
        self.prepare_files(command).boxed().await?;
        let proviso = match &check {
            Some(check) => self.check_bucket(check).boxed().await?,
            None => Transaction::default(),
        };
        match command {
            Command::Objects(call, bytes) => {
                encode(self.answer_forwarded(call, bytes).boxed().await)
            }
            Command::DeleteIfEmpty(name) => {
                encode(volumes.delete_if(&name.head(), false, proviso).await)
            }
            Command::Checkpoint(name, label) => encode(volumes.checkpoint(name, label).await),
            Command::Branch(source, name) => encode(volumes.branch(source, name).await),
            Command::Restore(name, label) => encode(volumes.restore(name, label, proviso).await),
            Command::Delete { reference, with_checkpoints } => {
                encode(volumes.delete_if(reference, *with_checkpoints, proviso).await)
            }
            Command::Resize { name, size_bytes } => encode(volumes.resize(name, *size_bytes).await),
            Command::Pin(reference, ticket) => encode(volumes.place_pin(reference, *ticket).await),
            Command::Detach(attachment) => encode(volumes.detach(attachment).await),
            Command::Release(name) => encode(volumes.release(name).await),
            Command::Settle(reference) => encode(volumes.settle_one(reference).await),
            Command::SettleAll => encode(self.settle_all().await),
            Command::Usage(reference) => encode(reclaimer.usage(reference).await),
            Command::Gc => encode(reclaimer.gc().await),
            Command::Reencrypt => encode(reclaimer.reencrypt().boxed().await),
            Command::Fsck => encode(reclaimer.fsck().await),
            Command::Mounts(reference) => encode(self.0.files.mounts(reference).await),
            Command::Bucket(reference, errand) => self.run_errand(reference, errand).boxed().await,
            Command::Gateway => encode(Ok::<_, Error>(self.gateway())),
            Command::Keys => encode(Ok::<_, Error>(self.own_keys().boxed().await)),
            Command::FailedAttachments => encode(self.own_failed_attachments()),
        }
    }

    pub(crate) async fn settle_all(&self) -> Result<(), VolumeError> {
        let unsettled = self.0.volumes.settle_all().await?;
        unsettled.volumes.into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    pub(crate) fn persistence(&self) -> Persistence<'_> {
        Persistence { engine: self, first_failure: None }
    }
}

/// Tries a command again after it has lost a race, or while its volume's owner may be dying.
pub(crate) struct Persistence<'a> {
    engine: &'a Engine,
    first_failure: Option<Instant>,
}

impl Persistence<'_> {
    /// Returns when it is time to try again, or fails with `error` if that is no use.
    pub async fn after(&mut self, error: Error) -> Result<(), Error> {
        if !error.is_race()
            || self.first_failure.get_or_insert_with(Instant::now).elapsed() >= PERSISTENCE
        {
            return Err(error);
        }
        let [dice] = self.engine.runtime().random_bytes();
        sleep(Duration::from_millis(u64::from(dice) % PAUSE_MILLIS_MAX)).await;
        Ok(())
    }
}
