//! Reading small files and a large one.

use std::fs;
use std::time::Duration;

use anyhow::Result;

use crate::bench::{Bench, MIB, interleave, median};
use crate::buckets::sides::{Cost, SIDES, Store};
use crate::report::Row;
use crate::support::noise;

const FILES_PER_DIRECTORY: u64 = 12;
const DIRECTORIES_PER_DIRECTORY: u64 = 8;

/// Coppice's median against the better peer's, and their requests if those were counted.
fn compare(measure: &str, costs: [Vec<Cost>; 3], speedup: f64) -> Row {
    let times = costs.each_ref().map(|side| median(side.iter().map(|cost| cost.milliseconds)));
    let peer = if times[1] <= times[2] { 1 } else { 2 };
    let requests = costs.map(|side| median(side.iter().filter_map(|cost| cost.requests)));
    let row = Row::timed_beside(measure, times[0], (SIDES[peer], times[peer]), speedup);
    match requests[0].is_nan() {
        true => row,
        false => row.noting("requests", SIDES.into_iter().zip(requests)),
    }
}

pub fn small_files(bench: &Bench, files: u64, latency: Option<Duration>) -> Result<Vec<Row>> {
    let (store, files) = (Store::start(bench, latency)?, bench.scaled(files));
    for file in 0..files {
        let (mut number, mut directory) = (file / FILES_PER_DIRECTORY, bench.scratch.join("data"));
        while number > 0 {
            directory.push(format!("d{}", number % DIRECTORIES_PER_DIRECTORY));
            number /= DIRECTORIES_PER_DIRECTORY;
        }
        fs::create_dir_all(&directory)?;
        let text = hex::encode(noise(file, 500 + (file * 7919 % 8000) as usize));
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
    let mut rows = vec![
        compare(&format!("cold `find`, {files} files"), finds, 2.0),
        compare(&format!("cold `grep -r`, {files} files"), pass(0), 3.0),
        compare(&format!("warm `grep -r`, {files} files"), pass(1), 10.0),
    ];
    let ready = store.mount(0)?.ready;
    rows.push(Row::limited("mount ready, ms", ready.milliseconds, 100.0));
    // With none, the bucket's size cannot matter.
    rows.extend(ready.requests.map(|count| Row::limited("mount ready, requests", count, 1.0)));
    Ok(rows)
}

pub fn large_file(bench: &Bench, latency: Option<Duration>) -> Result<Vec<Row>> {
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
    let mounted = compare(&measure, [coppice, rclone, s3fs], 2.0);
    let downloaded = Row::timed_beside(&measure, own, ("s5cmd's download", download), 0.8);
    Ok(Row::either(mounted, downloaded).into())
}
