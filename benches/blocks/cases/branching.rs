//! What checkpoints and branches cost, and that neither size nor ancestry changes it.

use std::time::Duration;

use anyhow::Result;

use crate::bench::{Bench, GIB, TIB, interleave, median, milliseconds};
use crate::blocks::api::Api;
use crate::blocks::host::{BASE, Host};
use crate::blocks::load::{Load, Protocol};
use crate::blocks::qemu::{Qemu, Tuning};
use crate::blocks::{fio, vhost};
use crate::report::{Row, Target};
use crate::system;

const CALLS_PER_ROUND: u64 = 40;
/// With a fixed rate and a fixed pause, each checkpoint meets the same amount of dirty data.
const WRITES_PER_SECOND: u64 = 5000;
const PAUSE: Duration = Duration::from_millis(10);

pub fn api_latency(bench: &Bench) -> Result<Vec<Row>> {
    let host = Host::start(bench, "host", None)?;
    let extents = bench.scaled(1_000_000);
    host.create_fragmented("fragmented", extents)?;
    system::settle(bench.scratch)?;
    let cells: [_; 4] = interleave(bench.rounds, |cell, round| {
        let (is_large, is_loaded) = (cell % 2 == 1, cell >= 2);
        let tag = format!("{cell}-{round}");
        let volume = if is_large { "fragmented".to_owned() } else { format!("empty-{tag}") };
        if !is_large {
            host.create(&volume, GIB)?;
        }
        let written_span = is_loaded.then_some(if is_large { TIB } else { GIB });
        time_calls(&host, &volume, &tag, written_span)
    })?;

    let mut rows = Vec::new();
    for (index, call) in ["checkpoint", "branch"].into_iter().enumerate() {
        let times = cells.each_ref().map(|cell| median(cell.iter().flatten().map(|it| it[index])));
        let states = ["idle".to_owned(), format!("under {WRITES_PER_SECOND} writes/s")];
        for (state, &[empty, fragmented]) in states.iter().zip(times.as_chunks().0) {
            let large = format!("{call}, 1 TiB in {extents} extents, {state}, ms");
            rows.extend([
                Row::limited(&format!("{call}, empty 1 GiB, {state}, ms"), empty, 1.0),
                Row::limited(&large, fragmented, 1.0),
                Row::new(
                    &large,
                    fragmented,
                    (&format!("empty, {state}"), empty),
                    Target::AtMost(1.3),
                ),
            ]);
        }
        let extremes = format!("{call}, 1 TiB under writes, ms");
        rows.push(Row::new(&extremes, times[3], ("empty, idle", times[0]), Target::AtMost(1.3)));
    }
    Ok(rows)
}

/// Milliseconds for each checkpoint of an attached volume, and for a branch from it.
fn time_calls(
    host: &Host,
    volume: &str,
    tag: &str,
    written_span: Option<u64>,
) -> Result<Vec<[f64; 2]>> {
    let socket = host.attach(volume, Protocol::Nbd)?;
    let mut writer = None;
    if let Some(span_bytes) = written_span {
        let written_before = host.process.disk_written_bytes()?;
        let load = Load::random_writes(span_bytes, 600 * WRITES_PER_SECOND, 8);
        let fio = writer.insert(fio::start_paced(socket, load, WRITES_PER_SECOND)?);
        let warm_up_bytes = WRITES_PER_SECOND / 5 * load.block_bytes;
        fio.wait_until(|| Ok(host.process.disk_written_bytes()? > written_before + warm_up_bytes))?;
    }
    let mut api = Api::connect(host);
    let mut times = Vec::new();
    for call in 0..CALLS_PER_ROUND {
        let name = format!("made-{tag}-{call}");
        std::thread::sleep(PAUSE);
        let checkpoint = milliseconds(|| api.checkpoint(volume, &name))?;
        std::thread::sleep(PAUSE);
        let branch = milliseconds(|| api.branch(&format!("{volume}@{name}"), &name))?;
        times.push([checkpoint, branch]);
    }
    writer.map_or(Ok(()), |mut fio| fio.check_running())?;
    host.detach(volume)?;
    Ok(times)
}

pub fn whole_command(bench: &Bench) -> Result<Vec<Row>> {
    let size_bytes = bench.scaled(2 * GIB);
    let host = Host::start(bench, "host", None)?;
    host.create_base(size_bytes)?;
    let qemu = Qemu::new(bench, Tuning::Cached, size_bytes)?;
    system::settle(bench.scratch)?;
    let times = interleave(bench.rounds * CALLS_PER_ROUND, |side, round| {
        let name = format!("branch-{round}");
        milliseconds(|| match side {
            0 => host.run(&["branch", BASE, &name]),
            _ => qemu.create_overlay(&name),
        })
    })?;
    let [ours, peer] = times.map(median);
    let peer = ("`qemu-img create -b`", peer);
    Ok(vec![Row::timed_beside("the whole `branch` command", ours, peer, 1.0)])
}

/// Two branches get the same writes: one all at once, the other a few in each of its ancestors.
pub fn reads_at_depth(bench: &Bench) -> Result<Vec<Row>> {
    const WRITES_PER_LEVEL: u64 = 16;
    let (size_bytes, depth) = (bench.scaled(GIB), bench.scaled(1000));
    let host = Host::start(bench, "host", None)?;
    host.create_base(size_bytes)?;
    let writes = vhost::requests(Load::random_writes(size_bytes, depth * WRITES_PER_LEVEL, 1));
    host.run(&["branch", BASE, "shallow"])?;
    host.apply("shallow", writes.iter().copied())?;
    let (mut api, mut deep) = (Api::connect(&host), BASE.to_owned());
    for (level, writes) in writes.chunks(WRITES_PER_LEVEL as usize).enumerate() {
        let child = format!("level-{level}");
        api.branch(&deep, &child)?;
        host.apply(&child, writes.iter().copied())?;
        deep = child;
    }

    let reads = Load::random_writes(size_bytes, bench.scaled(128_000), 32).as_reads();
    let mut rows = Vec::new();
    for protocol in [Protocol::Nbd, Protocol::Vhost] {
        let rates = interleave(bench.rounds, |side, round| {
            let volume = [&deep, "shallow"][side];
            let sockets = [host.attach(volume, protocol)?];
            protocol.run(&sockets, Load::fill(size_bytes).as_reads())?;
            let sample = protocol.run(&sockets, Load { seed: round + 2, ..reads })?;
            host.detach(volume)?;
            Ok(sample.requests_per_second)
        })?;
        let [deep, shallow] = rates.map(median);
        let measure = format!("4 KiB reads at branch depth {depth}, {}, IOPS", protocol.name());
        rows.push(Row::new(&measure, deep, ("branch depth 1", shallow), Target::AtLeast(0.9)));
    }
    Ok(rows)
}
