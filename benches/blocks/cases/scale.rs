//! Memory and start-up with very many extents, branches and attachments.

use anyhow::Result;
use coppice_vhost_client::Request;
use rand::seq::SliceRandom;
use rustix::process::Signal;

use super::{MEMORY_BYTES, peak_memory};
use crate::bench::{Bench, KIB, MIB, TIB, interleave, median, milliseconds};
use crate::blocks::api::Api;
use crate::blocks::host::{BASE, Host, scattered_offsets};
use crate::blocks::load::{Load, Protocol};
use crate::blocks::vhost::{self, Driver};
use crate::report::{Row, Target};

pub fn many_extents(bench: &Bench) -> Result<Vec<Row>> {
    let mut host = Host::start(bench, "host", Some(MEMORY_BYTES))?;
    let extents = bench.scaled(10_000_000);
    host.create_fragmented("fragmented", extents)?;

    // Reading one extent in 50 visits all of the tree.
    let mut offsets: Vec<u64> = scattered_offsets(extents).step_by(50).collect();
    offsets.shuffle(&mut rand::rng());
    let read = |&offset| Request::Read { offset, length: 4096 };
    let socket = host.attach("fragmented", Protocol::Vhost)?;
    Driver::connect(&socket, 32, 4 * KIB)?.run(offsets.iter().map(read))?;
    let memory = peak_memory(&host, &format!("writing and reading {extents} extents"))?;

    let [restarts] = interleave(bench.rounds, |_, round| {
        // Unflushed writes all over the volume leave a tail to replay.
        let tail = Load { seed: round, ..Load::random_writes(TIB, bench.scaled(50_000), 32) };
        Driver::connect(&socket, 32, 4 * KIB)?.run(vhost::requests(tail))?;
        host.process.end(Signal::KILL)?;
        milliseconds(|| {
            host.start_again()?;
            Driver::connect(&socket, 1, 4 * KIB)?.run([read(&offsets[0])])
        })
    })?;
    let restart = "from a kill of that host, under writes, to the first read, ms";
    Ok(vec![memory, Row::limited(restart, median(restarts), 1000.0)])
}

/// Two hosts have the same image, one with a single branch and one with very many.
pub fn many_branches(bench: &Bench) -> Result<Vec<Row>> {
    let count = bench.scaled(10_000);
    let mut hosts = [Host::start(bench, "many", None)?, Host::start(bench, "one", None)?];
    let mut added_bytes = [0; 2];
    for ((host, count), added_bytes) in hosts.iter_mut().zip([count, 1]).zip(&mut added_bytes) {
        host.create_base(bench.scaled(256 * MIB))?;
        host.restart()?;
        let stored_before = host.stored_bytes()?;
        let mut api = Api::connect(host);
        (0..count).try_for_each(|branch| api.branch(BASE, &format!("branch-{branch}")))?;
        drop(api);
        host.restart()?;
        *added_bytes = host.stored_bytes()?.saturating_sub(stored_before);
    }
    let each_bytes = added_bytes[0] as f64 / count as f64;
    let mut rows = vec![Row::limited(
        &format!("space for each of {count} branches, bytes"),
        each_bytes,
        4096.0,
    )];

    let mut add_row = |what: &str, times: [Vec<f64>; 2]| {
        let [many, one] = times.map(median);
        let measure = format!("{what} among {count} branches, ms");
        rows.push(Row::new(&measure, many, ("with one branch", one), Target::AtMost(1.3)));
    };
    let start_ups = interleave(bench.rounds * 3, |side, _| {
        hosts[side].process.end(Signal::TERM)?;
        milliseconds(|| hosts[side].start_again())
    })?;
    add_row("start-up", start_ups);
    // `#` stands for the round. Each command undoes or builds on those before it.
    for command in [
        "info branch-0",
        "checkpoint branch-0 label-#",
        "branch branch-0 copy-#",
        "restore branch-0@label-#",
        "delete copy-#",
    ] {
        let times = interleave(bench.rounds * 10, |side, round| {
            let command = command.replace('#', &round.to_string());
            milliseconds(|| hosts[side].run(&command.split(' ').collect::<Vec<_>>()))
        })?;
        add_row(&format!("`{}`", command.split(' ').next().unwrap_or(command)), times);
    }
    Ok(rows)
}

pub fn many_attached(bench: &Bench) -> Result<Vec<Row>> {
    let (count, size_bytes) = (bench.scaled(500), bench.scaled(256 * MIB));
    let host = Host::start(bench, "host", Some(MEMORY_BYTES))?;
    host.create_base(size_bytes)?;
    let mut sockets = Vec::new();
    for branch in 0..count {
        let name = format!("branch-{branch}");
        host.run(&["branch", BASE, &name])?;
        sockets.push(host.attach(&name, Protocol::Nbd)?);
    }
    let small = Load::random_writes(size_bytes, 400, 4).flushing_every(32);
    Protocol::Nbd.run(&sockets, Load { block_bytes: 16 * KIB, read_percent: 50, ..small })?;
    Protocol::Nbd.run(&sockets, Load { depth: 2, ..Load::fill(4 * MIB) })?;
    Ok(vec![peak_memory(&host, &format!("with {count} volumes attached and busy"))?])
}
