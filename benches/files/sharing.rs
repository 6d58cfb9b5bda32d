//! A mount that is far from its host, or not alone.

use std::time::Duration;

use anyhow::Result;
use coppice_testbed::{Proxy, unused_address};

use crate::bench::{Bench, interleave, median};
use crate::files::sides::shell;
use crate::files::workloads::{GREP, untar};
use crate::report::{Row, Target};
use crate::support::{Host, Mount};

const ONE_WAY: Duration = Duration::from_micros(500);

/// Mounts on TCP, through a proxy that may add a millisecond to each round trip.
fn with_mounts<T>(
    bench: &Bench,
    count: usize,
    is_far: bool,
    work: impl FnOnce(&[Mount]) -> Result<T>,
) -> Result<T> {
    let (home, address) = (tempfile::tempdir_in(bench.scratch)?, unused_address()?);
    let (host, proxy) =
        (Host::start_at(home.path(), &[&format!("--listen={address}")]), Proxy::start(address)?);
    proxy.set_delay(if is_far { ONE_WAY } else { Duration::ZERO });
    host.run(&["create", "vol", "--files"]);
    let token =
        host.json(&["token", "create", "vol"])["token"].as_str().unwrap_or_default().to_owned();
    let mount = |index| {
        let mut command = host.command(&["mount", "vol"]);
        command
            .env("COPPICE_URL", format!("http://{}", proxy.address()))
            .env("COPPICE_TOKEN", &token);
        Mount::start(&mut command, host.path(&format!("mount-{index}")))
    };
    work(&Vec::from_iter((0..count).map(mount)))
}

pub fn latency(bench: &Bench) -> Result<Vec<Row>> {
    let untar = untar(bench)?;
    let [far, near] = interleave(bench.rounds, |side, _| {
        with_mounts(bench, 1, side == 0, |mounts| shell(mounts[0].path(), &untar))
    })?;
    let reference = ("no delay", 1e3 * median(near));
    Ok(vec![Row::new(
        "untar with 1 ms added, ms",
        1e3 * median(far),
        reference,
        Target::AtMost(1.5),
    )])
}

pub fn two_writers(bench: &Bench) -> Result<Vec<Row>> {
    let untar = untar(bench)?;
    // On one mount or on two, each unpacks a tree of its own and then searches the other's.
    let sample = |mounts: &[Mount]| {
        let both = |script: &str| {
            let [first, last] =
                [&mounts[0], &mounts[mounts.len() - 1]].map(|mount| mount.path().display());
            let run =
                |mount, own, other| format!("(cd '{mount}'; own={own} other={other}; {script})");
            shell(
                bench.scratch,
                &format!("{} & {}; wait $!", run(first, "a", "b"), run(last, "b", "a")),
            )
        };
        Ok([both(&format!("mkdir $own; cd $own; {untar}"))?, both(&format!("cd $other; {GREP}"))?])
    };
    let [two, one] =
        interleave(bench.rounds, |side, _| with_mounts(bench, 2 - side, false, sample))?;
    let row = |measure, index: usize| {
        let milliseconds =
            |samples: &[[f64; 2]]| 1e3 * median(samples.iter().map(|times| times[index]));
        Row::new(
            measure,
            milliseconds(&two),
            ("both on one mount", milliseconds(&one)),
            Target::Unset,
        )
    };
    let creations = bench.scaled(500);
    let create = |mounts: &[Mount]| {
        shell(
            mounts[0].path(),
            &format!("for name in $(seq {creations}); do echo text >$name; done"),
        )
    };
    let [far, near] = interleave(bench.rounds, |side, _| with_mounts(bench, 2, side == 0, create))?;
    let each = |seconds| 1e3 * median(seconds) / creations as f64;
    Ok(vec![
        row("two untars on two mounts, ms", 0),
        row("two `grep -r` on two mounts, ms", 1),
        Row::new(
            "a small file beside another mount, with 1 ms added, ms",
            each(far),
            ("no delay", each(near)),
            Target::Unset,
        ),
    ])
}
