//! Real hosts and small clients, for the end-to-end tests and the benchmark. Failures panic.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a failure here is a failed test")]
#![allow(dead_code, unused_imports, reason = "the tests and the benchmark each use a part")]

mod api;
mod cluster;
mod fuse;
mod guest;
mod host;
mod keeper;
mod mount;
mod nbd;
mod s3;

use std::path::Path;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use api::Api;
pub use cluster::{Cluster, Node, files_under};
pub use fuse::Mount;
pub use guest::Guests;
pub use host::Host;
pub use mount::LoopMount;
pub use nbd::{Nbd, NbdCommand};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
pub use s3::{S3_ARGUMENT, S3Access, S3Client};

pub const BINARY: &str = env!("CARGO_BIN_EXE_coppice");
/// Reached only by a hang, however loaded the machine is.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

pub fn output(command: &mut Command) -> Output {
    command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"))
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = output(command);
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(status.success(), "{command:?}: {status}\n{stdout}{stderr}");
    stdout.into_owned()
}

/// The standard error of a command that must fail, and not by a panic or a signal.
#[track_caller]
pub fn fail(command: &mut Command) -> String {
    let Output { status, stderr, .. } = output(command);
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(matches!(status.code(), Some(1..=100)), "{command:?}: {status}\n{stderr}");
    stderr.into_owned()
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

/// Bytes that do not compress, the same for the same seed.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

pub fn nbd_uri(socket: &Path) -> String {
    format!("nbd+unix:///?socket={}", socket.display())
}

#[track_caller]
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
