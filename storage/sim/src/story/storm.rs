//! The faults of hosts, links and mounts. Each ends by itself.

use std::time::Duration;

use coppice_engine::Engine;
use futures::future::join;
use tokio::time::sleep;

use super::Story;
use crate::world::cluster::{Cluster, Machine, Process, Traffic};
use crate::world::{Crash, Fault, World};

#[derive(Clone, Copy)]
pub(crate) enum Stage<'a> {
    Embedded(&'a World),
    Cluster(&'a Cluster),
}

impl Stage<'_> {
    pub(super) async fn hosts(self) -> Vec<(Process, Engine)> {
        match self {
            Self::Embedded(world) => vec![world.start_process().await],
            Self::Cluster(cluster) => {
                let hosts = (0..cluster.host_count()).map(|index| cluster.host(index));
                hosts.map(|host| (host.process, host.engine)).collect()
            }
        }
    }
}

impl Story<'_> {
    pub(super) async fn storm(&self) {
        let (dice, weather) = (self.dice, &self.reach.weather);
        let mut traffic =
            Traffic { latency_ms: dice.one_of([0, 1]), ..crate::trial::traffic(dice) };
        if self.is_rough {
            let mut faults = crate::plan::climate(dice).faults_one_in;
            faults.retain(|fault, _| match self.stage {
                Stage::Embedded(_) => !fault.is_damage(),
                Stage::Cluster(_) => {
                    matches!(fault, Fault::CommitRefused | Fault::CommitUnanswered)
                }
            });
            weather.climate(|climate| climate.faults_one_in = faults);
        } else {
            (traffic.late_one_in, traffic.lost_one_in) = (0, dice.one_of([0, 40]));
        }
        *self.reach.traffic.lock() = traffic;
        if let Stage::Cluster(cluster) = self.stage {
            let calm = Traffic { lost_one_in: 0, always_resets: true, ..traffic };
            cluster.network.set_traffic(if self.is_rough { traffic } else { calm });
        }
        let lane = async |strikes_hosts: bool| {
            for _ in 0..dice.within(1..=3) {
                // Counted in steps, so that faults fall into the middle of operations.
                for _ in 0..dice.within(1..20) {
                    self.stepped.notified().await;
                }
                self.pause(4).await;
                if strikes_hosts { self.strike_host().await } else { self.strike_mount().await }
            }
        };
        join(lane(true), lane(false)).await;
        *self.reach.traffic.lock() = Traffic::default();
        if let Stage::Cluster(cluster) = self.stage {
            cluster.network.set_traffic(Traffic { always_resets: true, ..Traffic::default() });
        }
        weather.calm();
        self.is_calm.set(true);
    }

    /// Only in a rough seed does it outlast a lease.
    async fn spell(&self) {
        let longest = if self.is_rough { self.dice.one_of([100, 6000, 25_000]) } else { 5000 };
        sleep(Duration::from_millis(self.dice.within(longest / 4..longest))).await;
    }

    async fn freeze(&self, process: &Process, name: &'static str) {
        self.count("faults", name);
        process.set_frozen(true);
        self.spell().await;
        process.set_frozen(false);
    }

    async fn strike_mount(&self) {
        let Some(mount) = self.dice.pick(self.mounts()) else { return };
        self.note(format_args!("mount {} is struck", mount.serial));
        match self.dice.within(0..3) {
            0 => self.freeze(&mount.process, "frozen mount").await,
            1 => {
                self.count("faults", "mount cut off");
                *mount.link.is_cut.lock() = true;
                self.spell().await;
                *mount.link.is_cut.lock() = false;
            }
            _ => {
                self.count("faults", "killed mount");
                mount.process.crash();
            }
        }
    }

    async fn strike_host(&self) {
        let index = self.dice.within(0..self.reach.hosts.lock().len());
        let process = self.reach.hosts.lock()[index].0.clone();
        self.note(format_args!("host {index} is struck"));
        match (self.stage, self.dice.within(0..6)) {
            (_, 0) => self.freeze(&process, "frozen host").await,
            (Stage::Embedded(world), kind) => {
                world.crash_process(&process, if kind < 3 { Crash::Process } else { Crash::Power });
                self.spell().await;
                self.reach.hosts.lock()[0] = world.start_process().await;
            }
            (Stage::Cluster(cluster), 1) if self.is_rough => {
                self.count("faults", "host cut from the catalog");
                let _cut = cluster.network.cut(Machine::Host(index), Machine::Catalog);
                self.spell().await;
            }
            (Stage::Cluster(cluster), 2) => {
                self.count("faults", "node without power");
                let node = self.dice.within(0..cluster.node_count());
                cluster.crash_node(node, Crash::Power);
                self.spell().await;
                cluster.restart_node(node).await;
            }
            (Stage::Cluster(cluster), _) => {
                self.count("faults", "crashed host");
                process.crash();
                self.spell().await;
                let host = cluster.start_host(index).await;
                self.reach.hosts.lock()[index] = (host.process, host.engine);
            }
        }
    }
}
