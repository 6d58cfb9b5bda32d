//! Memory while writers outrun the disk. It needs root, to mount a file system.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use super::{MEMORY_BYTES, peak_memory};
use crate::bench::{Bench, GIB, KIB, MIB};
use crate::blocks::host::Host;
use crate::blocks::load::{Load, Protocol};
use crate::blocks::qemu;
use crate::report::Row;
use crate::system::{self, Process};

const DISK_BYTES_PER_SECOND: u64 = 64 * MIB;
const WRITERS: u64 = 4;

/// An ext4 on a throttled device. It is mounted `sync`, or the page cache would hide its speed.
struct SlowDisk {
    mount_point: PathBuf,
    throttle: Process,
}

impl SlowDisk {
    fn mount(bench: &Bench, name: &str) -> Result<Self> {
        let command = |line: &str| {
            let mut words = line.split_whitespace();
            let mut command = Command::new(words.next().unwrap_or(line));
            command.args(words).current_dir(bench.scratch);
            command
        };
        File::create(bench.scratch.join("image"))?.set_len(8 * GIB)?;
        File::create(bench.scratch.join("device"))?;
        system::run(&mut command("mkfs.ext4 -q -E assume_storage_prezeroed=1 image"))?;
        let daemon = format!(
            "qemu-storage-daemon --pidfile throttle.pid \
             --object throttle-group,id=slow,x-bps-total={DISK_BYTES_PER_SECOND} \
             --blockdev node-name=disk,driver=throttle,throttle-group=slow,\
             file.driver=file,file.filename=image,file.cache.no-flush=on \
             --export fuse,id=disk,node-name=disk,writable=on,mountpoint=device"
        );
        let throttle = qemu::start(&mut command(&daemon), &bench.scratch.join("throttle.pid"))?;
        let disk = Self { mount_point: bench.scratch.join(name), throttle };
        fs::create_dir(&disk.mount_point)?;
        system::run(command("mount -o loop,sync device").arg(&disk.mount_point))?;
        Ok(disk)
    }
}

impl Drop for SlowDisk {
    fn drop(&mut self) {
        let unmounted = system::run(Command::new("umount").arg(&self.mount_point));
        if let Err(error) = unmounted.and(self.throttle.end(Signal::TERM)) {
            eprintln!("cannot take down the slow disk: {error:#}");
        }
    }
}

pub fn memory(bench: &Bench) -> Result<Vec<Row>> {
    ensure!(rustix::process::geteuid().is_root(), "this case mounts a file system: run it as root");
    let _disk = SlowDisk::mount(bench, "slow").context("cannot make a slow disk")?;
    let host = Host::start(bench, "slow", Some(MEMORY_BYTES))?;
    let mut sockets = Vec::new();
    for writer in 0..WRITERS {
        let name = format!("writer-{writer}");
        host.create(&name, GIB)?;
        sockets.push(host.attach(&name, Protocol::Nbd)?);
    }
    // Queueing either load whole would break the limit.
    let each_bytes = bench.scaled(384 * MIB / WRITERS);
    Protocol::Nbd.run(&sockets, Load { depth: 32, ..Load::fill(each_bytes) })?;
    let medium = Load::random_writes(GIB, each_bytes / (32 * KIB), 128);
    Protocol::Nbd.run(&sockets, Load { block_bytes: 32 * KIB, ..medium })?;
    let speed = DISK_BYTES_PER_SECOND / MIB;
    Ok(vec![peak_memory(&host, &format!("with {WRITERS} writers on a {speed} MiB/s disk"))?])
}
