//! Which hosts are alive. Each changes its record all the time, and the others watch for that on
//! their own clocks, so no two clocks are ever compared.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use coppice_catalog::{Catalog, CatalogError, Table};
use coppice_runtime::Runtime;
use coppice_volume::Hosts;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::HostStatus;
use crate::HostId;

const HOSTS: Table<HostId, HostRecord> = Table::new("host");
const BEAT_INTERVAL: Duration = Duration::from_millis(400);
/// A host whose record stays the same for this long is gone.
const SILENCE_MAX: Duration = Duration::from_secs(3);
/// After a break this long in its own watch, a host cannot judge the others, and they may have judged it.
const GAP_MAX: Duration = Duration::from_secs(2);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct HostRecord {
    address: String,
    beat: [u8; 8],
}

pub(crate) struct Presence {
    store: Catalog,
    runtime: Runtime,
    me: HostId,
    address: String,
    view: Mutex<View>,
    gap: Notify,
}

struct View {
    hosts: BTreeMap<HostId, Sighting>,
    /// When the last look that succeeded began.
    looked_at: Instant,
}

struct Sighting {
    /// `None` if the host has left.
    record: Option<HostRecord>,
    unchanged_since: Instant,
}

impl View {
    fn absence(&self, host: HostId) -> Option<Duration> {
        let sighting = self.hosts.get(&host)?;
        let silence = self.looked_at.saturating_duration_since(sighting.unchanged_since);
        (sighting.record.is_none() || silence >= SILENCE_MAX).then_some(silence)
    }

    fn forget_one(&mut self) -> Option<HostId> {
        let host =
            self.hosts.keys().copied().find(|host| self.absence(*host) >= Some(FORGOTTEN_AFTER))?;
        self.hosts.remove(&host).map(|_| host)
    }

    fn alive(&self) -> impl Iterator<Item = HostId> {
        self.hosts.keys().copied().filter(|host| self.absence(*host).is_none())
    }
}

impl Presence {
    pub async fn enter(
        store: Catalog,
        runtime: Runtime,
        me: HostId,
        address: String,
    ) -> Result<Self, CatalogError> {
        let view = Mutex::new(View { hosts: BTreeMap::new(), looked_at: Instant::now() });
        let presence = Self { store, runtime, me, address, view, gap: Notify::new() };
        presence.beat().await?;
        Ok(presence)
    }

    pub async fn run(&self) {
        let mut last_beat = Instant::now();
        loop {
            sleep(BEAT_INTERVAL).await;
            if self.beat().await.is_ok()
                && std::mem::replace(&mut last_beat, Instant::now()).elapsed() >= GAP_MAX
            {
                self.gap.notify_one();
            }
        }
    }

    /// Lets the others take over at once. If it fails they find out a little later.
    pub async fn leave(&self) {
        _ = self.store.commit(HOSTS.delete(&self.me)).await;
    }

    /// Returns after a time in which the others may have taken this host for gone.
    pub async fn may_have_been_missed(&self) {
        self.gap.notified().await;
    }

    async fn beat(&self) -> Result<(), CatalogError> {
        let record =
            HostRecord { address: self.address.clone(), beat: self.runtime.random_bytes() };
        let forget = self.view.lock().forget_one().map(|host| HOSTS.delete(&host));
        self.store.commit(HOSTS.put(&self.me, &record).and(forget.unwrap_or_default())).await?;
        self.look().await
    }

    async fn look(&self) -> Result<(), CatalogError> {
        let began = Instant::now();
        let mut records = BTreeMap::from_iter(self.store.list(&HOSTS).await?);
        let (mut view, now) = (self.view.lock(), Instant::now());
        if began < view.looked_at {
            return Ok(());
        }
        let had_gap = now - view.looked_at >= GAP_MAX;
        for (host, sighting) in &mut view.hosts {
            let record = records.remove(host);
            if had_gap || record != sighting.record {
                *sighting = Sighting { record, unchanged_since: now };
            }
        }
        let sight =
            |(host, record)| (host, Sighting { record: Some(record), unchanged_since: now });
        view.hosts.extend(records.into_iter().map(sight));
        view.looked_at = began;
        Ok(())
    }

    /// Whether the catalog has answered lately.
    pub fn is_in_touch(&self) -> bool {
        self.view.lock().looked_at.elapsed() < SILENCE_MAX
    }

    /// The oldest host that is alive.
    pub fn leader(&self) -> HostId {
        self.view.lock().alive().next().map_or(self.me, |oldest| oldest.min(self.me))
    }

    pub fn others(&self) -> Vec<HostId> {
        self.view.lock().alive().filter(|host| *host != self.me).collect()
    }

    /// Unless it is gone.
    pub fn address_of(&self, host: HostId) -> Option<String> {
        let view = self.view.lock();
        let record =
            view.hosts.get(&host)?.record.as_ref().filter(|_| view.absence(host).is_none());
        Some(record?.address.clone())
    }

    pub async fn status(&self) -> Result<Vec<HostStatus>, CatalogError> {
        self.look().await?;
        let leader = self.leader();
        let view = self.view.lock();
        let status = |(&id, sighting): (&HostId, &Sighting)| {
            let address = sighting.record.as_ref()?.address.clone();
            Some(HostStatus {
                id,
                address,
                is_up: view.absence(id).is_none(),
                is_leader: id == leader,
            })
        };
        Ok(view.hosts.iter().filter_map(status).collect())
    }
}

#[async_trait]
impl Hosts for Presence {
    fn me(&self) -> HostId {
        self.me
    }

    fn is_leader(&self) -> bool {
        self.leader() == self.me
    }

    async fn absence(&self, host: HostId) -> Result<Option<Duration>, CatalogError> {
        if self.address_of(host).is_some() {
            return Ok(None);
        }
        // It may have only just started, or come back.
        self.look().await?;
        let mut view = self.view.lock();
        view.hosts
            .entry(host)
            .or_insert(Sighting { record: None, unchanged_since: Instant::now() });
        Ok(view.absence(host))
    }
}
