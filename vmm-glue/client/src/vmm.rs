//! What each VMM asks of a back end, as its source has it.

use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
use vhost::vhost_user::message::VHOST_USER_CONFIG_OFFSET;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::*;

use crate::Options;
use crate::feature::*;

/// Whose messages the client sends, and in whose order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vmm {
    Qemu,
    Firecracker,
    CloudHypervisor,
}

impl Vmm {
    pub(crate) fn protocol_features(self) -> Protocol {
        let usual = Protocol::CONFIG
            | Protocol::MQ
            | Protocol::REPLY_ACK
            | Protocol::CONFIGURE_MEM_SLOTS
            | Protocol::INFLIGHT_SHMFD;
        match self {
            Self::Qemu => usual,
            Self::Firecracker => Protocol::CONFIG,
            Self::CloudHypervisor => usual | Protocol::LOG_SHMFD,
        }
    }

    /// Where it takes the configuration space to start.
    pub(crate) fn config_offset(self) -> u32 {
        if self == Self::CloudHypervisor { VHOST_USER_CONFIG_OFFSET } else { 0 }
    }
}

impl Options {
    /// One ring of 256. It asks for flushes only with the cache type `Writeback`.
    pub fn firecracker(is_writeback: bool) -> Self {
        let features = READ_ONLY | EVENT_INDEX | if is_writeback { FLUSH } else { 0 };
        Self { vmm: Vmm::Firecracker, features, depth: 64, ..Self::default() }
    }

    /// Rings of 128.
    pub fn cloud_hypervisor(queues: usize) -> Self {
        let others = [
            VIRTIO_BLK_F_SIZE_MAX,
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_GEOMETRY,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_TOPOLOGY,
            VIRTIO_BLK_F_CONFIG_WCE,
            VIRTIO_F_IN_ORDER,
            VIRTIO_F_ORDER_PLATFORM,
            VIRTIO_F_NOTIFICATION_DATA,
        ];
        let usual = READ_ONLY | FLUSH | DISCARD | WRITE_ZEROES | INDIRECT | EVENT_INDEX;
        let features = others.iter().fold(usual, |bits, bit| bits | 1 << bit);
        let features = features | if queues > 1 { MULTI_QUEUE } else { 0 };
        Self { vmm: Vmm::CloudHypervisor, features, queues, depth: 32, ..Self::default() }
    }
}
