//! All that surrounds the engine, and outlives its process.

mod climate;
pub mod cluster;
mod disk;
mod keys;
mod link;
mod store;
mod weather;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::Catalog;
use coppice_engine::{Engine, Error, Limits, Parts, Storage};
use coppice_runtime::Runtime;
use futures::future::{Either, select};
use tokio::time::Instant;

pub use climate::{Climate, Fault, Harm, Step};
use cluster::Process;
pub use disk::{Footprint, SimulatedDisk};
pub use keys::SimulatedKeys;
pub use link::{Reach, SimulatedLink};
pub use store::SimulatedStore;
pub use weather::{Pause, Weather};

/// In simulated time. A process that lives longer has hung.
const LIFE_MAX: Duration = Duration::from_secs(3 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// The disk's cache stays.
    Process,
    Power,
}

pub struct World {
    pub weather: Weather,
    pub disk: SimulatedDisk,
    pub catalog: SimulatedStore,
    pub counts: SimulatedStore,
    pub keys: SimulatedKeys,
    limits: Limits,
}

impl World {
    pub fn new(seed: u64, limits: Limits, climate: Climate) -> Self {
        let weather = Weather::new(seed, climate);
        Self {
            disk: SimulatedDisk::new(weather.clone()),
            catalog: SimulatedStore::new(weather.clone(), "catalog"),
            counts: SimulatedStore::new(weather.clone(), "counts"),
            keys: SimulatedKeys::default(),
            weather,
            limits,
        }
    }

    /// Runs one process on a paused clock, and ends all its tasks. `None` if it crashed first.
    pub fn live<T>(&self, process: impl Future<Output = T>) -> Option<T> {
        live(&self.weather, LIFE_MAX, process)
    }

    /// What happens between two lives.
    pub fn restart(&self, crash: Crash) {
        self.weather.end_life(crash);
        if crash == Crash::Power {
            self.disk.cut_power();
        }
    }

    pub async fn open_engine(&self) -> Result<Engine, Error> {
        self.open_engine_on(Runtime::seeded(self.weather.dice().seed())).await
    }

    /// An engine that can crash alone, while its mounts live on. It tries until it opens.
    pub async fn start_process(&self) -> (Process, Engine) {
        loop {
            let process = Process::start();
            let opening = self.open_engine_on(process.runtime(self.weather.dice().seed()));
            if let Some(Ok(engine)) = process.run(opening).await {
                return (process, engine);
            }
            self.crash_process(&process, Crash::Process);
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    }

    pub fn crash_process(&self, process: &Process, crash: Crash) {
        process.crash();
        self.disk.end_appends();
        self.restart(crash);
    }

    async fn open_engine_on(&self, runtime: Runtime) -> Result<Engine, Error> {
        Engine::open(Parts {
            runtime,
            storage: Storage::Local(Arc::new(self.disk.clone())),
            cold: None,
            cache: None,
            catalog: Catalog::new(Arc::new(self.catalog.clone())),
            counts: Catalog::new(Arc::new(self.counts.clone())),
            key_source: Arc::new(self.keys.clone()),
            limits: self.limits.clone(),
        })
        .await
    }

    /// Checks that no more is stored than an installation needs before its first volume.
    pub async fn assert_empty(&self) {
        assert_eq!(self.disk.footprint().files, 0, "files are left");
        let lasting = ["installation/", "next-id/", "sweeps/", "whole/", "scrubbed/"];
        let mut keys = [self.catalog.keys().await, self.counts.keys().await].concat();
        keys.retain(|key| !lasting.contains(&key.as_str()));
        assert!(keys.is_empty(), "rows are left: {keys:?}");
    }
}

#[expect(clippy::expect_used, reason = "a failure of the simulation is a panic")]
fn live<T>(weather: &Weather, life_max: Duration, process: impl Future<Output = T>) -> Option<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().expect("it needs no I/O");
    let outcome = runtime.block_on(async {
        weather.set_birth(Some(Instant::now()));
        let process = tokio::time::timeout(life_max, process);
        match select(pin!(weather.crashed()), pin!(process)).await {
            Either::Left(_) => None,
            Either::Right((outcome, _)) => Some(outcome.expect("the engine has hung")),
        }
    });
    weather.set_birth(None);
    outcome
}
