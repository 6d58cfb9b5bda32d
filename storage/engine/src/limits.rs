use std::time::Duration;

use coppice_log::SegmentLimits;
use coppice_volume::VolumeLimits;

use crate::Error;

const MIB: u64 = 1 << 20;
pub(crate) const MEMORY_BYTES_MIN: u64 = 32 * MIB;

/// Every bound that the engine keeps to.
#[derive(Clone, Debug)]
pub struct Limits {
    pub segments: SegmentLimits,
    pub volumes: VolumeLimits,
    /// For the request buffers of all front ends.
    pub buffer_bytes: u64,
}

impl Limits {
    /// For a host whose directory, on a disk of `disk_bytes`, is only a cache.
    pub fn cluster(memory_bytes: u64, disk_bytes: u64, cache_bytes: u64) -> Result<Self, Error> {
        let mut limits = Self::embedded(memory_bytes, u64::MAX, cache_bytes.min(disk_bytes / 2))?;
        // A takeover reads the unfolded log over the network.
        let tail = limits.volumes.tail_bytes;
        limits.volumes.tail_bytes = *tail.start()..=(*tail.end()).min(128 * MIB);
        Ok(limits)
    }

    /// Shares out a memory budget, for segments on a disk of `disk_bytes`.
    pub fn embedded(memory_bytes: u64, disk_bytes: u64, cache_bytes: u64) -> Result<Self, Error> {
        if memory_bytes < MEMORY_BYTES_MIN {
            return Err(Error::TooLittleMemory);
        }
        // A small disk gets small segments, or their waste and the cleaner's room would fill it.
        let segment_bytes = (disk_bytes / 64).clamp(2 * MIB, 64 * MIB);
        // A 4 KiB write takes about 100 bytes in a delta, so this is a tenth of the budget. The cap
        // keeps recovery quick.
        let backlog_bytes_max = (4 * memory_bytes).min(2048 * MIB);
        Ok(Self {
            segments: SegmentLimits {
                segment_bytes: segment_bytes as u32,
                reserve_bytes: 3 * segment_bytes + 8 * MIB,
                queue_bytes: (memory_bytes / 16).min(16 * MIB),
                // Its index takes a five-hundredth of this in memory.
                cache_bytes: cache_bytes.min(disk_bytes / 4).min(memory_bytes.saturating_mul(32)),
                open_bytes: (memory_bytes / 8).min(128 * MIB),
            },
            volumes: VolumeLimits {
                node_cache_bytes: memory_bytes * 3 / 8,
                fanout: 256,
                tail_bytes: segment_bytes / 2..=(backlog_bytes_max / 4).min(4 * segment_bytes),
                backlog_bytes_max,
                pending_depth_max: 16,
                outage_max: Duration::from_secs(600),
            },
            buffer_bytes: memory_bytes / 4,
        })
    }
}
