//! Giving space back. Stored bytes are what the host's directory takes on disk, and live bytes
//! follow from what was written: neither is taken from the host's word.

use std::time::Duration;

use anyhow::{Result, anyhow};
use coppice_vhost_client::Request;

use crate::bench::{Bench, GIB, KIB, MIB, interleave, mebibytes, median, milliseconds};
use crate::blocks::host::{BASE, Host};
use crate::blocks::load::{Load, Protocol};
use crate::blocks::qemu::{Qemu, Tuning};
use crate::blocks::vhost;
use crate::report::{Row, Target};
use crate::system;

fn stored_after_gc(host: &Host, situation: &str, live_bytes: u64) -> Result<Vec<Row>> {
    host.run(&["gc"])?;
    let measure = format!("stored after `gc`, {situation}, MiB");
    let limit = ("1.2 × live + 128 MiB", 1.2 * mebibytes(live_bytes) + 128.0);
    Ok(vec![Row::new(&measure, mebibytes(host.stored_bytes()?), limit, Target::AtMost(1.0))])
}

/// A random half of the blocks is written four times, and two of the five states are kept.
pub fn gc_with_checkpoints(bench: &Bench) -> Result<Vec<Row>> {
    let size_bytes = bench.scaled(GIB);
    let host = Host::start(bench, "host", None)?;
    host.create_base(size_bytes)?;
    let half = vhost::requests(Load::random_writes(size_bytes, size_bytes / (8 * KIB), 32));
    for label in ["first", "second", "third", "fourth"] {
        host.apply("base", half.iter().copied())?;
        host.run(&["checkpoint", "base", label])?;
    }
    for checkpoint in [BASE, "base@first", "base@third"] {
        host.run(&["delete", checkpoint])?;
    }
    stored_after_gc(&host, "with checkpoints of random overwrites", size_bytes / 2 * 3)
}

pub fn gc_of_sparse_survivors(bench: &Bench) -> Result<Vec<Row>> {
    let size_bytes = bench.scaled(4 * GIB);
    let host = Host::start(bench, "host", None)?;
    host.create("sparse", size_bytes)?;
    host.fill("sparse", size_bytes)?;
    let (writes, length) = (size_bytes / MIB, (MIB - 4 * KIB) as usize);
    let trim = |write| Request::Discard { offset: write * MIB + 4 * KIB, length };
    host.apply("sparse", (0..writes).map(trim))?;
    host.run(&["checkpoint", "sparse", "kept"])?;
    stored_after_gc(&host, "with 4 KiB left of each 1 MiB write", writes * 4 * KIB)
}

/// Nobody calls `gc` here, and the writer never pauses.
pub fn sustained_overwrites(bench: &Bench, block_bytes: u64, depth: u64) -> Result<Vec<Row>> {
    let size_bytes = bench.scaled(GIB);
    let blocks = size_bytes / block_bytes;
    let overwrites = |seed, requests| Load {
        seed,
        block_bytes,
        ..Load::random_writes(size_bytes, requests, depth)
    };
    let rate = |socket: &[_], load| Ok(Protocol::Nbd.run(socket, load)?.requests_per_second);
    let start_full = |name: &str| -> Result<_> {
        let host = Host::start(bench, name, None)?;
        host.create("disk", size_bytes)?;
        host.fill("disk", size_bytes)?;
        let socket = host.attach("disk", Protocol::Nbd)?;
        Ok((host, [socket]))
    };

    // qcow2 overwrites in place, so a short sample shows its lasting rate.
    let mut peers = Vec::new();
    for tuning in Tuning::BOTH {
        let mut qemu = Qemu::new(bench, tuning, size_bytes)?;
        qemu.create_overlay("disk")?;
        let socket = [qemu.serve("disk", Protocol::Nbd)?];
        Protocol::Nbd.run(&socket, Load::fill(size_bytes))?;
        peers.push((qemu, socket));
    }
    let rates = interleave(bench.rounds, |side, round| {
        let load = overwrites(round + 1, blocks / 4);
        match peers.get(side) {
            Some((_, socket)) => rate(socket, load),
            None => start_full(&format!("fresh-{round}"))
                .and_then(|(_host, socket)| rate(&socket, load)),
        }
    })?;
    let [cached, direct, fresh] = rates.map(median);

    let (host, socket) = start_full("host")?;
    system::settle(bench.scratch)?;
    let (load, written_before) = (overwrites(0, 10 * blocks), host.process.disk_written_bytes()?);
    let mut peak_bytes = 0;
    let sustained = std::thread::scope(|scope| {
        let writer = scope.spawn(|| rate(&socket, load));
        while !writer.is_finished() {
            peak_bytes = host.stored_bytes()?.max(peak_bytes);
            std::thread::sleep(Duration::from_millis(100));
        }
        writer.join().map_err(|_| anyhow!("the writer panicked"))?
    })?;
    let written_bytes = host.process.disk_written_bytes()? - written_before;
    let speed = &format!("{} KiB overwrites of 10 × the volume, IOPS", block_bytes / KIB);
    let (live, asked) = (mebibytes(size_bytes), mebibytes(load.total_bytes()));
    Ok(vec![
        Row::new(speed, sustained, ("when just filled", fresh), Target::AtLeast(0.7)),
        Row::beside(
            speed,
            sustained,
            ("qcow2, the better tuning", cached.max(direct)),
            Target::AtLeast(1.0),
        ),
        Row::new(
            "most stored meanwhile, MiB",
            mebibytes(peak_bytes),
            ("live", live),
            Target::AtMost(2.0),
        ),
        Row::new(
            "written to disk, MiB",
            mebibytes(written_bytes),
            ("written by the client", asked),
            Target::AtMost(3.0),
        ),
    ])
}

/// The same change is made to branches of a large image and of a small one, on separate hosts.
pub fn delete_cost(bench: &Bench) -> Result<Vec<Row>> {
    let extents = [bench.scaled(1_000_000), 1024];
    let hosts = [Host::start(bench, "large", None)?, Host::start(bench, "small", None)?];
    for (host, extents) in hosts.iter().zip(extents) {
        host.create_fragmented("image", extents)?;
    }
    let change = vhost::requests(Load::random_writes(4 * MIB, 1024, 32));
    let times = interleave(bench.rounds * 3, |side, _| {
        let host = &hosts[side];
        host.run(&["branch", "image", "changed"])?;
        host.apply("changed", change.iter().copied())?;
        host.run(&["gc"])?;
        system::settle(bench.scratch)?;
        milliseconds(|| host.run(&["delete", "changed"]).and_then(|()| host.run(&["gc"])))
    })?;
    let [large, small] = times.map(median);
    let measure = format!("`delete` + `gc` of a 4 MiB change to {} extents, ms", extents[0]);
    let reference = format!("to {} extents", extents[1]);
    Ok(vec![Row::new(&measure, large, (&reference, small), Target::AtMost(2.0))])
}
