//! The peer: tuned qcow2 overlays, served by qemu-nbd or qemu-storage-daemon.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rustix::process::Signal;

use crate::bench::Bench;
use crate::blocks::load::{Load, Protocol};
use crate::system::{self, Process};

const CREATE: &str = "create -q -f qcow2 -o extended_l2=on,cluster_size=128k";

/// Each row is compared with the better of the two.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tuning {
    Cached,
    Direct,
}

impl Tuning {
    pub const BOTH: [Self; 2] = [Self::Cached, Self::Direct];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cached => "cached",
            Self::Direct => "direct",
        }
    }
}

/// Overlays of one full image. Commands run in the scratch directory, so that its path never
/// enters an option string.
pub struct Qemu {
    tuning: Tuning,
    directory: PathBuf,
    base_directory: PathBuf,
    pub servers: Vec<Process>,
}

impl Qemu {
    /// The full image is written once in a run for each size.
    pub fn new(bench: &Bench, tuning: Tuning, size_bytes: u64) -> Result<Self> {
        let (directory, base_directory) = (bench.scratch.to_owned(), bench.shared.join("bases"));
        let base = base_directory.join(size_bytes.to_string());
        let mut qemu = Self { tuning, directory, base_directory, servers: Vec::new() };
        let link = qemu.directory.join(qemu.file("base"));
        if !base.exists() {
            system::run(qemu.command("qemu-img", CREATE).arg(&link).arg(size_bytes.to_string()))?;
            let socket = qemu.serve("base", Protocol::Nbd)?;
            Protocol::Nbd.run(&[socket], Load::fill(size_bytes))?;
            qemu.stop()?;
            std::fs::create_dir_all(&qemu.base_directory)?;
            std::fs::rename(&link, &base)?;
        }
        symlink(base.canonicalize()?, link)?;
        Ok(qemu)
    }

    pub fn create_overlay(&self, name: &str) -> Result<()> {
        let options = format!("{CREATE} -F qcow2 -b {} {}", self.file("base"), self.file(name));
        system::run(&mut self.command("qemu-img", &options))
    }

    pub fn serve(&mut self, name: &str, protocol: Protocol) -> Result<PathBuf> {
        let (image, is_direct) = (self.file(name), self.tuning == Tuning::Direct);
        let socket = self.directory.join(format!("{image}.sock"));
        let mut command = match protocol {
            Protocol::Nbd => {
                let tuning = if is_direct { "-n --aio=io_uring" } else { "" };
                let options = format!("{tuning} -t -e 2 --pid-file {image}.pid -f qcow2 {image}");
                let mut command = self.command("qemu-nbd", &options);
                command.arg("-k").arg(std::path::absolute(&socket)?);
                command
            }
            Protocol::Vhost => {
                let (direct, aio) = if is_direct { ("on", "io_uring") } else { ("off", "threads") };
                let base = self.file("base");
                let options = format!(
                    "--pidfile {image}.pid --object iothread,id=io \
                     --blockdev node-name=disk,driver=qcow2,cache.direct={direct},\
                     file.driver=file,file.filename={image},file.aio={aio},backing.driver=qcow2,\
                     backing.file.driver=file,backing.file.filename={base},backing.file.aio={aio} \
                     --export vhost-user-blk,id=disk,node-name=disk,writable=on,iothread=io,\
                     addr.type=unix,addr.path={image}.sock"
                );
                self.command("qemu-storage-daemon", &options)
            }
        };
        self.servers.push(start(&mut command, &self.directory.join(format!("{image}.pid")))?);
        Ok(socket)
    }

    pub fn stop(&mut self) -> Result<()> {
        self.servers.drain(..).try_for_each(|mut server| server.end(Signal::TERM))
    }

    pub fn evict(&self) -> Result<()> {
        system::evict(&self.base_directory)?;
        system::evict(&self.directory)
    }

    fn file(&self, name: &str) -> String {
        format!("{}-{name}.qcow2", self.tuning.name())
    }

    fn command(&self, program: &str, options: &str) -> Command {
        let mut command = Command::new(program);
        command.args(options.split_whitespace()).current_dir(&self.directory);
        command
    }
}

/// QEMU's servers write their pid file once their exports are ready, and remove it on SIGTERM.
pub fn start(command: &mut Command, pid_file: &Path) -> Result<Process> {
    let mut server = Process::spawn(command)?;
    server.wait_until(|| Ok(pid_file.exists()))?;
    Ok(server)
}
