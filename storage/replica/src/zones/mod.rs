//! The segment store of a cluster.

mod copy;
mod holding;
mod repair;
mod takeover;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use coppice_catalog::{Catalog, CatalogError};
use coppice_disk::{FileId, Reader, Space};
use coppice_log::recovery::{Ending, Examined, Member};
use coppice_log::store::{Inventory, Listing, Readers, SegmentStore, SegmentWriter};
use coppice_log::{
    Location, LogError, LogPosition, NodeId, SegmentId, SegmentLimits, SegmentRecord, ZoneSet,
};
use coppice_network::Network;
use coppice_runtime::{Budget, Runtime};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::nodes::{CallError, Known, Nodes, unavailable};
use crate::protocol::Request;
use crate::reader::{Replica, ReplicaReader};
use crate::writer::{ReplicatedWriter, Replication, Slack, Slot};
use crate::{COPIES, QUORUM};

/// How long a new segment waits for its third replica.
const CREATE_GRACE: Duration = Duration::from_millis(250);
const FEW_ZONES: &str = "fewer than two zones have a node that answers and has room";
const FEW_OF_ITS_ZONES: &str =
    "fewer than two of the zones that the volume is held to have a node that answers and has room";

pub struct Zones {
    nodes: Arc<Nodes>,
    slack: Slack,
    /// The open segments that this process writes.
    writers: Mutex<BTreeMap<SegmentId, Weak<Replication>>>,
    /// Unsynced writes live in this process's memory.
    incarnation: u128,
}

impl Zones {
    pub async fn start(
        runtime: Runtime,
        catalog: Catalog,
        network: Arc<dyn Network>,
        limits: &SegmentLimits,
    ) -> Result<Self, CatalogError> {
        let incarnation = u128::from_le_bytes(runtime.random_bytes());
        let slack = Slack {
            unsent: Budget::new(limits.queue_bytes / 4),
            lagging: Budget::new(limits.queue_bytes),
        };
        let nodes = Nodes::start(runtime, catalog, network, limits.reserve_bytes / 8).await?;
        Ok(Self { nodes, slack, writers: Mutex::default(), incarnation })
    }

    /// Whether enough zones are registered, and enough answer, for a new segment.
    pub fn can_write(&self) -> bool {
        let serving =
            self.nodes.all().into_values().filter(|it| it.is_up && !it.record.is_draining);
        let answering = BTreeSet::from_iter(serving.map(|known| known.record.zone));
        self.room_by_zone().len() >= COPIES && answering.len() >= QUORUM
    }

    /// The registered zones, each with the most room that one of its nodes is known to have.
    fn room_by_zone(&self) -> BTreeMap<String, Option<u64>> {
        let mut zones = BTreeMap::new();
        for known in self.nodes.all().into_values().filter(|known| !known.record.is_draining) {
            let room = zones.entry(known.record.zone).or_insert(None);
            *room = known.available_bytes.max(*room);
        }
        zones
    }
}

fn too_few(zones: &ZoneSet) -> LogError {
    unavailable(if zones.is_anywhere() { FEW_ZONES } else { FEW_OF_ITS_ZONES }).into()
}

/// The successes of `calls`, once there are `enough` and the rest have had a moment more.
async fn most_of<T>(
    calls: impl IntoIterator<Item = impl Future<Output = Result<T, CallError>>>,
    enough: usize,
    grace: Duration,
) -> Result<Vec<T>, LogError> {
    let mut calls = FuturesUnordered::from_iter(calls);
    let (mut successes, mut failure) = (Vec::new(), None);
    while successes.len() < enough {
        match calls.next().await {
            Some(Ok(success)) => successes.push(success),
            Some(Err(error @ CallError::Unreachable(_))) => failure = Some(error),
            Some(Err(error)) => failure = failure.or(Some(error)),
            None => {
                return Err(
                    failure.map_or(unavailable("fewer than two zones answer").into(), Into::into)
                );
            }
        }
    }
    let rest = async {
        while let Some(outcome) = calls.next().await {
            successes.extend(outcome);
        }
    };
    _ = timeout(grace, rest).await;
    Ok(successes)
}

