//! A host's view of the nodes: who they are, who answers, and where new replicas should go.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use coppice_catalog::{Catalog, CatalogError};
use coppice_log::{LogError, NodeId, ZoneSet};
use coppice_network::{Message, Network, Role};
use coppice_runtime::Runtime;
pub use coppice_types::NodeStatus;
use futures::future::join_all;
use parking_lot::{Mutex, RwLock};
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex as AsyncMutex, Notify};
use tokio::time::{Instant, sleep, timeout};

use crate::protocol::{Envelope, Refusal, Request};
use crate::registry::{NODES, NodeRecord};

const PING_INTERVAL: Duration = Duration::from_millis(200);
/// A node that answers nothing for this long is down.
const SILENCE_MAX: Duration = Duration::from_secs(1);
/// For a node that answers pings while its disk hangs.
const CALL_TIME_MAX: Duration = Duration::from_secs(10);
const REGISTRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Known {
    pub record: NodeRecord,
    pub is_up: bool,
    /// Or when this host first knew of it.
    pub last_reply: Instant,
    pub available_bytes: Option<u64>,
    pub latency: Duration,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CallError {
    /// The request may or may not have been carried out.
    #[error("node {0} does not answer")]
    Unreachable(NodeId),
    #[error("node {0} refused: {1}")]
    Refused(NodeId, Refusal),
}

impl From<CallError> for io::Error {
    fn from(error: CallError) -> Self {
        let kind = match &error {
            CallError::Unreachable(_) => io::ErrorKind::NotConnected,
            CallError::Refused(_, Refusal::NoSpace) => io::ErrorKind::StorageFull,
            CallError::Refused(..) => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl From<CallError> for LogError {
    fn from(error: CallError) -> Self {
        io::Error::from(error).into()
    }
}

pub(crate) fn unavailable(why: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, why)
}

pub(crate) struct Nodes {
    pub runtime: Runtime,
    pub catalog: Catalog,
    network: Arc<dyn Network>,
    known: RwLock<BTreeMap<NodeId, Known>>,
    /// A node has gone down or been forgotten. Unlike a watch channel, it wakes in a fixed order.
    loss: Notify,
    /// Keeps an older reading of the registry from following a newer.
    refreshing: AsyncMutex<()>,
    /// Those that the registry was found not to list.
    gone: Mutex<BTreeSet<NodeId>>,
    /// A node with less room than this gets no new replica.
    room_bytes_min: u64,
}

impl Nodes {
    pub async fn start(
        runtime: Runtime,
        catalog: Catalog,
        network: Arc<dyn Network>,
        room_bytes_min: u64,
    ) -> Result<Arc<Self>, CatalogError> {
        let nodes = Arc::new(Self {
            runtime,
            catalog,
            network,
            known: RwLock::default(),
            loss: Notify::new(),
            refreshing: AsyncMutex::default(),
            gone: Mutex::default(),
            room_bytes_min,
        });
        nodes.refresh().await?;
        let weak = Arc::downgrade(&nodes);
        nodes.runtime.spawn(async move {
            while let Some(nodes) = sleep_then_upgrade(&weak, REGISTRY_INTERVAL).await {
                // Without the catalog the nodes that are known go on serving.
                _ = nodes.refresh().await;
            }
        });
        Ok(nodes)
    }

    /// Reads the registry, and tries each node that is new.
    pub async fn refresh(self: &Arc<Self>) -> Result<(), CatalogError> {
        let refreshing = self.refreshing.lock().await;
        let registered = BTreeMap::from_iter(self.catalog.list(&NODES).await?);
        let mut new = Vec::new();
        self.change(|known| {
            let count = known.len();
            known.retain(|id, _| registered.contains_key(id));
            let has_forgotten = known.len() < count;
            for (id, record) in registered {
                let blank = || {
                    new.push(id);
                    let (last_reply, latency) = (Instant::now(), Duration::ZERO);
                    Known {
                        record: record.clone(),
                        is_up: false,
                        last_reply,
                        available_bytes: None,
                        latency,
                    }
                };
                known.entry(id).or_insert_with(blank).record = record.clone();
            }
            has_forgotten
        });
        drop(refreshing);
        for &node in &new {
            let weak = Arc::downgrade(self);
            self.runtime.spawn(async move {
                while let Some(nodes) = sleep_then_upgrade(&weak, PING_INTERVAL).await {
                    if !nodes.ping(node).await {
                        return;
                    }
                }
            });
        }
        join_all(new.into_iter().map(|node| self.ping(node))).await;
        Ok(())
    }

    /// Returns whether the node is still registered.
    pub async fn ping(&self, node: NodeId) -> bool {
        let Some(Known { record, .. }) = self.get(node) else { return false };
        let began = Instant::now();
        match timeout(
            SILENCE_MAX,
            self.exchange(node, &record.address, Request::Status, Vec::new()),
        )
        .await
        {
            Ok(Ok((available_bytes, _))) => self.update(node, |known| {
                known.latency = (known.latency * 3 + began.elapsed()) / 4;
                (known.is_up, known.available_bytes) = (true, Some(available_bytes));
            }),
            Ok(Err(_)) => self.update(node, |known| known.is_up = false),
            Err(_) => self.update(node, |known| known.is_up &= known.last_reply > began),
        }
        true
    }

    /// `change` returns whether a node is lost.
    fn change(&self, change: impl FnOnce(&mut BTreeMap<NodeId, Known>) -> bool) {
        let is_loss = change(&mut self.known.write());
        if is_loss {
            self.loss.notify_waiters();
        }
    }

    async fn until_down(&self, node: NodeId) {
        loop {
            let loss = self.loss.notified();
            if !self.is_up(node) {
                return;
            }
            loss.await;
        }
    }

    pub fn update(&self, node: NodeId, change: impl FnOnce(&mut Known)) {
        self.change(|known| {
            let Some(known) = known.get_mut(&node) else { return false };
            let was_up = known.is_up;
            change(known);
            let has_gone_down = was_up && !known.is_up;
            if has_gone_down {
                tracing::warn!(node = node.0, address = known.record.address, "a node is down");
            }
            has_gone_down
        });
    }

    pub fn get(&self, node: NodeId) -> Option<Known> {
        self.known.read().get(&node).cloned()
    }

    pub fn all(&self) -> BTreeMap<NodeId, Known> {
        self.known.read().clone()
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        self.known.read().get(&node).is_some_and(|known| known.is_up)
    }

    /// Whether it is up, and is to keep what it has.
    pub fn is_serving(&self, node: NodeId) -> bool {
        self.known.read().get(&node).is_some_and(|known| known.is_up && !known.record.is_draining)
    }

    /// A placement may name a node that registered since this host last looked.
    async fn address_of(self: &Arc<Self>, node: NodeId) -> Result<String, CallError> {
        let address = || self.known.read().get(&node).map(|known| known.record.address.clone());
        if address().is_none() && !self.gone.lock().contains(&node) {
            Box::pin(self.refresh()).await.map_err(|_| CallError::Unreachable(node))?;
        }
        address().ok_or_else(|| {
            self.gone.lock().insert(node);
            CallError::Refused(node, Refusal::WrongNode)
        })
    }

    /// Fails at once if the node is down, and as soon as it is found to be. Needs tokio's timers.
    pub async fn call_with_body<T: DeserializeOwned>(
        self: &Arc<Self>,
        node: NodeId,
        request: Request,
        body: Vec<Bytes>,
    ) -> Result<(T, Vec<Bytes>), CallError> {
        let address = self.address_of(node).await?;
        tokio::select! {
            biased;
            () = self.until_down(node) => {}
            outcome = self.exchange(node, &address, request, body) => return outcome,
            () = sleep(CALL_TIME_MAX) => {}
        }
        Err(CallError::Unreachable(node))
    }

    pub async fn call<T: DeserializeOwned>(
        self: &Arc<Self>,
        node: NodeId,
        request: Request,
    ) -> Result<T, CallError> {
        Ok(self.call_with_body(node, request, Vec::new()).await?.0)
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        node: NodeId,
        address: &str,
        request: Request,
        body: Vec<Bytes>,
    ) -> Result<(T, Vec<Bytes>), CallError> {
        let head = postcard::to_stdvec(&Envelope { node, request }).unwrap_or_default();
        let reply = self.network.call(Role::Node, address, Message { head, body }).await;
        let reply =
            reply.inspect_err(|error| tracing::debug!(node = node.0, %error, "a call failed"));
        let parsed = reply
            .ok()
            .and_then(|Message { head, body }| Some((postcard::from_bytes(&head).ok()?, body)));
        let answered =
            |(outcome, _): &(Result<T, Refusal>, _)| !matches!(outcome, Err(Refusal::WrongNode));
        let Some((outcome, body)) = parsed.filter(answered) else {
            self.update(node, |known| known.is_up = false);
            return Err(CallError::Unreachable(node));
        };
        self.update(node, |known| known.last_reply = Instant::now());
        outcome.map(|value| (value, body)).map_err(|refusal| CallError::Refused(node, refusal))
    }

    /// One node that can take a replica in each of the `allowed` zones outside `taken`, favouring
    /// free space. Every replica goes to a node from here.
    pub fn candidates(&self, allowed: &ZoneSet, taken: &BTreeSet<String>) -> Vec<(NodeId, String)> {
        let mut ranked = Vec::new();
        for (id, Known { record, is_up, available_bytes, .. }) in self.known.read().iter() {
            let room_bytes = available_bytes.unwrap_or(0);
            if *is_up
                && !record.is_draining
                && room_bytes >= self.room_bytes_min
                && allowed.allows(&record.zone)
                && !taken.contains(&record.zone)
            {
                // The chance of coming first is in proportion to the room.
                let draw = f64::from(u32::from_le_bytes(self.runtime.random_bytes()))
                    / f64::from(u32::MAX);
                ranked.push((-draw.ln() / room_bytes as f64, *id, record.zone.clone()));
            }
        }
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut seen = BTreeSet::new();
        ranked
            .into_iter()
            .filter(|(_, _, zone)| seen.insert(zone.clone()))
            .map(|(_, id, zone)| (id, zone))
            .collect()
    }
}

async fn sleep_then_upgrade(nodes: &Weak<Nodes>, pause: Duration) -> Option<Arc<Nodes>> {
    sleep(pause).await;
    nodes.upgrade()
}
