//! Turns pending snapshots into trees.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::Transaction;
use coppice_log::{Log, LogId, LogPosition, Release, ZoneSet};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::context::Context;
use crate::snapshot::{Snapshot, Stack};
use crate::tables::{NODE_LOGS, SNAPSHOTS, SnapshotId, SnapshotRecord, UNFOLDED};
use crate::{HostId, Root, VolumeError};

/// Checkpoints that come this close together share one sync and one transaction for their folds.
const GATHERING: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Folder {
    node_logs: Mutex<BTreeMap<ZoneSet, NodeLogSlot>>,
    queue: Mutex<BTreeMap<SnapshotId, Arc<Snapshot>>>,
    queued: Notify,
    urgent: Notify,
}

/// Held for the whole of a fold. Each set of zones has its own, so a slow set delays no other.
type NodeLogSlot = Arc<tokio::sync::Mutex<Option<NodeLog>>>;

impl Folder {
    fn slot(&self, zones: &ZoneSet) -> NodeLogSlot {
        self.node_logs.lock().entry(zones.clone()).or_default().clone()
    }
}

/// Nodes die young, so they are kept out of the volumes' own segments.
struct NodeLog {
    key: (HostId, ZoneSet),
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
        let Some(zones) = self.zones_of(snapshot).await? else { return Ok(snapshot.stack().root) };
        let mut slot = self.folder.slot(&zones).lock_owned().await;
        let mut stack = self.snapshots.refresh(snapshot).await?;
        while !stack.layers.is_empty() {
            let (floor, mut node_log) = (stack.floor, None);
            let folded = async {
                let open = match slot.take() {
                    Some(open) => open,
                    None => self.open_node_log(zones.clone()).await?,
                };
                self.fold_stack(stack, node_log.insert(open)).await
            };
            // Another host may have been quicker with some or all of it.
            match (folded.await, self.snapshots.refresh(snapshot).await) {
                (_, Ok(now)) if now.floor != floor => {
                    *slot = node_log.filter(|node_log| node_log.log.check().is_ok());
                    stack = now;
                }
                (folded, _) => {
                    // Frees what the fold wrote. If this fails too, the next opening or closing does it.
                    if let Some(NodeLog { key, id, .. }) = node_log {
                        _ = self.catalog().commit(NODE_LOGS.remove(&key, &id)).await;
                    }
                    return folded;
                }
            }
        }
        Ok(stack.root)
    }

    /// A snapshot may outlive its volume, so its segments tell where its nodes may go.
    /// `None` if it has been folded.
    async fn zones_of(&self, snapshot: &Arc<Snapshot>) -> Result<Option<ZoneSet>, VolumeError> {
        let mut stack = snapshot.stack();
        while !stack.layers.is_empty() {
            let span = stack.layers.iter().find_map(|(_, layer)| match &layer.record {
                SnapshotRecord::Pending { spans, .. } => spans.first(),
                SnapshotRecord::Blocks(_) | SnapshotRecord::Items(_) => None,
            });
            let (floor, span) =
                (stack.floor, span.ok_or(VolumeError::MissingSnapshot(stack.floor))?);
            let error = match self.segments.zones_of(span.segment).await {
                Ok(zones) => return Ok(Some(zones)),
                Err(error) => error,
            };
            // Another fold may have let the segment be reclaimed.
            stack = self.snapshots.refresh(snapshot).await?;
            if stack.floor == floor {
                return Err(error.into());
            }
        }
        Ok(None)
    }

    async fn open_node_log(&self, zones: ZoneSet) -> Result<NodeLog, VolumeError> {
        let (key, id) = ((self.hosts.me(), zones.clone()), LogId(self.catalog().new_id().await?));
        // Not a plain put, which could land late and fence the log that has followed this one.
        while !self.catalog().commit(NODE_LOGS.insert(&key, &id)).await? {
            if let Some(failed) = self.catalog().get(&NODE_LOGS, &key).await? {
                self.catalog().commit(NODE_LOGS.remove(&key, &failed)).await?;
            }
        }
        let fence = NODE_LOGS.require(&key, &id);
        let log = Log::new(self.segments.clone(), id, zones, fence, LogPosition::default());
        Ok(NodeLog { key, id, log })
    }

    async fn fold_stack(&self, stack: Stack, node_log: &NodeLog) -> Result<Root, VolumeError> {
        let NodeLog { key, id, log } = node_log;
        let (mut root, mut top) = (stack.root, stack.floor);
        let mut roots = Vec::new();
        let mut publish = NODE_LOGS.require(key, id);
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

    /// Ends the node logs, so that their last segments can be cleaned.
    pub async fn close_node_logs(&self) -> Result<(), VolumeError> {
        let slots = Vec::from_iter(self.folder.node_logs.lock().values().cloned());
        for slot in slots {
            let mut slot = slot.lock().await;
            let Some(NodeLog { key, id, log }) = slot.take() else { continue };
            let release = log.turn().await.close().await;
            match self.commit_with_release(&log, release, NODE_LOGS.remove(&key, &id)).await {
                // Its zones are down, which is no reason to leave the others open.
                Err(error) if error.is_transient() && !key.1.is_anywhere() => {}
                closed => _ = closed?,
            }
        }
        self.drop_failed_node_logs().await
    }

    /// Lets the segments of node logs that have failed be sealed, as only then are they repaired.
    pub async fn drop_failed_node_logs(&self) -> Result<(), VolumeError> {
        let me = self.hosts.me();
        for (zones, id) in self.catalog().list_under(&NODE_LOGS, &me).await? {
            // A fold that is under way drops the failed log of its zones itself.
            if self.folder.slot(&zones).try_lock().is_ok_and(|open| open.is_none()) {
                self.catalog().commit(NODE_LOGS.remove(&(me, zones), &id)).await?;
            }
        }
        Ok(())
    }
}
