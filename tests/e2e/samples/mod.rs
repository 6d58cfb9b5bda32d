//! What earlier versions and this one have stored still opens: see `tests/samples`.

mod cluster;
mod coverage;
mod embedded;
mod unfinished;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::run;

/// Each has all that the one before it has.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Edition {
    Blocks,
    /// File volumes, S3, buckets, paused guests, a rotated key, zones and limits.
    Service,
}

const NEWEST: Edition = Edition::Service;

impl Edition {
    fn archive(self) -> PathBuf {
        let name = format!("tests/samples/{self:?}.tar.zst").to_lowercase();
        Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
    }
}

fn unpack(archive: &Path) -> TempDir {
    let sample = tempfile::Builder::new().prefix("coppice-").tempdir().unwrap();
    run(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(sample.path()));
    sample
}

/// Leaves out what is large or names this machine, and is made again when it is missing.
fn pack(sample: &Path, archive: &Path) {
    let left_out = ["LOG*", "ballast", "cache", "*.sock"].map(|name| format!("--exclude={name}"));
    let mut tar = Command::new("tar");
    run(tar.args(left_out).arg("-caSf").arg(archive).arg("-C").arg(sample).arg("."));
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    run(Command::new("cp").arg("-aT").args([from, to]));
}

fn check(archive: &Path, edition: Edition) {
    let sample = unpack(archive);
    if edition == NEWEST {
        coverage::check(sample.path());
    }
    embedded::check(sample.path(), edition);
    cluster::check(sample.path(), edition);
}

#[test]
fn the_samples_of_the_block_volume_release_open() {
    check(&Edition::Blocks.archive(), Edition::Blocks);
}

#[test]
fn the_samples_of_this_release_open() {
    check(&NEWEST.archive(), NEWEST);
}

/// `make samples` has it keep them.
#[test]
fn samples_that_are_written_now_open() {
    let (sample, scratch) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    embedded::write(sample.path());
    unfinished::write(&sample.path().join("embedded"));
    cluster::write(sample.path());
    let archive = scratch.path().join("sample.tar.zst");
    pack(sample.path(), &archive);
    check(&archive, NEWEST);
    if std::env::var_os("COPPICE_KEEP_SAMPLES").is_some() {
        fs::copy(archive, NEWEST.archive()).unwrap();
    }
}
