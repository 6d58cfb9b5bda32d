//! Keeping sealed segments in three zones, and emptying nodes that are to leave.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coppice_log::{Location, LogError, NodeId, SegmentRecord, ZoneSet};
use futures::future::join_all;

use super::Zones;
use crate::nodes::{Known, unavailable};
use crate::reader::Replica;
use crate::registry::{NODES, NodeRecord};
use crate::{COPIES, NodeStatus, RegistryError};

/// A node that restarts is back sooner than its replicas could be copied.
const ABSENCE_MAX: Duration = Duration::from_secs(20);
/// Keeps a transaction within what any store accepts.
const WITNESSES_MAX: usize = 64;

pub(super) struct Repair {
    sources: Vec<Replica>,
    target: NodeId,
    /// The replicas that stay beside the new one.
    kept: Vec<Replica>,
}

fn is_to_stay(known: &Known) -> bool {
    !known.record.is_draining && (known.is_up || known.last_reply.elapsed() < ABSENCE_MAX)
}

impl Zones {
    pub(super) fn plan_repair(&self, record: &SegmentRecord) -> Option<Repair> {
        let replicas = Replica::all(&record.placement).into_iter();
        let known = replicas.filter_map(|replica| Some((replica, self.nodes.get(replica.node)?)));
        let (staying, mut leaving): (Vec<_>, Vec<_>) =
            known.partition(|(_, known)| is_to_stay(known));
        let mut zones: BTreeSet<String> =
            staying.iter().map(|(_, known)| known.record.zone.clone()).collect();
        if zones.len() >= COPIES {
            return None;
        }
        let (target, zone) = self.nodes.candidates(&record.zones, &zones).into_iter().next()?;
        // A replica that moves is copied from itself, so that damage elsewhere does not multiply.
        let sources = leaving.iter().chain(&staying).filter(|(_, known)| known.is_up);
        let sources: Vec<Replica> = sources.map(|(replica, _)| *replica).collect();
        zones.insert(zone);
        leaving.sort_by_key(|(_, known)| !known.is_up);
        leaving
            .retain(|(_, known)| zones.len() < COPIES && zones.insert(known.record.zone.clone()));
        let kept = staying.into_iter().chain(leaving).map(|(replica, _)| replica).collect();
        (!sources.is_empty()).then_some(Repair { sources, target, kept })
    }

    pub(super) async fn repair(
        &self,
        record: &SegmentRecord,
        bytes: u32,
    ) -> Result<Vec<Location>, LogError> {
        // A node that this host has not heard of yet must not be taken for one that is gone.
        self.nodes.refresh().await?;
        let plan =
            self.plan_repair(record).ok_or_else(|| unavailable("no node can take a replica"))?;
        let new = self.copy(&[(0..bytes, plan.sources)], plan.target).await?;
        Ok(plan.kept.into_iter().chain([new]).map(Replica::location).collect())
    }

    /// Whether a segment on nodes has fewer than three replicas that can be read now.
    pub fn is_short(&self, record: &SegmentRecord) -> bool {
        let replicas = Replica::all(&record.placement);
        let is_in_use = !replicas.is_empty() && record.stored_bytes() != Some(0);
        is_in_use
            && replicas.iter().filter(|replica| self.nodes.is_up(replica.node)).count() < COPIES
    }

    pub async fn status(&self, segments: &[SegmentRecord]) -> Result<Vec<NodeStatus>, LogError> {
        self.nodes.refresh().await?;
        let status = |(id, Known { record, is_up, available_bytes, .. }): (NodeId, Known)| {
            let NodeRecord { zone, address, is_draining } = record;
            (
                id,
                NodeStatus {
                    id: id.0,
                    zone,
                    address,
                    is_up,
                    is_draining,
                    available_bytes,
                    replicas: 0,
                    replica_bytes: 0,
                },
            )
        };
        let mut nodes: BTreeMap<NodeId, NodeStatus> =
            self.nodes.all().into_iter().map(status).collect();
        for record in segments {
            for replica in Replica::all(&record.placement) {
                if let Some(node) = nodes.get_mut(&replica.node) {
                    node.replicas += 1;
                    node.replica_bytes += record.stored_bytes().unwrap_or(0);
                }
            }
        }
        Ok(nodes.into_values().collect())
    }

    /// Starts or stops the emptying of the node that has this id or address. Each of the `held`
    /// sets must keep three zones.
    pub async fn set_draining(
        &self,
        node: &str,
        is_draining: bool,
        held: &BTreeSet<ZoneSet>,
    ) -> Result<(), RegistryError> {
        let catalog = &self.nodes.catalog;
        loop {
            self.nodes.refresh().await?;
            let nodes = catalog.list(&NODES).await?;
            let named =
                nodes.iter().find(|(id, record)| id.to_string() == node || record.address == node);
            let (id, old) = named.ok_or_else(|| RegistryError::NoSuchNode(node.to_owned()))?;
            // A node that is down may be gone for good, and may have gone only just now.
            join_all(Vec::from_iter(nodes.iter().map(|(id, _)| self.nodes.ping(*id)))).await;
            let others = nodes.iter().filter(|(other, record)| {
                other != id && !record.is_draining && self.nodes.is_up(*other)
            });
            let witnesses = BTreeMap::from_iter(
                others.map(|(id, record)| (&record.zone, NODES.require(id, record))),
            );
            if is_draining && witnesses.len() < COPIES {
                return Err(RegistryError::LastOfZone);
            }
            let is_broken = |set: &&ZoneSet| {
                let left = witnesses.keys().filter(|zone| set.allows(zone)).count();
                is_draining && set.allows(&old.zone) && left < COPIES
            };
            if let Some(set) = held.iter().find(is_broken) {
                return Err(RegistryError::LastOfHeldZone(set.clone()));
            }
            let change = NODES.replace(id, old, &NodeRecord { is_draining, ..old.clone() });
            if catalog
                .commit(witnesses.into_values().take(WITNESSES_MAX).chain([change]).collect())
                .await?
            {
                return Ok(self.nodes.refresh().await?);
            }
        }
    }

    /// Forgets the nodes that were drained, hold nothing and have been stopped.
    pub async fn forget_drained(&self, segments: &[SegmentRecord]) -> Result<(), LogError> {
        for (id, known) in self.nodes.all() {
            let holds = |record: &SegmentRecord| {
                Replica::all(&record.placement).iter().any(|replica| replica.node == id)
            };
            let has_left = known.record.is_draining && known.last_reply.elapsed() >= ABSENCE_MAX;
            if has_left && !segments.iter().any(holds) {
                self.nodes.catalog.commit(NODES.remove(&id, &known.record)).await?;
            }
        }
        Ok(())
    }
}
