//! Throughput and latency on a branch of a full 2 GiB disk, beside a qcow2 overlay of the same.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::bench::{Bench, GIB, KIB, interleave, median};
use crate::blocks::host::{BASE, Host};
use crate::blocks::load::{Load, Protocol, Sample};
use crate::blocks::qemu::{Qemu, Tuning};
use crate::report::{Row, Target};
use crate::system;

const DISK_BYTES: u64 = 2 * GIB;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    /// A new branch for each sample. If the load reads, the whole disk is read twice before the first.
    Fresh,
    /// One branch for all samples, every block of which has been written.
    Written,
    /// A new branch, a new server process and nothing in the page cache.
    Cold,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    title: &'static str,
    start: Start,
    load: Load,
    disks: u64,
    target: Target,
}

pub fn workloads() -> Vec<Workload> {
    use Start::{Cold, Fresh, Written};
    use Target::{AtLeast, Unset};
    let on_one =
        |name, title, start, load, target| Workload { name, title, start, load, disks: 1, target };
    let small = |requests, depth| Load::random_writes(DISK_BYTES, requests, depth);
    let flushed = |requests| small(requests, 1).flushing_every(1);
    let large = Load::fill(DISK_BYTES);
    let half_large = Load { requests: large.requests / 2, ..large };
    let mixed = Load { block_bytes: 16 * KIB, read_percent: 70, ..small(20_000, 16) };
    vec![
        on_one(
            "first-write-flush",
            "first 4 KiB write + flush",
            Fresh,
            flushed(2000),
            AtLeast(3.0),
        ),
        on_one(
            "first-write-d32",
            "first 4 KiB writes, depth 32",
            Fresh,
            small(40_000, 32),
            AtLeast(3.0),
        ),
        on_one("write-1m", "1 MiB writes, depth 8", Fresh, half_large, AtLeast(2.0)),
        on_one(
            "read-4k-d1",
            "4 KiB reads, depth 1",
            Fresh,
            small(12_000, 1).as_reads(),
            AtLeast(2.0),
        ),
        on_one(
            "read-4k-d32",
            "4 KiB reads, depth 32",
            Fresh,
            small(60_000, 32).as_reads(),
            AtLeast(2.0),
        ),
        on_one("read-1m", "1 MiB reads, depth 8", Fresh, large.as_reads(), AtLeast(1.5)),
        on_one("rewrite-flush", "4 KiB rewrite + flush", Written, flushed(3000), AtLeast(1.4)),
        on_one("rewrite-d32", "4 KiB rewrites, depth 32", Written, small(40_000, 32), AtLeast(2.0)),
        on_one(
            "mixed-16k",
            "16 KiB, 70% reads, depth 16, a flush every 32 writes",
            Fresh,
            mixed.flushing_every(32),
            AtLeast(2.0),
        ),
        on_one("cold-4k", "cold 4 KiB reads, depth 32", Cold, small(20_000, 32).as_reads(), Unset),
        on_one("cold-1m", "cold 1 MiB reads, depth 8", Cold, half_large.as_reads(), Unset),
        Workload {
            disks: 100,
            ..on_one(
                "many-flushing",
                "100 volumes, each 4 KiB write + flush",
                Fresh,
                flushed(100),
                Unset,
            )
        },
    ]
}

/// Coppice or its peer.
trait Side {
    fn branch(&self, name: &str) -> Result<()>;
    fn open(&mut self, name: &str, protocol: Protocol) -> Result<PathBuf>;
    fn close(&mut self, names: &[String]) -> Result<()>;
    /// Empties the caches in the server's own memory. Nothing is open.
    fn forget(&mut self) -> Result<()>;
    fn evict(&self) -> Result<()>;
    fn disk_read_bytes(&self) -> Result<u64>;
}

impl Side for Host {
    fn branch(&self, name: &str) -> Result<()> {
        self.run(&["branch", BASE, name])
    }

    fn open(&mut self, name: &str, protocol: Protocol) -> Result<PathBuf> {
        self.attach(name, protocol)
    }

    fn close(&mut self, names: &[String]) -> Result<()> {
        names.iter().try_for_each(|name| self.detach(name))
    }

    fn forget(&mut self) -> Result<()> {
        self.restart()
    }

    fn evict(&self) -> Result<()> {
        system::evict(&self.data)
    }

