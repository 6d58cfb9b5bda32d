//! Work on all volumes: after a start, in the background, and before a stop or a count.

use std::collections::BTreeSet;
use std::time::Duration;

use coppice_log::{LOGS, LogError};

use super::Volumes;
use super::lifecycle::remove_volume;
use crate::head::Purpose;
use crate::tables::{CLAIMS, NODE_LOGS, PINS, STAGED, SnapshotId, VolumeId};
use crate::{HostId, Reference, VolumeError};

/// Attachments come back first, and recover their own volumes.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LEFTOVERS_INTERVAL: Duration = Duration::from_secs(20);
const CLEAN_UP_INTERVAL: Duration = Duration::from_secs(1);
/// A host that is gone for this long loses its volumes unasked, so that their logs get sealed and
/// can be repaired.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// What [`Volumes::settle_all`] could not finish.
#[derive(Default)]
pub struct Unsettled {
    pub volumes: Vec<(VolumeId, VolumeError)>,
    pub snapshots: Vec<(SnapshotId, VolumeError)>,
}

impl Volumes {
    /// Discards what only a process that has ended could use: the last one of this host if
    /// `is_start`, and otherwise those of hosts that are long gone.
    pub(super) async fn drop_temporaries(&self, is_start: bool) -> Result<(), VolumeError> {
        let catalog = self.catalog();
        let [pins, staged, node_logs] =
            catalog.scan([PINS.prefix(), STAGED.prefix(), NODE_LOGS.prefix()]).await?;
        let pins =
            PINS.decode_rows(pins)?.into_iter().map(|(id, pin)| (pin.host, PINS.delete(&id)));
        let staged = STAGED
            .decode_rows(staged)?
            .into_iter()
            .map(|(id, host)| (host, STAGED.require(&id, &host).and(remove_volume(id))));
        let node_logs = NODE_LOGS
            .decode_rows(node_logs)?
            .into_iter()
            .map(|(key, log)| (key.0, NODE_LOGS.remove(&key, &log)));
        for (host, removal) in Vec::from_iter(pins.chain(staged).chain(node_logs)) {
            if if is_start {
                host == self.context.hosts.me()
            } else {
                self.is_mine_to_tidy(host).await?
            } {
                catalog.commit(removal).await?;
            }
        }
        Ok(())
    }

    /// Whether another host is long gone, and this one leads.
    async fn is_mine_to_tidy(&self, host: HostId) -> Result<bool, VolumeError> {
        let hosts = &self.context.hosts;
        Ok(host != hosts.me()
            && hosts.is_leader()
            && hosts.absence(host).await? >= Some(ABANDONED_AFTER))
    }

    /// Tries in the background until `attempt` succeeds.
    pub(super) fn clean_up<F: Future<Output = Result<(), VolumeError>> + Send>(
        &self,
        attempt: impl Fn() -> F + Send + 'static,
    ) {
        self.context.runtime().spawn(async move {
            while attempt().await.is_err() {
                tokio::time::sleep(CLEAN_UP_INTERVAL).await;
            }
        });
    }

    /// Folds snapshots as they are made, and finishes what crashes and failures have left.
    pub async fn run(self) {
        let leftovers = async {
            let mut pause = FIRST_PAUSE;
            loop {
                tokio::time::sleep(std::mem::replace(&mut pause, LEFTOVERS_INTERVAL)).await;
                match self.settle(false).await {
                    Ok(Unsettled { volumes, snapshots }) => {
                        for (volume, error) in volumes {
                            tracing::error!(volume = volume.0, %error, "cannot recover a volume");
                        }
                        for (snapshot, error) in snapshots {
                            tracing::error!(snapshot = snapshot.0, %error, "cannot fold a snapshot");
                        }
                    }
                    Err(error) => tracing::error!(%error, "cannot look for unfinished work"),
                }
            }
        };
        let context = &self.context;
        tokio::join!(biased; context.clone().fold_in_background(), leftovers, context.keep_accounts());
    }

    /// Stops every head here whose volume another host has taken.
    pub async fn verify_claims(&self) -> Result<(), VolumeError> {
        for slot in self.context.slots.values() {
            // A command that holds the lock finds out by itself.
            let Some(head) = slot.head.try_lock().ok().and_then(|head| head.upgrade()) else {
                continue;
            };
            match head.verify_claim().await {
                Ok(()) | Err(LogError::Fenced) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Brings every write that has completed on this host into a tree, and ends its open segments.
    pub async fn settle_all(&self) -> Result<Unsettled, VolumeError> {
        let unsettled = self.settle(true).await?;
        self.context.close_node_logs().await?;
        Ok(unsettled)
    }

    /// Recovers the logs that were left open, closes all logs if asked, and folds what is pending.
    async fn settle(&self, close: bool) -> Result<Unsettled, VolumeError> {
        let entries = self.catalog().list(&LOGS).await?;
        let open: BTreeSet<_> = entries.into_iter().map(|((log, _), _)| VolumeId(log.0)).collect();
        let mut unsettled = Unsettled::default();
        for id in open {
            let Some(owner) = self.catalog().get(&CLAIMS, &id).await?.and_then(|claim| claim.owner)
            else {
                continue;
            };
            if owner == self.context.hosts.me() || self.is_mine_to_tidy(owner).await? {
                match self.settle_volume(id, close).await {
                    // It is another host's affair now.
                    Ok(())
                    | Err(VolumeError::OwnedElsewhere(_) | VolumeError::Log(LogError::Fenced)) => {}
                    Err(_) if self.catalog().get(&CLAIMS, &id).await?.is_none() => {}
                    Err(error) => unsettled.volumes.push((id, error)),
                }
            }
        }
        self.context.fold_queued().await;
        self.context.drop_failed_node_logs().await?;
        if self.context.hosts.is_leader() {
            self.drop_temporaries(false).await?;
            unsettled.snapshots = self.context.fold_leftovers().await?;
        }
        Ok(unsettled)
    }

    async fn settle_volume(&self, id: VolumeId, close: bool) -> Result<(), VolumeError> {
        let mut locked = self.lock(id).await;
        match self.try_head(&mut locked, Purpose::Command).await? {
            Some(head) if close => head.freeze(true).await.map(drop),
            _ => Ok(()),
        }
    }

    /// Brings every completed write of one volume or checkpoint into a tree.
    pub async fn settle_one(&self, reference: &Reference) -> Result<(), VolumeError> {
        let (_locked, snapshot) = if let Some(label) = &reference.label {
            let id = self.resolve(&reference.volume).await?;
            let locked = self.lock(id).await;
            let (checkpoint, _) = self.find_checkpoint(id, &reference.volume, label).await?;
            (locked, self.context.snapshots.load(checkpoint.state.snapshot).await?)
        } else {
            let (locked, head) = self.lock_head(&reference.volume).await?;
            (locked, head.freeze(false).await?)
        };
        self.context.fold(&snapshot).await.map(drop)
    }
}
