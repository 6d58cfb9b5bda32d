//! The VMM's part: negotiation, shared memory and reconnection.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag, VhostUserInflight};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};

use crate::queue::DESCRIPTORS_PER_SLOT;
use crate::ring::FRONT_END_BASE;
use crate::{Error, Queue, Result, Ring, Vmm};

/// Up to the fields for writing zeroes, which is what Firecracker and Cloud Hypervisor read.
const CONFIG_BYTES: usize = 60;

/// Bits of [`Options::features`].
pub mod feature {
    use virtio_bindings::{virtio_blk, virtio_config, virtio_ring};

    pub const READ_ONLY: u64 = 1 << virtio_blk::VIRTIO_BLK_F_RO;
    pub const FLUSH: u64 = 1 << virtio_blk::VIRTIO_BLK_F_FLUSH;
    pub const MULTI_QUEUE: u64 = 1 << virtio_blk::VIRTIO_BLK_F_MQ;
    pub const DISCARD: u64 = 1 << virtio_blk::VIRTIO_BLK_F_DISCARD;
    pub const WRITE_ZEROES: u64 = 1 << virtio_blk::VIRTIO_BLK_F_WRITE_ZEROES;
    pub const INDIRECT: u64 = 1 << virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
    pub const EVENT_INDEX: u64 = 1 << virtio_ring::VIRTIO_RING_F_EVENT_IDX;
    pub(crate) const REQUIRED: u64 = 1 << virtio_config::VIRTIO_F_VERSION_1
        | vhost::vhost_user::VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub vmm: Vmm,
    pub queues: usize,
    /// Slots in each queue.
    pub depth: usize,
    /// The size of each slot's buffer. Pages that are never touched cost nothing.
    pub buffer_bytes: usize,
    /// The [`feature`]s to accept, where the back end offers them.
    pub features: u64,
    /// Whether to keep the back end's record of requests in flight, if it offers one, as QEMU does.
    pub track_in_flight: bool,
}

impl Default for Options {
    fn default() -> Self {
        use feature::*;
        let features =
            READ_ONLY | FLUSH | MULTI_QUEUE | DISCARD | WRITE_ZEROES | INDIRECT | EVENT_INDEX;
        Self {
            vmm: Vmm::Qemu,
            queues: 1,
            depth: 32,
            buffer_bytes: 1 << 20,
            features,
            track_in_flight: true,
        }
    }
}

pub struct Client {
    /// Each may be driven by a thread of its own.
    pub queues: Vec<Queue>,
    /// The control connection, for tests that send messages of their own.
    pub front_end: Frontend,
    /// The file behind all of guest memory.
    pub memory_file: File,
    path: PathBuf,
    options: Options,
    features: u64,
    ring_size: u16,
    in_flight: Option<(VhostUserInflight, File)>,
}

impl Client {
    pub fn connect(path: impl AsRef<Path>, mut options: Options) -> Result<Self> {
        let Options { depth, buffer_bytes, .. } = options;
        let ring_size = u16::try_from((depth * DESCRIPTORS_PER_SLOT).next_power_of_two());
        let ring_size = ring_size.or(Err(Error::TooDeep(depth)))?;
        let ring_bytes = Ring::bytes(ring_size);
        let queue_bytes = ring_bytes + depth as u64 * Queue::slot_bytes(buffer_bytes);
        let memory_bytes = options.queues as u64 * queue_bytes;

        let memory_file = memfd_create("guest", MemfdFlags::CLOEXEC).map_err(io::Error::from)?;
        let memory_file = File::from(memory_file);
        memory_file.set_len(memory_bytes)?;
        let backing = Some(FileOffset::new(memory_file.try_clone()?, 0));
        let region = (GuestAddress(0), memory_bytes as usize, backing);
        let memory = GuestMemoryMmap::from_ranges_with_files([region])?;

        let path = path.as_ref().to_owned();
        let (socket, front_end, features) = negotiate(&path, &mut options)?;
        let event_index = features & feature::EVENT_INDEX != 0;
        let queue = |index| {
            let address = index as u64 * queue_bytes;
            let ring = Ring::new(memory.clone(), address, ring_size, event_index, socket.clone())?;
            Ok(Queue::new(ring, address + ring_bytes, depth, buffer_bytes))
        };
        let queues = (0..options.queues).map(queue).collect::<Result<_>>()?;
        let in_flight = None;
        let mut client =
            Self { queues, front_end, memory_file, path, options, features, ring_size, in_flight };
        // Like the VMMs, it reads this before the driver has chosen its features.
        client.config::<CONFIG_BYTES>(options.vmm.config_offset())?;
        client.start(&socket)?;
        Ok(client)
    }

