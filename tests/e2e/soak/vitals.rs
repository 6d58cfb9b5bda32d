//! The figures that must stay flat.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::Site;
use crate::support::{MIB, files_under};

struct Measure {
    title: &'static str,
    /// Up to here caches and pools are still filling, which takes longer than a short run.
    warm: u64,
    /// What it may gain without being called a leak.
    slack: u64,
    take: fn(&Site) -> u64,
}

/// The host, node and mount are those that are spared.
const MEASURES: [Measure; 10] = [
    measure("host MiB", [32, 24], |site| resident_mib(site.hosts[0].pid())),
    measure("host fds", [100, 24], |site| entries(site.hosts[0].pid(), "fd")),
    measure("threads", [0, 16], |site| entries(site.hosts[0].pid(), "task")),
    measure("node MiB", [24, 12], |site| resident_mib(node(site))),
    measure("node fds", [0, 24], |site| entries(node(site), "fd")),
    measure("mount MiB", [0, 12], |site| resident_mib(mount(site))),
    measure("mount fds", [0, 8], |site| entries(mount(site), "fd")),
    measure("stored MiB", [0, 192], |site| stored_bytes(site) / MIB),
    measure("cache MiB", [32, 32], |site| disk_bytes(site.hosts[0].data()) / MIB),
    measure("etcd keys", [0, 100], catalog_keys),
];

const fn measure(title: &'static str, [warm, slack]: [u64; 2], take: fn(&Site) -> u64) -> Measure {
    Measure { title, warm, slack, take }
}

type Sample = [u64; MEASURES.len()];

pub struct Vitals {
    length: Duration,
    samples: Vec<(Duration, Sample)>,
    printed: usize,
}

impl Vitals {
    pub fn new(length: Duration) -> Self {
        println!("seconds{}", String::from_iter(MEASURES.map(|it| format!("{:>11}", it.title))));
        Self { length, samples: Vec::new(), printed: 0 }
    }

    /// Prints the medians of each minute.
    pub fn sample_if_due(&mut self, site: &Site, now: Duration) {
        let interval = (self.length / 400).max(Duration::from_secs(1));
        if self.samples.last().is_some_and(|(last, _)| now < *last + interval) {
            return;
        }
        self.samples.push((now, MEASURES.map(|measure| (measure.take)(site))));
        let line_seconds = (self.length.as_secs() / 4).clamp(1, 60);
        let fresh = &self.samples[self.printed..];
        if now.as_secs() / line_seconds > fresh[0].0.as_secs() / line_seconds {
            let cells = (0..MEASURES.len()).map(|index| format!("{:>11}", median(fresh, index)));
            println!("{:>7}{}", now.as_secs(), String::from_iter(cells));
            self.printed = self.samples.len();
        }
    }

    /// What is usual in the last quarter must not be far above the peak of the first half.
    pub fn assert_flat(&self) {
        let count = self.samples.len();
        let (early, late) = (&self.samples[..count.div_ceil(2)], &self.samples[count * 3 / 4..]);
        for (index, Measure { title, warm, slack, .. }) in MEASURES.iter().enumerate() {
            let peak = early.iter().map(|(_, sample)| sample[index]).max().unwrap();
            let usual = median(late, index);
            assert!(
                usual <= peak.max(*warm) + slack,
                "{title} grew from at most {peak} to {usual}"
            );
        }
    }
}

fn median(samples: &[(Duration, Sample)], index: usize) -> u64 {
    let mut values = Vec::from_iter(samples.iter().map(|(_, sample)| sample[index]));
    values.sort_unstable();
    values[values.len() / 2]
}

fn node(site: &Site) -> u32 {
    site.cluster.nodes[0].pid()
}

fn mount(site: &Site) -> u32 {
    site.world.mounts.lock()["files-0"].pid()
}

/// Without the program's own pages, which come and go with the machine's load.
fn resident_mib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).expect("it has died");
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024
}

fn entries(pid: u32, table: &str) -> u64 {
    fs::read_dir(format!("/proc/{pid}/{table}")).unwrap().count() as u64
}

fn disk_bytes(directory: &Path) -> u64 {
    files_under(directory).iter().flat_map(fs::metadata).map(|file| file.blocks() * 512).sum()
}

/// On all nodes and in the cold store.
pub fn stored_bytes(site: &Site) -> u64 {
    let nodes = site.cluster.nodes.iter().map(|node| node.data());
    nodes.chain([site.minio.bucket_directory().join("cold")]).map(|path| disk_bytes(&path)).sum()
}

fn catalog_keys(site: &Site) -> u64 {
    let keys = site.cluster.etcd.control(&["get", "--prefix", "--keys-only", "-w=json", "/"]);
    let reply: serde_json::Value = serde_json::from_str(&keys.unwrap()).unwrap();
    reply["count"].as_u64().unwrap()
}
