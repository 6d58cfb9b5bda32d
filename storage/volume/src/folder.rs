//! Turns pending snapshots into trees.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::Transaction;
use coppice_log::{Log, LogId, LogPosition, Release};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::context::Context;
use crate::snapshot::{Snapshot, Stack};
use crate::tables::{NODE_LOGS, SNAPSHOTS, SnapshotId, SnapshotRecord, UNFOLDED};
use crate::{Root, VolumeError};

/// Checkpoints that come this close together share one sync and one transaction for their folds.
const GATHERING: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Folder {
    /// Held for the whole of a fold.
    node_log: tokio::sync::Mutex<Option<NodeLog>>,
    queue: Mutex<BTreeMap<SnapshotId, Arc<Snapshot>>>,
    queued: Notify,
    urgent: Notify,
}

/// Nodes die young, so they are kept out of the volumes' own segments.
struct NodeLog {
    id: LogId,
    log: Log,
}

impl Context {
    /// Has a published snapshot folded soon.
    pub fn fold_later(&self, snapshot: Arc<Snapshot>) {
        let stack = snapshot.stack();
        if stack.layers.is_empty() {
            return;
        }
        self.folder.queue.lock().insert(snapshot.id, snapshot);
        self.folder.queued.notify_one();
        if 2 * stack.layers.len() >= self.limits.pending_depth_max
            || stack.tail_bytes() >= *self.limits.tail_bytes.start()
        {
            self.folder.urgent.notify_one();
        }
    }

    pub async fn fold_in_background(self: Arc<Self>) {
        loop {
            self.folder.queued.notified().await;
            _ = tokio::time::timeout(GATHERING, self.folder.urgent.notified()).await;
            self.fold_queued().await;
        }
    }

    pub async fn fold_queued(self: &Arc<Self>) {
        // Newest first, as a fold takes with it all that lies below.
        let queue: Vec<_> = self.folder.queue.lock().values().rev().cloned().collect();
        for snapshot in queue {
            // `fold_leftovers` meets a failure again, and reports it.
            _ = self.fold(&snapshot).await;
            self.folder.queue.lock().remove(&snapshot.id);
        }
    }

    /// Folds every pending snapshot in the catalog, and returns those that could not be.
    pub async fn fold_leftovers(
        self: &Arc<Self>,
    ) -> Result<Vec<(SnapshotId, VolumeError)>, VolumeError> {
        let mut failures = Vec::new();
        for (id, ()) in self.catalog().list(&UNFOLDED).await?.into_iter().rev() {
            let folded = async { self.fold(&self.snapshots.load(id).await?).await };
            if let Err(error) = folded.await
                && self.catalog().get(&UNFOLDED, &id).await?.is_some()
            {
                failures.push((id, error));
            }
        }
        Ok(failures)
    }

    /// The tree of a published snapshot.
    pub async fn fold(self: &Arc<Self>, snapshot: &Arc<Snapshot>) -> Result<Root, VolumeError> {
        let stack = snapshot.stack();
        if stack.layers.is_empty() {
            return Ok(stack.root);
        }
        let (context, snapshot) = (self.clone(), snapshot.clone());
        self.runtime().complete(async move { context.fold_in_turn(&snapshot).await }).await
    }

    async fn fold_in_turn(&self, snapshot: &Arc<Snapshot>) -> Result<Root, VolumeError> {
        let mut slot = self.folder.node_log.lock().await;
        let mut stack = self.snapshots.refresh(snapshot).await?;
        while !stack.layers.is_empty() {
            let node_log = match slot.take() {
                Some(node_log) => node_log,
                None => self.open_node_log().await?,
            };
            let floor = stack.floor;
            let folded = self.fold_stack(stack, &node_log).await;
            // Another host may have been quicker with some or all of it.
            match (folded, self.snapshots.refresh(snapshot).await) {
                (_, Ok(now)) if now.floor != floor => {
                    *slot = Some(node_log).filter(|node_log| node_log.log.check().is_ok());
                    stack = now;
                }
                (folded, _) => {
                    // Frees what the fold wrote. If this fails too, the next opening or closing does it.
                    _ = self
                        .catalog()
                        .commit(NODE_LOGS.remove(&self.hosts.me(), &node_log.id))
                        .await;
                    return folded;
                }
            }
        }
        Ok(stack.root)
    }

    async fn open_node_log(&self) -> Result<NodeLog, VolumeError> {
        let id = LogId(self.catalog().new_id().await?);
        // Not a plain put, which could land late and fence the log that has followed this one.
        while !self.catalog().commit(NODE_LOGS.insert(&self.hosts.me(), &id)).await? {
            self.remove_node_log().await?;
        }
        let fence = NODE_LOGS.require(&self.hosts.me(), &id);
        Ok(NodeLog { id, log: Log::new(self.segments.clone(), id, fence, LogPosition::default()) })
    }

    async fn fold_stack(&self, stack: Stack, node_log: &NodeLog) -> Result<Root, VolumeError> {
        let NodeLog { id, log } = node_log;
        let (mut root, mut top) = (stack.root, stack.floor);
        let mut roots = Vec::new();
        let mut publish = NODE_LOGS.require(&self.hosts.me(), id);
        for (snapshot, layer) in stack.layers.iter().rev() {
            root = self.forest.fold(root, &layer.tail, log).await?;
            let folded = SnapshotRecord::folded(root.clone());
            // A record that is still pending has kept its base, so the new root derives from a live one.
            publish = publish.and(SNAPSHOTS.replace(&snapshot.id, &layer.record, &folded));
            publish = publish.and(UNFOLDED.delete(&snapshot.id));
            roots.push((snapshot, root.clone()));
            top = snapshot.id;
        }
        let release = Release::before(log.barrier().await?);
        if !self.commit_with_release(log, release, publish).await? {
            return Err(VolumeError::MissingSnapshot(top));
        }
        roots.into_iter().rev().for_each(|(snapshot, root)| snapshot.set_folded(root));
        Ok(root)
    }

    async fn commit_with_release(
        &self,
        log: &Log,
        release: Release,
        transaction: Transaction,
    ) -> Result<bool, VolumeError> {
        let applied =
            self.catalog().commit(transaction.and(log.prepare_release(release).await?)).await?;
        if applied {
            log.released(release);
        }
        Ok(applied)
    }

    /// Ends the node log, so that its last segment can be cleaned.
    pub async fn close_node_log(&self) -> Result<(), VolumeError> {
        let mut slot = self.folder.node_log.lock().await;
        if let Some(NodeLog { id, log }) = slot.take() {
            let release = log.turn().await.close().await;
            self.commit_with_release(&log, release, NODE_LOGS.remove(&self.hosts.me(), &id))
                .await?;
        } else {
            self.remove_node_log().await?;
        }
        Ok(())
    }

    /// Lets the segments of a node log that has failed be sealed, as only then are they repaired.
    pub async fn drop_failed_node_log(&self) -> Result<(), VolumeError> {
        let slot = self.folder.node_log.lock().await;
        if slot.is_none() { self.remove_node_log().await } else { Ok(()) }
    }

    async fn remove_node_log(&self) -> Result<(), VolumeError> {
        if let Some(failed) = self.catalog().get(&NODE_LOGS, &self.hosts.me()).await? {
            self.catalog().commit(NODE_LOGS.remove(&self.hosts.me(), &failed)).await?;
        }
        Ok(())
    }
}
