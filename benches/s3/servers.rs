//! Both servers, with their data on the same disk, and the load that is put on them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use coppice_testbed::Minio;

use crate::bench::Bench;
use crate::support::{Host, S3_ARGUMENT, S3Access, S3Client};

pub struct Servers {
    /// Coppice, then MinIO. Each has the empty bucket `bucket`.
    pub sides: [S3Access; 2],
    _processes: (Host, Minio),
}

pub fn coppice(bench: &Bench) -> (Host, S3Access) {
    let host = Host::start_at(bench.scratch.join("coppice"), &[S3_ARGUMENT]);
    let access = host.s3();
    access.connect().ok("PUT /bucket", b"");
    (host, access)
}

impl Servers {
    pub fn start(bench: &Bench) -> Result<Self> {
        let ((host, ours), minio) = (coppice(bench), Minio::start_in(bench.scratch)?);
        let keys = Minio::environment(minio.address());
        let [key_id, secret] =
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| keys[name].clone());
        Ok(Self {
            sides: [ours, S3Access { address: minio.address(), key_id, secret }],
            _processes: (host, minio),
        })
    }
}

/// Does `work` for each index below `count`, on a thread for each worker. Returns how many a second.
pub fn rate_of<W: Send>(workers: Vec<W>, count: u64, work: impl Fn(&mut W, u64) + Sync) -> f64 {
    let (next, start) = (AtomicU64::new(0), Instant::now());
    let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < count);
    std::thread::scope(|scope| {
        for mut worker in workers {
            let (take, work) = (&take, &work);
            scope
                .spawn(move || std::iter::from_fn(take).for_each(|index| work(&mut worker, index)));
        }
    });
    count as f64 / start.elapsed().as_secs_f64()
}

pub fn rate(
    server: &S3Access,
    connections: usize,
    count: u64,
    work: impl Fn(&mut S3Client, u64) + Sync,
) -> f64 {
    rate_of((0..connections).map(|_| server.connect()).collect(), count, work)
}
