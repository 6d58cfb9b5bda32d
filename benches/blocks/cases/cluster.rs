//! etcd, three nodes and the hosts, all on this machine and its one disk.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_testbed::Proxy;
use coppice_vhost_client::Request;
use serde_json::json;

use crate::bench::{Bench, GIB, KIB, interleave, median, milliseconds};
use crate::blocks::host::scattered_offsets;
use crate::blocks::load::{Load, Protocol};
use crate::blocks::qemu::{Qemu, Tuning};
use crate::blocks::vhost::Driver;
use crate::report::{Row, Target};
use crate::support::{Cluster, Host, Nbd, noise};
use crate::system;

const BLOCK: usize = 4096;
/// One way, to the host's own zone, the nearer other zone and the farther one.
const DELAYS: [Duration; 3] = [Duration::ZERO, Duration::from_millis(1), Duration::from_millis(2)];
const SLOW_DELAY: Duration = Duration::from_millis(25);

pub fn writes(bench: &Bench) -> Result<Vec<Row>> {
    let size_bytes = bench.scaled(2 * GIB);
    let cluster = Cluster::start();
    let host = cluster.host();
    let mut cached = Qemu::new(bench, Tuning::Cached, size_bytes)?;
    let mut direct = Qemu::new(bench, Tuning::Direct, size_bytes)?;
    let small = |requests, depth| Load::random_writes(size_bytes, bench.scaled(requests), depth);
    let large = Load { requests: bench.scaled(256), ..Load::fill(size_bytes) };
    let loads = [
        (
            "first 4 KiB write + flush, IOPS",
            small(2000, 1).flushing_every(1),
            1.0,
            Target::AtLeast(1.0),
        ),
        ("first 4 KiB writes, depth 32, IOPS", small(40_000, 32), 1.0, Target::Unset),
        ("1 MiB writes, depth 8, MB/s", large, large.block_bytes as f64 / 1e6, Target::Unset),
    ];
    let mut rows = Vec::new();
    for (index, (measure, load, scale, target)) in loads.into_iter().enumerate() {
        let rates: [_; 3] = interleave(bench.rounds, |side, round| {
            let name = format!("disk-{index}-{round}");
            system::settle(bench.scratch)?;
            if side == 0 {
                host.run(&["create", &name, "--size", &size_bytes.to_string()]);
                let sample = Protocol::Nbd.run(&[host.attach_nbd(&name)], load)?;
                host.run(&["detach", &name]);
                return Ok(sample.requests_per_second * scale);
            }
            let qemu = if side == 1 { &mut cached } else { &mut direct };
            qemu.create_overlay(&name)?;
            let sample = Protocol::Nbd.run(&[qemu.serve(&name, Protocol::Nbd)?], load)?;
            qemu.stop()?;
            Ok(sample.requests_per_second * scale)
        })?;
        let [ours, cached, direct] = rates.map(median);
        rows.push(Row::beside(measure, ours, ("one copy in qcow2", cached.max(direct)), target));
    }
    Ok(rows)
}

pub fn api_latency(bench: &Bench) -> Result<Vec<Row>> {
    let cluster = Cluster::start();
    let host = cluster.host();
    let (mut nbd, mut api, mut times) = (host.create("disk", "1G"), host.api(), Vec::new());
    for call in 0..40 * bench.rounds {
        let name = format!("made-{call}");
        nbd.write(call * BLOCK as u64, &noise(call, BLOCK))?;
        let mut time = |path: String, body| milliseconds(|| Ok(api.post(&path, body)));
        let checkpoint = time("/v1/volumes/disk/checkpoints".to_owned(), json!({ "label": name }))?;
        times.push([
            checkpoint,
            time(format!("/v1/volumes/disk@{name}/branches"), json!({ "name": name }))?,
        ]);
        std::thread::sleep(Duration::from_millis(10));
    }
    let row = |measure, index: usize| {
        Row::limited(measure, median(times.iter().map(|it| it[index])), 5.0)
    };
    Ok(vec![row("checkpoint after a write, ms", 0), row("branch, ms", 1)])
}

