//! A bucket in MinIO, mounted by Coppice, rclone and s3fs, each with its default settings.

mod reading;
mod sides;

use std::time::Duration;

use self::reading::{large_file, small_files};
use crate::runner::{Case, case};

const LATENCY: Duration = Duration::from_millis(20);

pub fn cases() -> Vec<Case> {
    vec![
        case("buckets/small", |bench| small_files(bench, 10_000, None)),
        // The peers would take a quarter of an hour for 10,000.
        case("buckets/small-20ms", |bench| small_files(bench, 400, Some(LATENCY))),
        case("buckets/large", |bench| large_file(bench, None)),
        case("buckets/large-20ms", |bench| large_file(bench, Some(LATENCY))),
    ]
}
