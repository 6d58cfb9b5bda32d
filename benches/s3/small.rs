//! Small objects and listings.

use anyhow::Result;

use crate::bench::{Bench, interleave, median};
use crate::report::{Row, Target};
use crate::s3::servers::{self, Servers, rate};
use crate::support::{S3Client, noise};

const CONNECTIONS: usize = 16;
const OBJECT_BYTES: usize = 4096;
const PAGE_KEYS: u64 = 1000;

fn list(client: &mut S3Client, bucket: &str, parameters: &str, keys: u64) {
    let page = client.ok(&format!("GET /{bucket}?list-type=2&{parameters}"), b"");
    let start = String::from_utf8_lossy(&page[..page.len().min(1000)]);
    assert!(start.contains(&format!("<KeyCount>{keys}<")), "{start}");
}

pub fn requests(bench: &Bench) -> Result<Vec<Row>> {
    let (servers, count, body) =
        (Servers::start(bench)?, bench.scaled(8000), noise(1, OBJECT_BYTES));
    let samples = interleave::<_, 2>(bench.rounds, |side, round| {
        let server = &servers.sides[side];
        let path = |index| format!("/bucket/r{round}/{:06}", index % count);
        Ok([
            rate(server, CONNECTIONS, count, |client, index| {
                drop(client.ok(&format!("PUT {}", path(index)), &body))
            }),
            rate(server, CONNECTIONS, 3 * count, |client, index| {
                assert!(client.ok(&format!("GET {}", path(index)), b"") == body);
            }),
            rate(server, CONNECTIONS, 3 * count, |client, index| {
                drop(client.ok(&format!("HEAD {}", path(index)), b""))
            }),
            rate(server, 2, bench.scaled(64), |client, _| {
                list(client, "bucket", &format!("prefix=r{round}%2F"), count.min(PAGE_KEYS));
            }),
        ])
    })?;
    let measures = [
        ("PUTs of 4 KiB, per second", 3.0),
        ("GETs of 4 KiB, per second", 2.0),
        ("HEADs, per second", 2.0),
        ("pages of 1,000 keys, per second", 2.0),
    ];
    let row = |(index, (measure, target))| {
        let [ours, theirs] =
            samples.each_ref().map(|side| median(side.iter().map(|it: &[f64; 4]| it[index])));
        Row::beside(measure, ours, ("MinIO", theirs), Target::AtLeast(target))
    };
    Ok(measures.into_iter().enumerate().map(row).collect())
}

/// All keys are in one directory, and each page of the large bucket is read once.
pub fn million_keys(bench: &Bench) -> Result<Vec<Row>> {
    let ((_host, server), pages) = (servers::coppice(bench), bench.scaled(1000));
    server.connect().ok("PUT /thousand", b"");
    let buckets = [("bucket", pages), ("thousand", 1)];
    for (bucket, pages) in buckets {
        rate(&server, 64, pages * PAGE_KEYS, |client, index| {
            drop(client.ok(&format!("PUT /{bucket}/k{index:07}"), b""))
        });
    }
    let [large, small] = interleave(bench.rounds, |side, round| {
        let ((bucket, pages), count) = (buckets[side], bench.scaled(300));
        let pages_per_second = rate(&server, 1, count, |client, index| {
            let page = (round * count + index) * 379 % pages;
            list(client, bucket, &format!("start-after=k{page:04}"), PAGE_KEYS);
        });
        Ok(1e3 / pages_per_second)
    })?;
    let reference = ("a bucket of 1,000 keys", median(small));
    Ok(vec![Row::new("a page of 1,000 keys, ms", median(large), reference, Target::AtMost(1.25))])
}
