//! A bucket in MinIO, mounted by Coppice, rclone and s3fs, each with its default settings. It prints
//! a Markdown table.
//!
//! `cargo bench --bench buckets -- --help` lists the options.

#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/bench.rs"]
mod bench;
#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/report.rs"]
mod report;
#[path = "../support/runner.rs"]
mod runner;
mod sides;
#[path = "../../tests/support/mod.rs"]
mod support;
#[allow(dead_code, reason = "each benchmark uses a part")]
#[path = "../support/system.rs"]
mod system;

use std::fs;
use std::time::Duration;

use anyhow::Result;

use crate::bench::{Bench, MIB, interleave, median};
use crate::report::{Row, Target};
use crate::runner::case;
use crate::sides::{Cost, SIDES, Store};

const LATENCY: Duration = Duration::from_millis(20);
const FILES_PER_DIRECTORY: u64 = 12;
const DIRECTORIES_PER_DIRECTORY: u64 = 8;

/// Coppice's median against the better peer's, and their requests if those were counted.
fn compare(measure: &str, costs: [Vec<Cost>; 3], speedup: f64) -> Vec<Row> {
    let times = costs.each_ref().map(|side| median(side.iter().map(|cost| cost.milliseconds)));
    let peer = if times[1] <= times[2] { 1 } else { 2 };
    let target = Target::AtMost((1000.0 / speedup).floor() / 1000.0);
    let mut rows =
        vec![Row::new(&format!("{measure}, ms"), times[0], (SIDES[peer], times[peer]), target)];
    let requests = costs.map(|side| median(side.iter().filter_map(|cost| cost.requests)));
    for peer in (1..3).filter(|peer| !requests[*peer].is_nan()) {
        let reference = (SIDES[peer], requests[peer]);
        rows.push(Row::new(&format!("{measure}, requests"), requests[0], reference, Target::Unset));
    }
    rows
}

fn small_files(bench: &Bench, files: u64, latency: Option<Duration>) -> Result<Vec<Row>> {
    let (store, files) = (Store::start(bench, latency)?, bench.scaled(files));
    for file in 0..files {
        let (mut number, mut directory) = (file / FILES_PER_DIRECTORY, bench.scratch.join("data"));
        while number > 0 {
            directory.push(format!("d{}", number % DIRECTORIES_PER_DIRECTORY));
            number /= DIRECTORIES_PER_DIRECTORY;
        }
        fs::create_dir_all(&directory)?;
        let text = hex::encode(support::noise(file, 500 + (file * 7919 % 8000) as usize));
        fs::write(directory.join(format!("f{file}")), text)?;
    }
    store.upload()?;
    let finds = interleave(bench.rounds, |side, _| {
        let _mount = store.mount(side)?;
        store.time(&format!("test $(find m -type f | wc -l) = {files}"))
    })?;
    let grep = format!("test $(grep -rL absent m | wc -l) = {files}");
    let greps: [_; 3] = interleave(bench.rounds, |side, _| {
        let _mount = store.mount(side)?;
        Ok([store.time(&grep)?, store.time(&grep)?])
    })?;
    let pass =
        |index: usize| greps.each_ref().map(|side| side.iter().map(|costs| costs[index]).collect());
    let mut rows = compare(&format!("cold `find`, {files} files"), finds, 2.0);
    rows.extend(compare(&format!("cold `grep -r`, {files} files"), pass(0), 3.0));
    rows.extend(compare(&format!("warm `grep -r`, {files} files"), pass(1), 10.0));
    let ready = store.mount(0)?.ready;
    rows.push(Row::limited("mount ready, ms", ready.milliseconds, 100.0));
    // With none, the bucket's size cannot matter.
    rows.extend(ready.requests.map(|count| Row::limited("mount ready, requests", count, 1.0)));
    Ok(rows)
}

fn large_file(bench: &Bench, latency: Option<Duration>) -> Result<Vec<Row>> {
    let (store, bytes) = (Store::start(bench, latency)?, bench.scaled(512 * MIB));
    store.time(&format!("mkdir data; head -c {bytes} /dev/urandom >data/large"))?;
    store.upload()?;
    let [coppice, rclone, s3fs, s5cmd] = interleave(bench.rounds, |side, _| match side {
        3 => store
            .time("rm -f copy; s5cmd --endpoint-url $AWS_ENDPOINT_URL cp s3://bucket/large copy"),
        _ => store.mount(side).and_then(|_mount| store.time("dd if=m/large of=/dev/null bs=1M")),
    })?;
    let measure = format!("cold read of {} MiB", bytes / MIB);
    let [own, download] =
        [&coppice, &s5cmd].map(|side| median(side.iter().map(|cost| cost.milliseconds)));
    let mut rows = compare(&measure, [coppice, rclone, s3fs], 2.0);
    let measure = format!("{measure}, ms (either target will do)");
    rows.push(Row::new(&measure, own, ("s5cmd's download", download), Target::AtMost(1.25)));
    Ok(rows)
}

fn main() -> Result<()> {
    runner::run(vec![
        case("buckets/small", |bench| small_files(bench, 10_000, None)),
        // The peers would take a quarter of an hour for 10,000.
        case("buckets/small-20ms", |bench| small_files(bench, 400, Some(LATENCY))),
        case("buckets/large", |bench| large_file(bench, None)),
        case("buckets/large-20ms", |bench| large_file(bench, Some(LATENCY))),
    ])
}
