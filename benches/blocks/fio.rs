//! Loads over NBD.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::blocks::load::{Load, Sample};
use crate::system::{self, Process};

pub fn run(sockets: &[PathBuf], load: Load) -> Result<Sample> {
    let output = system::output(&mut command(sockets, load, &["--output-format=json"])?)?;
    // The nbd engine announces each connection ahead of the report.
    let json = output.find('{').map(|start| &output[start..]).context("fio gave no report")?;
    let report: Value = serde_json::from_str(json)?;
    let number =
        |path: &str| report["jobs"][0].pointer(path).and_then(Value::as_f64).unwrap_or(0.0);

    let requests = number("/read/total_ios") + number("/write/total_ios");
    let expected = load.requests * sockets.len() as u64;
    ensure!(requests >= expected as f64, "fio made {requests} requests of {expected}");
    // These are the times of the slowest job, and include its last flush.
    let seconds = number("/read/runtime").max(number("/write/runtime")) / 1e3;
    let latencies = ["read/clat_ns", "write/clat_ns", "sync/lat_ns"];
    let p99s = latencies.map(|kind| number(&format!("/{kind}/percentile/99.000000")) / 1e3);
    let p99_microseconds = p99s.into_iter().fold(0.0, f64::max);
    Ok(Sample { requests_per_second: requests / seconds, p99_microseconds })
}

/// Starts `load` in the background, held to a fixed rate.
pub fn start_paced(socket: PathBuf, load: Load, requests_per_second: u64) -> Result<Process> {
    let rate = format!("--rate_iops={requests_per_second}");
    Process::spawn(command(&[socket], load, &[&rate, "--norandommap"])?.stdout(Stdio::null()))
}

fn command(sockets: &[PathBuf], load: Load, options: &[&str]) -> Result<Command> {
    let direction = match load.read_percent {
        0 => "write",
        100 => "read",
        _ => "rw",
    };
    let mut fio = Command::new("fio");
    fio.args(["--ioengine=nbd", "--thread", "--group_reporting", "--end_fsync=1"]).args(options);
    fio.args([
        format!("--rw={}{direction}", if load.is_random { "rand" } else { "" }),
        format!("--rwmixread={}", load.read_percent),
        format!("--bs={}", load.block_bytes),
        format!("--iodepth={}", load.depth),
        // The nbd engine sends nothing for `--fdatasync`.
        format!("--fsync={}", load.flush_period),
        format!("--size={}", load.span_bytes),
        format!("--io_size={}", load.total_bytes()),
        format!("--randseed={}", load.seed),
    ]);
    for socket in sockets {
        // Only our own file names go into the URI, so nothing needs escaping.
        let (directory, name) = socket.parent().zip(socket.file_name()).context("not a socket")?;
        let uri = format!("--uri=nbd+unix:///?socket={}", name.display());
        fio.current_dir(directory).args(["--name=load", &uri]);
    }
    Ok(fio)
}
