//! What a host does beyond embedded mode: being seen, asking other hosts, and keeping three copies.

mod peers;
mod presence;
mod status;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use coppice_catalog::Catalog;
use coppice_log::{LogError, SEGMENTS, Segments};
use coppice_network::Network;
use coppice_replica::Zones;
use coppice_runtime::Runtime;
use coppice_volume::{Hosts, Volumes};
use futures::StreamExt;
use tokio::time::{sleep, timeout};

use crate::{ClusterParts, Error, HostId, Limits};
pub use peers::FrontEnds;
pub(crate) use peers::Request;
use peers::Tickets;
use presence::Presence;
pub use status::{HostStatus, Status};

const CLAIMS_INTERVAL: Duration = Duration::from_secs(5);
const REPAIR_INTERVAL: Duration = Duration::from_secs(2);
const REPAIRS_AT_ONCE: usize = 2;

pub(crate) struct Cluster {
    pub zones: Arc<Zones>,
    pub presence: Arc<Presence>,
    network: Arc<dyn Network>,
    tickets: Tickets,
    front_ends: OnceLock<Arc<dyn FrontEnds>>,
}

impl Cluster {
    pub async fn join(
        parts: ClusterParts,
        runtime: &Runtime,
        catalog: &Catalog,
        limits: &Limits,
    ) -> Result<Self, Error> {
        let ClusterParts { network, presence, host, address } = parts;
        let zones =
            Zones::start(runtime.clone(), catalog.clone(), network.clone(), &limits.segments)
                .await?;
        let presence = Presence::enter(presence, runtime.clone(), host, address).await?;
        let (zones, presence) = (Arc::new(zones), Arc::new(presence));
        Ok(Self {
            zones,
            presence,
            network,
            tickets: Tickets::default(),
            front_ends: OnceLock::new(),
        })
    }

    pub fn leader(&self) -> HostId {
        self.presence.leader()
    }

    pub async fn run(self: Arc<Self>, volumes: Volumes) {
        tokio::join!(biased; self.presence.run(), self.keep_verifying_claims(&volumes), self.keep_repairing(volumes.segments()));
    }

    /// A host that has lost a volume cannot write to it, but must stop serving old data too.
    async fn keep_verifying_claims(&self, volumes: &Volumes) {
        loop {
            _ = timeout(CLAIMS_INTERVAL, self.presence.may_have_been_missed()).await;
            // Without the catalog, attached volumes go on.
            _ = volumes.verify_claims().await;
        }
    }

    async fn keep_repairing(&self, segments: &Segments) {
        let mut was_failing = false;
        loop {
            sleep(REPAIR_INTERVAL).await;
            if self.presence.is_leader() {
                let failure = self.repair(segments).await.err();
                if let Some(error) = failure.as_ref().filter(|_| !was_failing) {
                    tracing::warn!(%error, "cannot bring every segment to three zones yet");
                }
                was_failing = failure.is_some();
            }
        }
    }

    /// Needs no counts, so that nothing else that is wrong can keep data at risk.
    async fn repair(&self, segments: &Segments) -> Result<(), LogError> {
        let (ids, records): (Vec<_>, Vec<_>) =
            segments.catalog().list(&SEGMENTS).await?.into_iter().unzip();
        let mut short = Vec::from_iter(
            ids.into_iter().zip(&records).filter(|(_, record)| segments.needs_repair(record)),
        );
        short.sort_by_key(|(_, record)| record.placement.len());
        let repairs = Vec::from_iter(
            short.into_iter().map(|(segment, record)| segments.repair(segment, record)),
        );
        let outcomes: Vec<_> =
            futures::stream::iter(repairs).buffer_unordered(REPAIRS_AT_ONCE).collect().await;
        self.zones.forget_drained(&records).await?;
        outcomes.into_iter().collect()
    }
}
