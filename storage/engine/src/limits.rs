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
    /// Shares out a memory budget, for a disk of a given size.
    pub fn new(memory_bytes: u64, disk_bytes: u64) -> Result<Self, Error> {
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
                open_bytes: (memory_bytes / 8).min(128 * MIB),
            },
            volumes: VolumeLimits {
                node_cache_bytes: memory_bytes * 3 / 8,
                fanout: 256,
                tail_bytes: segment_bytes / 2..=(backlog_bytes_max / 4).min(4 * segment_bytes),
                backlog_bytes_max,
                pending_depth_max: 16,
            },
            buffer_bytes: memory_bytes / 4,
        })
    }
}
