//! Clusters of real processes, and what befalls them.

mod cold;
mod commands;
mod ledger;
mod nodes;
mod outages;
mod secrets;
mod takeover;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::Value;

use crate::support::{Host, files_under, wait_until};

fn status(host: &Host) -> Value {
    host.api().get("/v1/status")
}

#[track_caller]
fn wait_for_three_replicas(host: &Host) {
    wait_until("no segment is short of replicas", || status(host)["short_segments"] == 0);
}

/// The `state` of each of the reference's attachments, oldest first.
fn attachment_states(host: &Host, reference: &str) -> Vec<String> {
    let info = host.json(&["info", reference]);
    let attachments = info["attachments"].as_array().unwrap().iter();
    attachments.map(|each| each["state"].as_str().unwrap().to_owned()).collect()
}

/// Kills the host, and loses its disk.
fn destroy(host: &mut Host) {
    host.kill();
    fs::remove_dir_all(host.data()).unwrap();
}

/// Flips one byte in each 4 KiB of every file, and returns how many it has flipped.
fn damage(directory: &Path) -> usize {
    let mut count = 0;
    for path in files_under(directory) {
        let Ok(file) = File::options().read(true).write(true).open(path) else { continue };
        for offset in (2048..file.metadata().unwrap().len()).step_by(4096) {
            let mut byte = [0];
            file.read_exact_at(&mut byte, offset).unwrap();
            file.write_all_at(&[!byte[0]], offset).unwrap();
            count += 1;
        }
    }
    count
}

fn bytes_under(directory: &Path) -> u64 {
    files_under(directory).iter().flat_map(fs::metadata).map(|file| file.len()).sum()
}