    /// Connects again after [`Error::Disconnected`]. Outstanding requests are left on the rings
    /// for the new back end to find.
    pub fn reconnect(&mut self) -> Result<()> {
        let (socket, front_end, _) = negotiate(&self.path, &mut self.options)?;
        self.front_end = front_end;
        self.start(&socket)
    }

    /// The [`feature`]s that both sides have.
    pub fn features(&self) -> u64 {
        self.features
    }

    /// Bytes of the device's configuration space.
    pub fn config<const N: usize>(&mut self, offset: u32) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        let mut flags = VhostUserConfigFlags::empty();
        flags.set(VhostUserConfigFlags::WRITABLE, self.options.vmm != Vmm::Qemu);
        let (_, reply) = self.front_end.get_config(offset, N as u32, flags, &bytes)?;
        bytes.copy_from_slice(&reply);
        Ok(bytes)
    }

    pub fn size_bytes(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.config(self.options.vmm.config_offset())?) * 512)
    }

    /// All of guest memory, as the back end is told of it.
    pub fn memory_region(&self) -> Result<VhostUserMemoryRegionInfo> {
        Ok(VhostUserMemoryRegionInfo {
            guest_phys_addr: 0,
            memory_size: self.memory_file.metadata()?.len(),
            userspace_addr: FRONT_END_BASE,
            mmap_offset: 0,
            mmap_handle: self.memory_file.as_raw_fd(),
        })
    }

    /// The file in which the back end records its requests in flight.
    pub fn in_flight_file(&self) -> Option<&File> {
        self.in_flight.as_ref().map(|(_, file)| file)
    }

    fn start(&mut self, socket: &Arc<UnixStream>) -> Result<()> {
        let (vmm, indexes) = (self.options.vmm, 0..self.queues.len());
        self.front_end.set_features(self.features)?;
        if vmm == Vmm::Qemu {
            self.share_in_flight()?;
        }
        self.front_end.set_mem_table(&[self.memory_region()?])?;
        for index in indexes.clone() {
            self.front_end.set_vring_num(index, self.ring_size)?;
        }
        if vmm != Vmm::Qemu {
            self.share_in_flight()?;
        }
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.ring.start(&mut self.front_end, socket.clone(), index, vmm)?;
        }
        Ok(indexes
            .into_iter()
            .try_for_each(|index| self.front_end.set_vring_enable(index, true))?)
    }

    fn share_in_flight(&mut self) -> Result<()> {
        if self.options.track_in_flight && self.in_flight.is_none() {
            let shape = VhostUserInflight::new(0, 0, self.queues.len() as u16, self.ring_size);
            self.in_flight = Some(self.front_end.get_inflight_fd(&shape)?);
        }
        if let Some((shape, file)) =
            self.in_flight.as_ref().filter(|_| self.options.track_in_flight)
        {
            self.front_end.set_inflight_fd(shape, file.as_raw_fd())?;
        }
        Ok(())
    }
}

/// Opens a connection, and narrows `options` to what the back end can do.
fn negotiate(path: &Path, options: &mut Options) -> Result<(Arc<UnixStream>, Frontend, u64)> {
    let socket = UnixStream::connect(path)?;
    let mut front_end = Frontend::from_stream(socket.try_clone()?, options.queues as u64);
    front_end.set_owner()?;
    let features = front_end.get_features()? & (options.features | feature::REQUIRED);
    let mut agreed = front_end.get_protocol_features()? & options.vmm.protocol_features();
    options.track_in_flight &= agreed.contains(Protocol::INFLIGHT_SHMFD);
    agreed.set(Protocol::INFLIGHT_SHMFD, options.track_in_flight);
    front_end.set_protocol_features(agreed)?;
    if agreed.contains(Protocol::REPLY_ACK) {
        front_end.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    }
    if agreed.contains(Protocol::MQ) {
        // From here on the front end refuses a queue that the back end does not have.
        front_end.get_queue_num()?;
    }
    Ok((Arc::new(socket), front_end, features))
}
