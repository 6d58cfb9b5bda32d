//! Work on all volumes: after a start, in the background, and before a stop or a count.

use std::collections::BTreeSet;
use std::time::Duration;

use coppice_log::LOGS;

use super::Volumes;
use super::lifecycle::remove_volume;
use crate::tables::{EPOCHS, NODE_LOG, PINS, STAGED, SnapshotId, VolumeId};
use crate::{Reference, VolumeError};

const LEFTOVERS_INTERVAL: Duration = Duration::from_secs(60);
const CLEAN_UP_INTERVAL: Duration = Duration::from_secs(1);

/// What [`Volumes::settle_all`] could not finish.
#[derive(Default)]
pub struct Unsettled {
    pub volumes: Vec<(VolumeId, VolumeError)>,
    pub snapshots: Vec<(SnapshotId, VolumeError)>,
}

impl Volumes {
    /// Discards what only the last process could have used.
    pub(super) async fn drop_temporaries(&self) -> Result<(), VolumeError> {
        let catalog = self.catalog();
        let pins = catalog.list(&PINS).await?.into_iter().map(|(id, _)| PINS.delete(&id));
        let staged = catalog.list(&STAGED).await?.into_iter().map(|(id, ())| remove_volume(id));
        let node_log = catalog.get(&NODE_LOG, &()).await?.map(|_| NODE_LOG.delete(&()));
        catalog.commit_each(pins.chain(staged).chain(node_log).collect()).await?;
        Ok(())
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
            loop {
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
                tokio::time::sleep(LEFTOVERS_INTERVAL).await;
            }
        };
        tokio::join!(biased; self.context.clone().fold_in_background(), leftovers);
    }

    /// Brings every completed write into a tree and ends all open segments.
    pub async fn settle_all(&self) -> Result<Unsettled, VolumeError> {
        let unsettled = self.settle(true).await?;
        self.context.close_node_log().await?;
        Ok(unsettled)
    }

    /// Recovers the logs that were left open, closes all logs if asked, and folds what is pending.
    async fn settle(&self, close: bool) -> Result<Unsettled, VolumeError> {
        let entries = self.catalog().list(&LOGS).await?;
        let open: BTreeSet<_> = entries.into_iter().map(|((log, _), _)| VolumeId(log.0)).collect();
        let mut unsettled = Unsettled::default();
        for id in open {
            let settled = async {
                let mut locked = self.lock(id).await;
                match self.try_head(&mut locked).await? {
                    Some(head) if close => head.freeze(true).await.map(drop),
                    _ => Ok(()),
                }
            };
            // A head outlives its volume if the outcome of the deletion was unknown.
            if let Err(error) = settled.await
                && self.catalog().get(&EPOCHS, &id).await?.is_some()
            {
                unsettled.volumes.push((id, error));
            }
        }
        unsettled.snapshots = self.context.fold_leftovers().await?;
        Ok(unsettled)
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
