use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_catalog::Catalog;
use coppice_engine::{
    Attachment, ClusterParts, Engine, FrontEnds, HostId, Parts, Storage, VolumeName,
};
use futures::future::AbortHandle;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::network::{Listener, Port};
use super::remote::RemoteStore;
use super::{Cluster, Machine, Process};
use crate::world::{SimulatedDisk, SimulatedKeys, SimulatedStore};

/// One life of a host.
#[derive(Clone)]
pub struct Host {
    pub index: usize,
    pub process: Process,
    pub engine: Engine,
    /// Stops the client of each attachment.
    clients: Arc<Mutex<BTreeMap<u64, AbortHandle>>>,
}

/// What outlasts a host's process, until it is wiped.
#[derive(Clone)]
pub(super) struct Directory {
    id: HostId,
    cache: SimulatedDisk,
    counts: SimulatedStore,
}

impl Host {
    pub fn serve(&self, attachment: &Attachment, client: AbortHandle) {
        self.clients.lock().insert(attachment.id, client);
    }

    pub fn stop_client(&self, attachment: &Attachment) {
        if attachment.host == self.engine.host_id() {
            self.clients.lock().remove(&attachment.id).inspect(|client| client.abort());
        }
    }
}

/// Does not keep the engine alive, which holds it.
struct WeakHost(std::sync::Weak<Host>);

#[async_trait]
impl FrontEnds for WeakHost {
    async fn detach(&self, attachment: &Attachment) -> Result<(), String> {
        let host = self.0.upgrade().ok_or("the host has stopped")?;
        host.stop_client(attachment);
        host.engine.detach(attachment).await.map_err(|error| error.to_string())
    }

    async fn quiesce(&self, _: &VolumeName) {}

    fn failures(&self) -> BTreeMap<u64, String> {
        BTreeMap::new()
    }
}

#[expect(clippy::expect_used, reason = "a failure of the simulation is a panic")]
impl Cluster {
    /// Its latest life, which may have ended.
    pub fn host(&self, index: usize) -> Host {
        Host::clone(&self.hosts.borrow()[&index])
    }

    pub fn host_count(&self) -> usize {
        self.layout.host_count
    }

    /// They are kept apart from its directory.
    pub fn keys(&self, index: usize) -> SimulatedKeys {
        self.keys.borrow_mut().entry(index).or_default().clone()
    }

    pub fn damage_cache(&self, index: usize) {
        self.directories.borrow().get(&index).inspect(|directory| directory.cache.decay());
    }

    /// It comes back as another host.
    pub fn wipe_host(&self, index: usize) {
        self.host(index).process.crash();
        self.directories.borrow_mut().remove(&index);
    }

    async fn directory(&self, index: usize) -> Directory {
        if !self.directories.borrow().contains_key(&index) {
            let id = HostId(self.catalog_rows().new_id().await.expect("rows never fail"));
            let counts = SimulatedStore::new(self.own_weather(), "counts");
            let directory = Directory { id, cache: SimulatedDisk::new(self.own_weather()), counts };
            self.directories.borrow_mut().insert(index, directory);
        }
        self.directories.borrow()[&index].clone()
    }

    /// Tries until the catalog can be reached.
    pub async fn start_host(&self, index: usize) -> Host {
        let Directory { id, cache, counts } = self.directory(index).await;
        let (machine, address) = (Machine::Host(index), format!("host-{index}"));
        let port = Port { network: self.network.clone(), machine };
        let remote = |store: &SimulatedStore| {
            Catalog::new(Arc::new(RemoteStore { port: port.clone(), store: store.clone() }))
        };
        loop {
            let process = Process::start();
            let cluster = ClusterParts {
                network: Arc::new(port.clone()),
                presence: remote(&self.presence),
                host: id,
                address: address.clone(),
            };
            let parts = Parts {
                runtime: process.runtime(self.weather.dice().seed()),
                storage: Storage::Cluster(cluster),
                cold: self.cold.clone().map(|cold| Arc::new(cold) as _),
                cache: Some(Arc::new(cache.clone())),
                catalog: remote(&self.catalog),
                counts: Catalog::new(Arc::new(counts.clone())),
                key_source: Arc::new(self.keys(index)),
                limits: self.layout.limits.clone(),
            };
            match process.run(Engine::open(parts)).await.expect("nobody can crash it yet") {
                Ok(engine) => {
                    self.weather.note(format_args!("{machine:?} starts as host {id}"));
                    let host = Arc::new(Host { index, process, engine, clients: Arc::default() });
                    host.engine.set_front_ends(Arc::new(WeakHost(Arc::downgrade(&host))));
                    let (process, service) = (host.process.clone(), Arc::new(host.engine.clone()));
                    self.network.listen(address, Listener { machine, process, service });
                    self.hosts.borrow_mut().insert(index, host);
                    return self.host(index);
                }
                Err(error) => self.weather.note(format_args!("{machine:?} cannot start: {error}")),
            }
            process.crash();
            sleep(Duration::from_millis(300)).await;
        }
    }
}
