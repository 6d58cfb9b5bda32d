//! One seed of a cluster: storms of faults while clients work, and an audit after each.

mod audit;
mod commands;
mod plan;
mod session;
mod storm;
mod volume;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use coppice_engine::{Error, ErrorKind};
use futures::future::{join, join_all};
use tokio::time::sleep;

use crate::Dice;
use crate::model::{Model, Moment};
use crate::world::cluster::{Cluster, Host, Machine};
pub(crate) use plan::{layout, traffic};

struct Trial<'a> {
    cluster: &'a Cluster,
    dice: &'a Dice,
    /// Only for its clock and serials.
    model: RefCell<Model>,
    is_calm: Cell<bool>,
    /// Whether a disk has reported errors, which clients may then see.
    has_disk_errors: Cell<bool>,
    /// The host that faults favour.
    last_writer: Cell<usize>,
    /// The machines that a fault has to itself.
    afflicted: RefCell<BTreeSet<Machine>>,
}

pub(crate) fn run(cluster: &Cluster, dice: &Dice) {
    let trial = Trial {
        cluster,
        dice,
        model: RefCell::default(),
        is_calm: true.into(),
        has_disk_errors: false.into(),
        last_writer: 0.into(),
        afflicted: RefCell::default(),
    };
    cluster.live(Box::pin(async {
        let mut volumes = Vec::new();
        for _ in 0..dice.one_of([1, 2, 2, 3]) {
            volumes.push(trial.create().await);
        }
        for _ in 0..dice.one_of([1, 1, 1, 2]) {
            trial.is_calm.set(false);
            let clients = join_all(volumes.iter_mut().map(|volume| trial.drive(volume)));
            join(trial.storm(), clients).await;
            join_all(volumes.iter_mut().map(|volume| trial.audit_service(volume))).await;
            trial.audit_repair().await;
        }
        trial.audit_end(&volumes).await;
    }));
}

impl Trial<'_> {
    fn tick(&self) -> Moment {
        self.model.borrow_mut().tick()
    }

    fn serial(&self) -> u32 {
        self.model.borrow_mut().serial()
    }

    fn count(&self, group: &'static str, name: &'static str) {
        self.cluster.weather.count(group, name);
    }

    fn note(&self, what: std::fmt::Arguments<'_>) {
        self.cluster.weather.note(what);
    }

    async fn pause(&self, millis_max: u64) {
        sleep(Duration::from_millis(self.dice.within(1..=millis_max))).await;
    }

    /// One that runs, if there is one.
    fn some_host(&self) -> Host {
        let hosts = (0..self.cluster.host_count()).map(|index| self.cluster.host(index));
        let running = self.dice.pick(hosts.filter(|host| host.process.is_running()));
        running.unwrap_or_else(|| self.cluster.host(0))
    }

    /// Runs a command about things that exist, under names that are new. `None` if it fails.
    async fn command<T>(
        &self,
        what: &'static str,
        host: &Host,
        command: impl Future<Output = Result<T, Error>>,
    ) -> Option<T> {
        self.note(format_args!("Host({}) is to {what}", host.index));
        match host.process.run(Box::pin(command)).await? {
            Ok(done) => {
                self.count("operations", what);
                Some(done)
            }
            Err(error) => {
                self.note(format_args!("Host({}) fails to {what}: {error}", host.index));
                let is_excused = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::InUse);
                assert!(is_excused, "{what} failed: {error}");
                self.count("failed operations", what);
                None
            }
        }
    }
}
