//! Real power cuts under a busy host. `COPPICE_POWER_CUTS` says how many.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::Signal;

use crate::support::{self, GIB, Host, LoopMount, noise};

const LINE_BYTES: usize = 3000;

fn version(number: u64) -> Vec<u8> {
    [&number.to_le_bytes()[..], &noise(number, (number as usize * 7919) % 300_000)].concat()
}

/// Each makes step `number` durable in its own way.
fn step(directory: &Path, number: u64) -> io::Result<()> {
    let append = |flags| {
        File::options().append(true).create(true).custom_flags(flags).open(directory.join("log"))
    };
    if number.is_multiple_of(2) {
        append(libc::O_SYNC)?.write_all(&noise(number, LINE_BYTES))?;
    } else {
        append(0)
            .and_then(|mut log| log.write_all(&noise(number, LINE_BYTES)).and(log.sync_data()))?;
    }
    File::create(directory.join("new"))
        .and_then(|mut new| new.write_all(&version(number)).and(new.sync_all()))?;
    fs::rename(directory.join("new"), directory.join("current"))?;
    File::open(directory)?.sync_all()
}

#[test]
fn power_cuts_lose_nothing_that_was_synced() {
    let cuts: u64 = std::env::var("COPPICE_POWER_CUTS").map_or(6, |count| count.parse().unwrap());
    let disk = LoopMount::ext4(4 * GIB);
    let mut host = Host::start_at(disk.path().join("data"), &[]);
    let mut steps = 0;
    for cut in 0..cuts {
        let mut mounts = Vec::from(host.mounted(["a"]));
        mounts.extend((cut % 2 == 1).then(|| host.mount("vol", "b", &[])));
        let (is_on, directory) = (AtomicBool::new(true), host.path("a"));
        let synced = std::thread::scope(|scope| {
            let is_counted = |number: &u64| {
                let outcome = step(&directory, *number);
                is_on.load(Ordering::SeqCst) && outcome.map(|()| true).unwrap()
            };
            let writer = scope.spawn(move || (0..).take_while(is_counted).count() as u64);
            std::thread::sleep(Duration::from_millis(50 + cut * 137 % 600));
            is_on.store(false, Ordering::SeqCst);
            disk.cut_power();
            host.signal(Signal::KILL);
            mounts.iter().for_each(|mount| mount.signal(Signal::KILL));
            writer.join().unwrap()
        });
        drop(mounts);
        host.kill();
        disk.remount();
        host.restart();

        let _mount = host.mount("vol", "r", &["--read-only"]);
        let log = fs::read(host.path("r/log")).unwrap_or_default();
        assert!(log.len() as u64 >= synced * LINE_BYTES as u64, "cut {cut} lost appends");
        assert!(
            log.chunks(LINE_BYTES).zip(0..).all(|(line, number)| line == noise(number, LINE_BYTES))
        );
        if synced > 0 {
            let current = fs::read(host.path("r/current")).unwrap();
            let number = u64::from_le_bytes(*current.first_chunk().unwrap());
            assert!(
                number + 1 >= synced && current == version(number),
                "cut {cut} lost or tore a rename"
            );
        }
        host.shell("$COPPICE fsck; $COPPICE unmount --force r; $COPPICE delete vol");
        steps += synced;
    }
    assert!(steps > 0);
}

#[test]
fn after_a_power_cut_a_lone_mount_sends_again_and_shared_ones_fail() {
    for is_shared in [false, true] {
        let disk = LoopMount::ext4(GIB);
        let mut host = Host::start_at(disk.path().join("data"), &[]);
        let _mount = host.mounted(["a"]);
        let _other = is_shared.then(|| host.mount("vol", "b", &[]));
        host.shell("echo synced >a/first; sync a/first; head -c 200K /dev/urandom | tee copy >a/second; stat -f a");
        disk.cut_power();
        host.kill();
        disk.remount();
        host.restart();
        if is_shared {
            support::wait_until("the mount fails", || {
                !support::output(host.tool("sync").arg("a")).status.success()
            });
            support::assert_contains(&host.fail(&["unmount", "a"]), "power cut");
        } else {
            host.run(&["unmount", "a"]);
            let _mount = host.mount("vol", "r", &[]);
            host.shell("cmp copy r/second");
        }
    }
}