#[async_trait]
impl SegmentStore for Zones {
    async fn create(
        &self,
        file: FileId,
        zones: &ZoneSet,
        listing: Option<Listing>,
    ) -> Result<Arc<dyn SegmentWriter>, LogError> {
        if self.room_by_zone().len() < COPIES {
            self.nodes.refresh().await?;
        }
        let zone_count = self.room_by_zone().len();
        if zone_count < COPIES {
            return Err(LogError::TooFewZones(zone_count));
        }
        let candidates = self.nodes.candidates(zones, &BTreeSet::new());
        if candidates.len() < QUORUM {
            return Err(too_few(zones));
        }
        let create = async |(node, zone)| {
            Ok(Slot::new(
                Replica { node, file },
                zone,
                self.nodes.call(node, Request::Create { file }).await?,
            ))
        };
        let slots = most_of(
            Vec::from_iter(candidates.into_iter().take(COPIES).map(create)),
            QUORUM,
            CREATE_GRACE,
        )
        .await?;
        let segment = listing.as_ref().map(|listing| listing.segment);
        let writer = ReplicatedWriter::start(
            self.nodes.clone(),
            self.slack.clone(),
            zones.clone(),
            slots,
            listing,
        );
        let mut writers = self.writers.lock();
        writers.retain(|_, writer| writer.strong_count() > 0);
        writers.extend(segment.map(|segment| (segment, Arc::downgrade(&writer.0))));
        Ok(Arc::new(writer))
    }

    async fn open(&self, segment: SegmentId, placement: &[Location]) -> Result<Readers, LogError> {
        let reader = |replicas, writer| -> Arc<dyn Reader> {
            Arc::new(ReplicaReader { nodes: self.nodes.clone(), replicas, writer })
        };
        let replicas = self.nodes.by_nearness(Replica::all(placement));
        let each = replicas.iter().map(|replica| reader(vec![*replica], Weak::new())).collect();
        // A compacted segment is in other files, and at other offsets.
        let writer = self.writers.lock().get(&segment).and_then(Weak::upgrade);
        let writer = writer.filter(|writer| replicas.iter().any(|at| writer.has_written(*at)));
        let writer = writer.as_ref().map_or_else(Weak::new, Arc::downgrade);
        Ok(Readers { any: reader(replicas, writer), each })
    }

    async fn examine(&self, members: &[Member], start: LogPosition) -> Result<Examined, LogError> {
        // Even this process's own writer dropped what it had not sent when it was fenced.
        let lost_cached_writes = members.iter().any(Member::is_open);
        Ok(Examined { endings: self.take_over(members, start).await?, lost_cached_writes })
    }

    async fn examine_abandoned(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Result<Ending, LogError> {
        self.take_over_abandoned(segment, record).await
    }

    async fn trim(&self, placement: &[Location], length: u32) {
        for Replica { node, file } in Replica::all(placement) {
            let nodes = self.nodes.clone();
            // Only space depends on it, so nobody waits for a slow node.
            self.nodes
                .runtime
                .spawn(async move { nodes.call::<()>(node, Request::Trim { file, length }).await });
        }
    }

    async fn remove(&self, location: Location) -> Result<(), LogError> {
        for Replica { node, file } in Replica::all(&[location]) {
            self.nodes.call::<()>(node, Request::Remove { file }).await?;
        }
        Ok(())
    }

    async fn list(&self) -> Result<Inventory, LogError> {
        let nodes = self.nodes.all();
        let list = |node: &NodeId| self.nodes.call::<Vec<FileId>>(*node, Request::List);
        let answers = join_all(Vec::from_iter(nodes.keys().map(list))).await;
        let mut inventory = Inventory::default();
        for ((node, Known { record, .. }), answer) in nodes.into_iter().zip(answers) {
            match answer {
                Ok(files) => inventory
                    .files
                    .extend(files.into_iter().map(|file| Replica { node, file }.location())),
                Err(_) if record.is_draining => {}
                Err(_) => inventory.silent_nodes.push(format!("{node} at {}", record.address)),
            }
        }
        Ok(inventory)
    }

    /// What the fullest of the three emptiest zones has: a full zone is an error, not a lost copy.
    fn space(&self, zones: &ZoneSet) -> Result<Space, LogError> {
        let allowed = self.room_by_zone().into_iter().filter(|(zone, _)| zones.allows(zone));
        let mut rooms = Vec::from_iter(allowed.map(|(_, room)| room.unwrap_or(u64::MAX)));
        rooms.sort_unstable();
        let available_bytes = rooms.into_iter().nth_back(COPIES - 1).unwrap_or(u64::MAX);
        Ok(Space { total_bytes: u64::MAX, available_bytes })
    }

    fn check_reachable(&self, zones: &ZoneSet) -> Result<(), LogError> {
        let up = self.nodes.all().into_values().filter(|known| known.is_up);
        let answering = up.map(|known| known.record.zone).filter(|zone| zones.allows(zone));
        if BTreeSet::from_iter(answering).len() < QUORUM {
            return Err(too_few(zones));
        }
        Ok(())
    }

    fn incarnation(&self) -> u128 {
        self.incarnation
    }

    fn can_improve(&self, record: &SegmentRecord) -> bool {
        self.plan_repair(record).is_some()
    }

    async fn improve(&self, record: &SegmentRecord, bytes: u32) -> Result<Vec<Location>, LogError> {
        self.repair(record, bytes).await
    }
}
