//! Pause, resume and fork of a 1 GiB guest that uses half of its memory.

use std::fs;

use anyhow::{Context, Result};

use crate::bench::{Bench, GIB, MIB, interleave, mebibytes, median, milliseconds};
use crate::report::{Row, Target};
use crate::sandboxes::peer::Machine;
use crate::support::{Guests, Host};
use crate::system;

const MEMORY_BYTES: u64 = GIB;
/// With what the kernel has touched, this makes half.
const DATA_MIB: u64 = 416;
/// What a guest does between two saves: it changes 16 MiB of memory and writes 1 MiB to its disk.
const WORK: &str = "cd /dev/shm; head -c 1m /dev/urandom > seed; cp seed /seed
    for i in $(seq 16); do cat seed; done | dd of=data bs=1M conv=notrunc 2>/dev/null";
/// A resume or fork is timed until this has run in the guest.
const FIRST_COMMAND: &str = "test -s /dev/shm/data";
const PEER: &str = "QEMU's `migrate file:`";
const FORKS: u64 = 20;
const SAMPLES_PER_ROUND: u64 = 3;

/// The sandbox `box`, and the same machine for the peer with the disk `box`.
fn prepare(bench: &Bench) -> Result<(Guests, Machine, String)> {
    let host = Guests(Host::start_at(bench.scratch.join("data"), &[]));
    host.import_busybox("box", &[]);
    let directory = bench.scratch.join("peer");
    fs::create_dir(&directory)?;
    host.shell("$COPPICE export box root.img && qemu-img convert -O qcow2 root.img root.qcow2");
    fs::copy(host.path("root.qcow2"), directory.join("root.qcow2"))?;

    let started = host.json(&["vm", "start", "box", "--memory", &MEMORY_BYTES.to_string()]);
    fs::copy(host.data().join("sandboxes/box/initramfs"), directory.join("initramfs"))?;
    let text =
        |field: &str| started[field].as_str().map(String::from).context("a field is missing");
    let machine = Machine {
        directory,
        memory_bytes: MEMORY_BYTES,
        kernel: text("kernel")?.into(),
        parameters: host.inside("box", "cat /proc/cmdline"),
        accelerator: text("accelerator")?,
    };
    machine.overlay("box", "root")?;
    let fill = format!(
        "cd /dev/shm; head -c 1m /dev/urandom > seed
         for i in $(seq {}); do echo seed; done | xargs cat > data",
        bench.scaled(DATA_MIB)
    );
    host.inside("box", &fill);
    Ok((host, machine, fill))
}

fn compare(measure: &str, [ours, peer]: [f64; 2], target: Target) -> Row {
    Row::beside(&format!("{measure}, ms"), ours, (PEER, peer), target)
}

const TWICE_AS_FAST: Target = Target::TimesAsFast(2.0);

pub fn pause_and_resume(bench: &Bench) -> Result<Vec<Row>> {
    let (host, machine, fill) = prepare(bench)?;
    let mut guest = Some(machine.start("box", None)?);
    guest.as_mut().context("no guest")?.run(&fill)?;
    // Each sample resumes both at once and with the page cache dropped.
    let sides: [_; 2] = interleave(1 + bench.rounds * SAMPLES_PER_ROUND, |side, _| {
        let mut times = Vec::new();
        for is_cold in [false, true] {
            match guest.as_mut().filter(|_| side == 1) {
                Some(guest) => guest.run(WORK)?,
                None => drop(host.inside("box", WORK)),
            }
            _ = fs::remove_file(machine.state_file("box"));
            system::settle(bench.scratch)?;
            times.push(milliseconds(|| match guest.take_if(|_| side == 1) {
                Some(guest) => guest.pause("box"),
                None => system::run(&mut host.command(&["vm", "pause", "box"])),
            })?);
            if is_cold {
                system::evict(bench.scratch)?;
            }
            times.push(milliseconds(|| {
                if side == 1 {
                    return guest.insert(machine.start("box", Some("box"))?).run(FIRST_COMMAND);
                }
                host.run(&["vm", "resume", "box"]);
                system::run(&mut host.exec("box", FIRST_COMMAND))
            })?);
        }
        Ok(times)
    })?;
    let later =
        |index: usize| sides.each_ref().map(|side| median(side[1..].iter().map(|it| it[index])));
    Ok(vec![
        compare("first pause", sides.each_ref().map(|side| side[0][0]), Target::Unset),
        compare("repeated pause", later(0), TWICE_AS_FAST),
        compare("resume and a first command, just after the pause", later(1), TWICE_AS_FAST),
        compare("resume and a first command, page cache dropped", later(3), TWICE_AS_FAST),
    ])
}

pub fn fork(bench: &Bench) -> Result<Vec<Row>> {
    let (host, machine, fill) = prepare(bench)?;
    let mut guest = machine.start("box", None)?;
    guest.run(&fill)?;
    let mut disk = "box".to_owned();
    let sides: [_; 2] = interleave(1 + bench.rounds * SAMPLES_PER_ROUND, |side, round| {
        let copy = format!("copy-{round}");
        if side == 0 {
            host.inside("box", WORK);
            system::settle(bench.scratch)?;
            let time = milliseconds(|| {
                host.run(&["vm", "fork", "box", &copy]);
                system::run(&mut host.exec(&copy, FIRST_COMMAND))
            });
            host.run(&["vm", "stop", &copy, "--timeout", "0"]);
            return time;
        }
        guest.run(WORK)?;
        _ = fs::remove_file(machine.state_file("box"));
        system::settle(bench.scratch)?;
        let (frozen, mut child) = (std::mem::replace(&mut disk, format!("box-{round}")), None);
        milliseconds(|| {
            guest.fork("box", &disk)?;
            machine.overlay(&copy, &frozen)?;
            child.insert(machine.start(&copy, Some("box"))?).run(FIRST_COMMAND)
        })
    })?;
    let later = sides.each_ref().map(|side| median(side[1..].iter().copied()));
    Ok(vec![
        compare("first fork and a first command", sides.each_ref().map(|it| it[0]), Target::Unset),
        compare("repeated fork and a first command", later, TWICE_AS_FAST),
    ])
}

/// Each fork runs a command and is then paused, so that all of it is stored.
pub fn space(bench: &Bench) -> Result<Vec<Row>> {
    let (host, machine, fill) = prepare(bench)?;
    let mut guest = machine.start("box", None)?;
    guest.run(&fill)?;
    guest.pause("box")?;
    let copy_bytes = system::stored_bytes(&machine.directory)?
        - fs::metadata(machine.directory.join("initramfs"))?.len();
    for index in 0..FORKS {
        let copy = format!("copy-{index}");
        host.run(&["vm", "fork", "box", &copy]);
        host.inside(&copy, "hostname > /name; head -c 1m /dev/urandom > /dev/shm/own");
        host.run(&["vm", "pause", &copy]);
    }
    let stored_bytes = system::stored_bytes(&host.data().join("segments"))?;
    Ok(vec![Row::new(
        &format!("a guest and {FORKS} paused forks of it, MiB stored"),
        mebibytes(stored_bytes),
        (&format!("{FORKS} copies of QEMU's files"), (FORKS * copy_bytes / MIB) as f64),
        Target::AtMost(0.1),
    )])
}
