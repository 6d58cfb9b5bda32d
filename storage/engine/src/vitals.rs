//! What a host can tell of itself without the catalog.

use coppice_bucket::BucketMirror;
use coppice_runtime::CacheReading;

use crate::Engine;

#[derive(Clone, Debug)]
pub struct Vitals {
    pub caches: Vec<(&'static str, CacheReading)>,
    /// What users may still write, if that is known.
    pub spare_bytes: Option<u64>,
    /// Folding, reclaiming or repair has ended, and only a restart brings it back.
    pub has_lost_a_task: bool,
    pub reaches_catalog: bool,
    pub has_enough_zones: bool,
}

/// Summed over the volumes on buckets that this host has open, as it keeps each that is behind.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteBack {
    pub pending_files: u64,
    pub pending_bytes: u64,
    pub failing_volumes: u64,
}

impl Engine {
    /// Waits for nothing.
    pub fn vitals(&self) -> Vitals {
        let (volumes, cluster) = (&self.0.volumes, self.0.cluster.as_ref());
        let mut caches = vec![
            ("tree", volumes.forest().cache_reading()),
            ("bucket", self.0.buckets.cache_reading()),
        ];
        caches.extend(volumes.segments().cache_reading().map(|reading| ("disk", reading)));
        Vitals {
            caches,
            spare_bytes: volumes.segments().spare_bytes(&coppice_log::ZoneSet::default()).ok(),
            has_lost_a_task: self.0.background.iter().any(|task| task.is_finished()),
            reaches_catalog: cluster.is_none_or(|cluster| cluster.presence.is_in_touch()),
            has_enough_zones: cluster.is_none_or(|cluster| cluster.zones.can_write()),
        }
    }

    /// It may wait for as long as a volume cannot be read.
    pub async fn write_back(&self) -> WriteBack {
        let mut sum = WriteBack::default();
        let owners = self.0.files.owners();
        let mirrors = Vec::from_iter(owners.into_iter().filter_map(|it| BucketMirror::of(&it)));
        for mirror in mirrors.into_iter().filter(BucketMirror::is_source) {
            let Ok(status) = mirror.status().await else {
                sum.failing_volumes += 1;
                continue;
            };
            sum.pending_files += status.pending_files;
            sum.pending_bytes += status.pending_bytes;
            sum.failing_volumes +=
                u64::from(status.pending_files > 0 && status.last_error.is_some());
        }
        sum
    }
}