pub fn flush_latency(bench: &Bench) -> Result<Vec<Row>> {
    let mut cluster = Cluster::start_proxied();
    let host = cluster.host();
    cluster.nodes.iter().zip(DELAYS).for_each(|(node, delay)| node.proxy().set_delay(delay));
    let mut nbd = host.create("disk", "1G");
    let count = 100 * bench.rounds;
    let usual = median(flush_times(&mut nbd, count)?);
    let floor = round_trip(DELAYS[1], count)? + device_sync(bench, count)?;
    cluster.nodes[2].proxy().set_delay(SLOW_DELAY);
    let slow = median(flush_times(&mut nbd, count)?);
    cluster.nodes[2].freeze();
    let frozen = median(flush_times(&mut nbd, count)?);
    let beside_usual =
        |measure, time| Row::new(measure, time, ("all nodes well", usual), Target::AtMost(1.2));
    Ok(vec![
        Row::new(
            "flush, zones 0, 2 and 4 ms away, ms",
            usual,
            ("nearer round trip + sync", floor),
            Target::AtMost(1.3),
        ),
        beside_usual("flush, farthest node 50 ms away, ms", slow),
        beside_usual("flush, farthest node frozen, ms", frozen),
    ])
}

/// Of the flush after each of `count` writes, in milliseconds.
fn flush_times(nbd: &mut Nbd, count: u64) -> Result<Vec<f64>> {
    let data = noise(0, BLOCK);
    let once = |block: u64| {
        nbd.write(block * BLOCK as u64, &data)?;
        milliseconds(|| Ok(nbd.flush()?))
    };
    (0..count).map(once).collect()
}

/// Of one byte through the same kind of proxy.
fn round_trip(one_way: Duration, count: u64) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let proxy = Proxy::start(listener.local_addr()?)?;
    proxy.set_delay(one_way);
    let (mut near, (mut far, _)) = (TcpStream::connect(proxy.address())?, listener.accept()?);
    let once = |_| {
        milliseconds(|| {
            near.write_all(&[0]).and_then(|()| far.read_exact(&mut [0]))?;
            Ok(far.write_all(&[0]).and_then(|()| near.read_exact(&mut [0]))?)
        })
    };
    Ok(median((0..count).map(once).collect::<Result<Vec<_>>>()?))
}

/// Of one block that was written before.
fn device_sync(bench: &Bench, count: u64) -> Result<f64> {
    let file = File::create(bench.scratch.join("sync"))?;
    let once = |_| {
        milliseconds(|| Ok(file.write_all_at(&[1; BLOCK], 0).and_then(|()| file.sync_data())?))
    };
    Ok(median((0..count).map(once).collect::<Result<Vec<_>>>()?))
}

pub fn moving(bench: &Bench) -> Result<Vec<Row>> {
    let cluster = Cluster::start();
    let (first, extents) = (cluster.host(), bench.scaled(100_000));
    first.run(&["create", "disk", "--size", "1T"]);
    first.run(&["attach", "disk", "--vhost-user", "disk.sock"]);
    let writes = scattered_offsets(extents).map(|offset| Request::Write { offset, length: 4096 });
    Driver::connect(&first.path("disk.sock"), 32, 4 * KIB)?.run_durably(writes)?;
    first.run(&["detach", "disk"]);
    let offset = scattered_offsets(extents).last().unwrap_or(0);
    let first_read = |host: &Host| milliseconds(|| Ok(host.connect("disk").read(offset, BLOCK)?));

    let [clean, dead, frozen] = interleave(bench.rounds, |how, _| {
        let (mut owner, heir) = (cluster.host(), cluster.host());
        // An owner that has been busy: 64 MiB of its log is not folded yet.
        let unfolded = Load::random_writes(GIB, bench.scaled(16_000), 32);
        Protocol::Nbd.run(&[owner.attach_nbd("disk")], unfolded)?;
        match how {
            0 => drop(owner.run(&["detach", "disk"])),
            1 => owner.kill(),
            _ => owner.freeze(),
        }
        let time = first_read(&heir)?;
        heir.run(&["detach", "disk"]);
        Ok(time)
    })?
    .map(median);
    Ok(vec![
        Row::limited("attach and first read of 1 TiB on a new host, ms", clean, 50.0),
        Row::limited("the same, taking over from a killed host, ms", dead, 5000.0),
        Row::limited("the same, taking over from a frozen host, ms", frozen, 5000.0),
    ])
}

pub fn node_death(bench: &Bench) -> Result<Vec<Row>> {
    let mut cluster = Cluster::start();
    let host = cluster.host();
    let (mut nbd, data, mut longest) =
        (host.create("disk", "1G"), noise(0, 64 * KIB as usize), 0.0);
    for round in 0..bench.rounds as usize {
        let node = &mut cluster.nodes[round % 3];
        // Long enough to open new segments without the node, and then with it again.
        for is_dead in [true, false] {
            if is_dead {
                node.kill()
            } else {
                node.restart()
            }
            let start = Instant::now();
            while start.elapsed() < Duration::from_secs(2) {
                longest = milliseconds(|| Ok(nbd.write_fua(0, &data)?))?.max(longest);
            }
        }
    }
    Ok(vec![Row::limited("longest write + flush while nodes die and return, ms", longest, 1000.0)])
}
