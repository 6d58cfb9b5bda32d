//! A Debian root that is only in a distant object store, from its start to its first answers.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use coppice_testbed::{Minio, Proxy};

use crate::bench::{Bench, median, milliseconds};
use crate::report::{Row, Target};
use crate::support::{self, Guests, Host, LoopMount};

const ROUND_TRIP: Duration = Duration::from_millis(20);
/// A login shell, an interpreter and the package manager.
const FIRST_COMMANDS: &str = "perl -MPOSIX -MIO::File -e1 && dpkg --list && apt-cache policy";

/// Starts the volume, runs the first commands and stops it. Returns the time that the first two took.
type Boot = fn(&Guests, &str) -> Result<f64>;

pub fn in_a_guest(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "`vm start`", |host, name| {
        let time = milliseconds(|| {
            host.run(&["vm", "start", name]);
            Ok(host.run(&["vm", "exec", name, "--", "bash", "-lc", FIRST_COMMANDS]))
        });
        host.run(&["vm", "stop", name]);
        time
    })
}

/// As a container starts, so that no emulated processor hides the wait for the store.
pub fn in_a_chroot(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "`attach --file`, loop mount", |host, name| {
        let mut mounted = None;
        let time = milliseconds(|| {
            host.run(&["attach", name, "--boot", "--file", "root.img"]);
            let root = mounted.insert(LoopMount::of(&host.path("root.img"))).path();
            Ok(support::run(host.tool("chroot").arg(root).args(["bash", "-lc", FIRST_COMMANDS])))
        });
        drop(mounted);
        host.run(&["detach", name]);
        time
    })
}

fn compare(bench: &Bench, start: &str, boot: Boot) -> Result<Vec<Row>> {
    let root = support::run(&mut Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/scripts/debian-root"
    )));
    let minio = Minio::start()?;
    let proxy = Proxy::start(minio.address())?;
    let (store, environment) =
        ("--cold-store=s3://bucket/cold", Minio::environment(proxy.address()));
    let mut host = Guests(Host::start_in(bench.scratch.join("data"), &[store], environment));
    // The first boot on a machine pays for what is not measured here, such as the test of KVM.
    host.run(&["import", "first", root.trim()]);
    boot(&host, "first")?;
    host.run(&["delete", "first"]);

    let mut samples = [const { Vec::new() }; 3];
    for round in 0..bench.rounds {
        // A new import has no record. Its first boot makes one, and its second fills the cache.
        let base = format!("base-{round}");
        proxy.set_delay(Duration::ZERO);
        host.run(&["import", &base, root.trim()]);
        for (turn, is_cold) in [true, true, false].into_iter().enumerate() {
            let name = format!("{base}-{turn}");
            host.run(&["branch", &base, &name]);
            if is_cold {
                host.run(&["gc"]);
                host.stop();
                host.restart();
            }
            proxy.set_delay(ROUND_TRIP / 2);
            samples[turn].push(boot(&host, &name)?);
        }
    }
    let [unrecorded, recorded, warm] = samples.map(median);
    let measure = format!("{start} and first commands, cold, store 20 ms away, ms");
    Ok(vec![
        Row::new(&measure, recorded, ("with no recorded boot", unrecorded), Target::AtMost(0.33)),
        Row::new(&measure, recorded, ("on a warm host", warm), Target::Unset),
    ])
}
