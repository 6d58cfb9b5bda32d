//! The real `coppice` binary, with its default settings unless a case is about `--memory`.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use coppice_vhost_client::Request;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::index;
use rustix::process::Signal;

use crate::bench::{Bench, GIB, KIB, TIB};
use crate::blocks::load::{Load, Protocol};
use crate::blocks::vhost::Driver;
use crate::system::{self, Process};

/// The checkpoint that [`Host::create_base`] makes.
pub const BASE: &str = "base@full";

pub struct Host {
    pub process: Process,
    pub data: PathBuf,
    socket_stem: PathBuf,
    memory_bytes: Option<u64>,
}

impl Host {
    /// Its data is in the scratch directory `name`.
    pub fn start(bench: &Bench, name: &str, memory_bytes: Option<u64>) -> Result<Self> {
        let socket_stem = bench.scratch.join(name);
        let data = socket_stem.join("data");
        Ok(Self { process: serve(&data, memory_bytes)?, data, socket_stem, memory_bytes })
    }

    /// After the process has ended.
    pub fn start_again(&mut self) -> Result<()> {
        self.process = serve(&self.data, self.memory_bytes)?;
        Ok(())
    }

    pub fn restart(&mut self) -> Result<()> {
        self.process.end(Signal::TERM)?;
        self.start_again()
    }

    pub fn run(&self, arguments: &[&str]) -> Result<()> {
        system::run(coppice(&self.data).args(arguments))
    }

    pub fn create(&self, volume: &str, size_bytes: u64) -> Result<()> {
        self.run(&["create", volume, "--size", &size_bytes.to_string()])
    }

    pub fn attach(&self, volume: &str, protocol: Protocol) -> Result<PathBuf> {
        let option = match protocol {
            Protocol::Nbd => "--nbd",
            Protocol::Vhost => "--vhost-user",
        };
        let socket = self.socket_stem.with_extension(format!("{volume}.sock"));
        system::run(coppice(&self.data).args(["attach", volume, option]).arg(&socket))?;
        Ok(socket)
    }

    pub fn detach(&self, volume: &str) -> Result<()> {
        self.run(&["detach", volume])
    }

    /// Makes small changes to a detached volume.
    pub fn apply(&self, volume: &str, requests: impl IntoIterator<Item = Request>) -> Result<()> {
        let socket = self.attach(volume, Protocol::Vhost)?;
        Driver::connect(&socket, 32, 4 * KIB)?.run_durably(requests)?;
        self.detach(volume)
    }

    pub fn fill(&self, volume: &str, size_bytes: u64) -> Result<()> {
        Protocol::Nbd.run(&[self.attach(volume, Protocol::Nbd)?], Load::fill(size_bytes))?;
        self.detach(volume)
    }

    /// A disk full of data, as the checkpoint [`BASE`].
    pub fn create_base(&self, size_bytes: u64) -> Result<()> {
        self.create("base", size_bytes)?;
        self.fill("base", size_bytes)?;
        self.run(&["checkpoint", "base", "full"])
    }

    /// A 1 TiB volume with at least `extents` single blocks, no two of them neighbours. They are
    /// written a GiB after another, in random order within each.
    pub fn create_fragmented(&self, volume: &str, extents: u64) -> Result<()> {
        self.create(volume, TIB)?;
        self.apply(
            volume,
            scattered_offsets(extents).map(|offset| Request::Write { offset, length: 4096 }),
        )
    }

    pub fn stored_bytes(&self) -> Result<u64> {
        system::stored_bytes(&self.data)
    }
}

/// Where [`Host::create_fragmented`] writes.
pub fn scattered_offsets(extents: u64) -> impl Iterator<Item = u64> {
    const SPACING_BYTES: u64 = 8 * KIB;
    let per_zone = extents.div_ceil(TIB / GIB) as usize;
    (0..TIB / GIB).flat_map(move |zone| {
        let mut random = StdRng::seed_from_u64(zone);
        let places = index::sample(&mut random, (GIB / SPACING_BYTES) as usize, per_zone);
        places.into_iter().map(move |place| zone * GIB + place as u64 * SPACING_BYTES)
    })
}

fn coppice(data: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_coppice"));
    command.env("COPPICE_DATA", data).env_remove("COPPICE_URL");
    command
}

fn serve(data: &Path, memory_bytes: Option<u64>) -> Result<Process> {
    let mut command = coppice(data);
    command.arg("serve").stdout(Stdio::piped()).stderr(tempfile::tempfile()?);
    if let Some(bytes) = memory_bytes {
        command.args(["--memory", &bytes.to_string()]);
    }
    let mut process = Process::spawn(&mut command)?;
    let mut line = String::new();
    BufReader::new(process.0.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
    ensure!(line.starts_with("ready"), "the host did not start");
    Ok(process)
}
