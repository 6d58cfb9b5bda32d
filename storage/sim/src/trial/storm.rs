//! The faults. Each ends by itself, and a storm destroys data in one zone only.

use std::time::Duration;

use coppice_log::SegmentRecord;
use futures::future::{join, join_all};
use tokio::time::{sleep, timeout};

use super::{Trial, plan};
use crate::world::cluster::{Machine, Traffic};
use crate::world::{Crash, Fault, Weather};

/// What a storm may destroy.
#[derive(Clone, Copy)]
struct Doom {
    zone: usize,
    /// Or else damages them. Both at once could reach two zones' copies, as repair copies damage.
    wipes_disks: bool,
}

impl Trial<'_> {
    pub(super) async fn storm(&self) {
        let Self { cluster, dice, .. } = self;
        let doom = Doom { zone: self.some_zone(), wipes_disks: !dice.one_in(4) };
        cluster.network.set_traffic(plan::traffic(dice));
        if dice.one_in(3) {
            let faults = [(Fault::CommitRefused, 60), (Fault::CommitUnanswered, 30)];
            cluster.weather.climate(|climate| climate.faults_one_in.extend(faults));
        }
        let lane = async |_| {
            for _ in 0..dice.within(1..=3) {
                self.pause(1200).await;
                // Most faults should fall into the middle of something.
                for _ in 0..dice.within(0..12) {
                    _ = timeout(Duration::from_millis(100), cluster.network.stirred()).await;
                }
                self.fault(doom).await;
            }
        };
        join_all((0..dice.within(1..=3)).map(lane)).await;
        self.pause(600).await;
        cluster.network.set_traffic(Traffic::default());
        cluster.weather.calm();
        self.count("seeds", if doom.wipes_disks { "storms that wipe" } else { "storms of decay" });
        self.is_calm.set(true);
    }

    fn some_zone(&self) -> usize {
        self.cluster.zone_of(self.dice.within(0..self.cluster.node_count()))
    }

    fn nodes_in(&self, zone: usize) -> impl Iterator<Item = usize> {
        (0..self.cluster.node_count()).filter(move |node| self.cluster.zone_of(*node) == zone)
    }

    /// Shorter or longer than it takes to miss a node or a host, and rarely than to replace a node.
    async fn spell(&self) {
        let millis =
            self.dice.one_of([1..100, 100..3500, 3500..6000, 3500..6000].each_ref()).clone();
        let millis = self.dice.within(if self.dice.one_in(60) { 6000..30_000 } else { millis });
        sleep(Duration::from_millis(millis)).await;
    }

    async fn afflict(&self, machine: Machine, name: &'static str, fault: impl Future<Output = ()>) {
        if self.afflicted.borrow_mut().insert(machine) {
            self.note(format_args!("{machine:?} is afflicted"));
            self.count("faults", name);
            Box::pin(fault).await;
            self.note(format_args!("{machine:?} is over its {name}"));
            self.afflicted.borrow_mut().remove(&machine);
        }
    }

    async fn fault(&self, doom: Doom) {
        let Self { cluster, dice, .. } = self;
        let (any_host, node) =
            (dice.within(0..cluster.host_count()), dice.within(0..cluster.node_count()));
        let host = if dice.one_in(4) { any_host } else { self.last_writer.get() };
        match dice.within(0..24) {
            0..3 => self.crash_host(host, false).await,
            3..6 => self.freeze(Machine::Host(host)).await,
            6..8 => self.stop_node(node).await,
            8 | 9 => self.destroy(doom).await,
            10 => _ = join(self.crash_host(host, dice.one_in(2)), self.destroy(doom)).await,
            11 => {
                self.count("faults", "two zones down");
                let zones = [cluster.zone_of(node), cluster.zone_of(node + 1)];
                let nodes = zones.into_iter().flat_map(|zone| self.nodes_in(zone));
                join_all(nodes.map(|node| self.stop_node(node))).await;
            }
            12..16 => self.partition(host).await,
            16 | 17 => self.part("host cut from the catalog", [host], [Machine::Catalog]).await,
            18 => self.part("catalog down", 0..cluster.host_count(), [Machine::Catalog]).await,
            19 => self.drain(node).await,
            20 => {
                self.count("faults", "damaged cache");
                cluster.damage_cache(host);
            }
            21 => {
                let disk = cluster.node(node).disk;
                let fault = dice.one_of([Fault::Append, Fault::Sync, Fault::Directory]);
                self.ail("failing node", disk.weather(), fault).await;
            }
            _ => match &cluster.cold {
                Some(cold) => {
                    let fault = dice.one_of([Fault::Append, Fault::Read, Fault::Directory]);
                    self.ail("failing cold store", cold.weather(), fault).await;
                }
                None => self.destroy(doom).await,
            },
        }
    }

    async fn crash_host(&self, host: usize, is_wiped: bool) {
        let name = if is_wiped { "wiped host" } else { "crashed host" };
        let crash = async {
            self.cluster.host(host).process.crash();
            if is_wiped {
                self.cluster.wipe_host(host);
            }
            self.spell().await;
            self.cluster.start_host(host).await;
        };
        self.afflict(Machine::Host(host), name, crash).await;
    }

    async fn freeze(&self, machine: Machine) {
        let (name, process) = match machine {
            Machine::Host(host) => ("frozen host", self.cluster.host(host).process),
            Machine::Node(node) => ("frozen node", self.cluster.node(node).process),
            Machine::Catalog => return,
        };
        let freeze = async {
            process.set_frozen(true);
            self.spell().await;
            process.set_frozen(false);
        };
        self.afflict(machine, name, freeze).await;
    }

    async fn stop_node(&self, node: usize) {
        let (name, crash) = match self.dice.within(0..3) {
            0 => return self.freeze(Machine::Node(node)).await,
            1 => ("crashed node", Crash::Process),
            _ => ("node without power", Crash::Power),
        };
        let crash = async {
            self.cluster.crash_node(node, crash);
            self.spell().await;
            self.cluster.restart_node(node).await;
        };
        self.afflict(Machine::Node(node), name, crash).await;
    }

    async fn destroy(&self, Doom { zone, wipes_disks }: Doom) {
        if !wipes_disks {
            let segments = self.cluster.segments().await;
            return segments.iter().for_each(|(_, record)| _ = self.damage(record, zone));
        }
        let wipe = async |node| {
            self.cluster.wipe_node(node);
            self.spell().await;
            if self.dice.one_in(6) {
                self.cluster.add_node(node, format!("node-{node}-{}", self.serial())).await;
            } else {
                self.cluster.restart_node(node).await;
            }
        };
        let nodes = self.nodes_in(zone);
        join_all(nodes.map(|node| self.afflict(Machine::Node(node), "wiped node", wipe(node))))
            .await;
    }

    /// Flips a bit that all three replicas have, in the one in `zone`.
    fn damage(&self, record: &SegmentRecord, zone: usize) -> Option<()> {
        let replicas = record.placement.iter().map(|at| Some((self.cluster.holder(at)?, at.file)));
        let replicas: Vec<_> =
            replicas.collect::<Option<_>>().filter(|all: &Vec<_>| all.len() == 3)?;
        let synced = replicas.iter().map(|(node, file)| node.disk.synced_bytes(*file)).min();
        let synced = synced.filter(|bytes| *bytes > 0 && self.dice.one_in(2))?;
        let (node, file) = replicas.iter().find(|(node, _)| node.zone == zone)?;
        let offset = self.dice.within(0..synced) as usize;
        self.note(format_args!("file {file} on {} is damaged at {offset}", node.address));
        self.count("faults", "damaged replica");
        node.disk.damage(*file, offset..offset + 1, |bytes| bytes[0] ^= 1);
        Some(())
    }

    async fn partition(&self, host: usize) {
        let Self { cluster, dice, .. } = self;
        let nodes = (0..cluster.node_count()).map(Machine::Node);
        let all = nodes.chain((0..cluster.host_count()).map(Machine::Host));
        let one_in = dice.within(1..=3);
        let others = Vec::from_iter(all.chain([Machine::Catalog]).filter(|_| dice.one_in(one_in)));
        self.part("partition", [host], others).await;
    }

    async fn part(
        &self,
        name: &'static str,
        hosts: impl IntoIterator<Item = usize>,
        others: impl IntoIterator<Item = Machine> + Clone,
    ) {
        let directions = self.dice.one_of([&[true, false][..], &[true, false], &[true], &[false]]);
        let mut cuts = Vec::new();
        for host in hosts.into_iter().map(Machine::Host) {
            for other in others.clone() {
                for &is_outward in directions {
                    let (from, to) = if is_outward { (host, other) } else { (other, host) };
                    self.note(format_args!("{from:?} cannot reach {to:?}"));
                    cuts.push(self.cluster.network.cut(from, to));
                }
            }
        }
        self.count("faults", name);
        self.spell().await;
        self.note(format_args!("the {name} is over"));
    }

    async fn drain(&self, node: usize) {
        let (host, address) = (self.some_host(), self.cluster.node(node).address);
        // It is refused for the last node of a zone that is needed.
        if let Some(Ok(())) = host.process.run(host.engine.set_draining(&address, true)).await {
            self.note(format_args!("{address} is draining"));
            self.count("faults", "drain");
        }
    }

    /// Makes a disk slow, or has it fail often.
    async fn ail(&self, name: &'static str, weather: &Weather, fault: Fault) {
        self.count("faults", name);
        if self.dice.one_in(2) {
            weather.climate(|climate| climate.stall_one_in = 4);
        } else {
            self.has_disk_errors.set(true);
            weather.climate(|climate| climate.faults_one_in.insert(fault, 3));
        }
        self.spell().await;
        weather.calm();
    }
}
