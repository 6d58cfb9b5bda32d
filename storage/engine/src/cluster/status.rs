use coppice_log::{SEGMENTS, SegmentRecord, Tier};
pub use coppice_types::{HostStatus, Status};

use crate::{Engine, Error, HostId};

impl Engine {
    pub fn host_id(&self) -> HostId {
        self.0.volumes.hosts().me()
    }

    /// The addresses of those that are alive.
    pub fn other_hosts(&self) -> Vec<String> {
        let Some(cluster) = &self.0.cluster else { return Vec::new() };
        cluster
            .presence
            .others()
            .into_iter()
            .filter_map(|host| cluster.presence.address_of(host))
            .collect()
    }

    pub fn is_leader(&self) -> bool {
        self.0.volumes.hosts().is_leader()
    }

    pub async fn status(&self) -> Result<Status, Error> {
        let records: Vec<SegmentRecord> =
            self.catalog().list(&SEGMENTS).await?.into_iter().map(|(_, record)| record).collect();
        let bytes_in = |tier| {
            let there = records.iter().filter(|record| Tier::of(&record.placement) == tier);
            there.filter_map(SegmentRecord::stored_bytes).sum()
        };
        let (hot_bytes, cold_bytes) = (bytes_in(Tier::Hot), bytes_in(Tier::Cold));
        let mut status =
            Status { segments: records.len() as u64, hot_bytes, cold_bytes, ..Status::default() };
        if let Some(cluster) = &self.0.cluster {
            status.hosts = cluster.presence.status().await?;
            status.nodes = cluster.zones.status(&records).await?;
            status.short_segments =
                records.iter().filter(|record| cluster.zones.is_short(record)).count() as u64;
        }
        Ok(status)
    }

    /// Starts or stops moving every replica off the node that has this id or address.
    pub async fn set_draining(&self, node: &str, is_draining: bool) -> Result<(), Error> {
        let cluster = self.0.cluster.as_ref().ok_or(Error::NotACluster)?;
        Ok(cluster.zones.set_draining(node, is_draining, &self.held_sets().await?).await?)
    }
}
