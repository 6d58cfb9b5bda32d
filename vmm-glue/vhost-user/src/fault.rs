use std::io;

use crate::config::{MEMORY_REGIONS_MAX, QUEUE_SIZE_MAX, QUEUES_MAX};
use crate::request::BrokenChain;

/// Why a connection was ended.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("there is no queue {0}: give the disk at most {QUEUES_MAX} queues")]
    NoSuchQueue(u32),
    #[error("a queue's size must be a power of two up to {QUEUE_SIZE_MAX}, not {0}")]
    QueueSize(u32),
    #[error("a ring is outside shared memory: start the VMM with all guest memory shared")]
    RingOutsideMemory,
    #[error("guest memory has more than {MEMORY_REGIONS_MAX} regions")]
    TooManyRegions,
    #[error("the front end removed a memory region that it had not added")]
    NoSuchRegion,
    #[error("the file behind guest memory is shorter than the memory")]
    MemoryTruncated,
    #[error("the record of requests in flight is not one that this version made: restart the VM")]
    ForeignRecord,
    #[error("the log of dirty pages must be a whole memfd that is sealed against shrinking")]
    UnsealedLog,
    #[error("the driver offered descriptor {0}, which is out of range or already in use")]
    BadHead(u16),
    #[error("the front end closed a queue's kick descriptor")]
    KickClosed,
    #[error("the front end asked for {0}, which this back end does not offer")]
    NotOffered(&'static str),
    #[error("the connection is closing")]
    Closing,
    #[error(transparent)]
    Chain(#[from] BrokenChain),
    #[error("the driver broke its ring: {0}")]
    Ring(#[from] virtio_queue::Error),
    #[error("cannot map shared memory: {0}")]
    Mapping(#[from] vm_memory::mmap::FromRangesError),
    #[error("invalid memory table: {0}")]
    Regions(#[from] vm_memory::GuestRegionCollectionError),
    #[error(transparent)]
    Memory(#[from] vm_memory::GuestMemoryError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rustix::io::Errno> for Fault {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl From<Fault> for vhost::vhost_user::Error {
    fn from(fault: Fault) -> Self {
        Self::ReqHandlerError(io::Error::other(fault))
    }
}