    fn disk_read_bytes(&self) -> Result<u64> {
        self.process.disk_read_bytes()
    }
}

impl Side for Qemu {
    fn branch(&self, name: &str) -> Result<()> {
        self.create_overlay(name)
    }

    fn open(&mut self, name: &str, protocol: Protocol) -> Result<PathBuf> {
        self.serve(name, protocol)
    }

    fn close(&mut self, _names: &[String]) -> Result<()> {
        self.stop()
    }

    fn forget(&mut self) -> Result<()> {
        self.stop()
    }

    fn evict(&self) -> Result<()> {
        Qemu::evict(self)
    }

    fn disk_read_bytes(&self) -> Result<u64> {
        self.servers.iter().map(|server| server.disk_read_bytes()).sum()
    }
}

impl Workload {
    pub fn compare(mut self, bench: &Bench, protocol: Protocol) -> Result<Vec<Row>> {
        self.load.span_bytes = bench.scaled(self.load.span_bytes);
        self.load.requests = bench.scaled(self.load.requests);
        let mut host = Host::start(bench, "host", None)?;
        host.create_base(self.load.span_bytes)?;
        let mut cached = Qemu::new(bench, Tuning::Cached, self.load.span_bytes)?;
        let mut direct = Qemu::new(bench, Tuning::Direct, self.load.span_bytes)?;
        let sides: [&mut dyn Side; 3] = [&mut host, &mut cached, &mut direct];
        let samples = interleave(bench.rounds, |side, round| {
            self.sample(bench, sides[side], protocol, round)
        })?;

        let [ours, cached, direct] = samples.map(|samples| Sample {
            requests_per_second: median(samples.iter().map(|it| it.requests_per_second)),
            p99_microseconds: median(samples.iter().map(|it| it.p99_microseconds)),
        });
        let (peer, tuning) = match cached.requests_per_second >= direct.requests_per_second {
            true => (cached, Tuning::Cached),
            false => (direct, Tuning::Direct),
        };
        let peer_name = format!("qcow2, {}", tuning.name());
        let is_large = self.load.block_bytes > 64 * KIB;
        let (unit, per_request) =
            if is_large { ("MB/s", self.load.block_bytes as f64 / 1e6) } else { ("IOPS", 1.0) };
        let [our_rate, peer_rate] = [ours, peer].map(|it| it.requests_per_second * per_request);
        let measure = format!("{}, {unit}", self.title);
        let p99s = [("Coppice", ours.p99_microseconds), ("qcow2", peer.p99_microseconds)];
        let row = Row::beside(&measure, our_rate, (&peer_name, peer_rate), self.target);
        Ok(vec![row.noting("p99, µs", p99s)])
    }

    fn sample(
        &self,
        bench: &Bench,
        side: &mut dyn Side,
        protocol: Protocol,
        round: u64,
    ) -> Result<Sample> {
        let generation = if self.start == Start::Written { 0 } else { round };
        let is_new = generation == round;
        let names: Vec<_> =
            (0..self.disks).map(|disk| format!("disk-{generation}-{disk}")).collect();
        if is_new {
            names.iter().try_for_each(|name| side.branch(name))?;
        }
        if self.start == Start::Cold {
            side.forget()?;
        }
        let sockets =
            names.iter().map(|name| side.open(name, protocol)).collect::<Result<Vec<_>>>()?;
        let whole_disk = Load::fill(self.load.span_bytes);
        match self.start {
            Start::Fresh if self.load.read_percent > 0 && round == 0 => {
                // Coppice's first pass fills no cache.
                (0..2).try_for_each(|_| protocol.run(&sockets, whole_disk.as_reads()).map(drop))?;
            }
            Start::Written if is_new => {
                protocol.run(&sockets, whole_disk)?;
            }
            Start::Cold => side.evict()?,
            Start::Fresh | Start::Written => {}
        }
        system::settle(bench.scratch)?;

        let read_before = side.disk_read_bytes()?;
        let sample = protocol.run(&sockets, Load { seed: round + 1, ..self.load })?;
        let read_bytes = side.disk_read_bytes()? - read_before;
        let was_cold = read_bytes >= self.load.total_bytes() / 10 * 9;
        ensure!(was_cold || self.start != Start::Cold, "only {read_bytes} bytes came from disk");
        side.close(&names)?;
        Ok(sample)
    }
}
