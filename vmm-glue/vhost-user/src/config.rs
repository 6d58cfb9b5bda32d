//! What the disk tells its driver about itself: features, limits and configuration space.

use std::mem::offset_of;

use coppice_device::{BLOCK_BYTES, SECTOR_BYTES};
use vhost::vhost_user::VhostUserVirtioFeatures;
use vhost::vhost_user::message::VHOST_USER_CONFIG_OFFSET;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

/// QEMU asks for one queue per virtual CPU. A queue that is not started costs nothing.
pub(crate) const QUEUES_MAX: u16 = 256;
pub(crate) const QUEUE_SIZE_MAX: u16 = 1024;
pub(crate) const MEMORY_REGIONS_MAX: usize = 256;
pub(crate) const ZERO_RANGES_MAX: u32 = 32;
/// With its header and status, a request fits the usual ring of 128 without an indirect table.
const SEGMENTS_MAX: u32 = 126;
/// 2 GiB, which drivers can count in 32 bits. Longer ranges are served too.
const ZERO_SECTORS_MAX: u32 = 1 << 22;

/// The feature bits that both sides have.
#[derive(Clone, Copy, Default)]
pub(crate) struct Features(pub u64);

impl Features {
    /// CONFIG_WCE is left out on purpose. Front ends repeat the features to a restarted back end
    /// but not the writeback toggle, so write-through would silently turn into write-back.
    pub fn offered(read_only: bool) -> Self {
        let always = [
            VIRTIO_F_VERSION_1,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_RING_F_INDIRECT_DESC,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_FLUSH,
            VIRTIO_BLK_F_MQ,
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_TOPOLOGY,
        ];
        let access: &[u32] = if read_only {
            &[VIRTIO_BLK_F_RO]
        } else {
            &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES]
        };
        let protocol =
            (VhostUserVirtioFeatures::PROTOCOL_FEATURES | VhostUserVirtioFeatures::LOG_ALL).bits();
        Self(always.iter().chain(access).fold(protocol, |bits, bit| bits | 1 << bit))
    }

    pub fn has(self, bit: u32) -> bool {
        self.0 & 1 << bit != 0
    }

    /// A driver that cannot flush takes every completed write to be durable.
    pub fn writes_through(self) -> bool {
        !self.has(VIRTIO_BLK_F_FLUSH)
    }

    pub fn logs_dirty_pages(self) -> bool {
        self.0 & VhostUserVirtioFeatures::LOG_ALL.bits() != 0
    }

    /// Whether rings wait for SET_VRING_ENABLE.
    pub fn rings_start_disabled(self) -> bool {
        self.0 & VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits() != 0
    }
}

/// `length` bytes of configuration space. Fields of features that we lack read as zeroes.
pub(crate) fn read(size_bytes: u64, offset: u32, length: u32) -> Vec<u8> {
    let block_sectors = (BLOCK_BYTES / SECTOR_BYTES) as u32;
    let mut space = [0; size_of::<virtio_blk_config>()];
    macro_rules! set {
        ($field:ident, $value:expr) => {
            let bytes = $value.to_le_bytes();
            space[offset_of!(virtio_blk_config, $field)..][..bytes.len()].copy_from_slice(&bytes);
        };
    }
    set!(capacity, size_bytes / SECTOR_BYTES);
    set!(seg_max, SEGMENTS_MAX);
    set!(blk_size, SECTOR_BYTES as u32);
    set!(physical_block_exp, block_sectors.ilog2() as u8);
    set!(min_io_size, block_sectors as u16);
    set!(wce, 1u8);
    set!(num_queues, QUEUES_MAX);
    set!(max_discard_sectors, ZERO_SECTORS_MAX);
    set!(max_discard_seg, ZERO_RANGES_MAX);
    set!(discard_sector_alignment, block_sectors);
    set!(max_write_zeroes_sectors, ZERO_SECTORS_MAX);
    set!(max_write_zeroes_seg, ZERO_RANGES_MAX);
    set!(write_zeroes_may_unmap, 1u8);
    // Cloud Hypervisor counts from where virtio-mmio puts this space; QEMU and Firecracker from 0.
    let offset = offset.checked_sub(VHOST_USER_CONFIG_OFFSET).unwrap_or(offset);
    let padded = space.into_iter().chain(std::iter::repeat(0));
    padded.skip(offset as usize).take(length as usize).collect()
}
