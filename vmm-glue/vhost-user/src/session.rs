//! What one front end has set up, and the workers that follow from it.
//!
//! Nothing changes under a worker. Each change first stops the workers that it concerns, which
//! waits for their requests, and then starts those whose rings are ready.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use coppice_device::BlockDevice;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState, QueueT};
use vm_memory::GuestAddress;

use crate::config::{Features, QUEUE_SIZE_MAX, QUEUES_MAX};
use crate::dirty_log::DirtyLog;
use crate::doorbell::{Call, Kick};
use crate::execute::Disk;
use crate::fault::Fault;
use crate::in_flight::Records;
use crate::memory::Memory;
use crate::worker::{Setup, Worker};

/// The settings that all rings share.
#[derive(Default)]
pub(crate) struct Common {
    pub features: Features,
    pub memory: Memory,
    pub records: Option<Records>,
    pub log: Option<DirtyLog>,
}

#[derive(Default)]
pub(crate) struct RingSettings {
    pub size: Option<u16>,
    /// The descriptor table, the available ring and the used ring.
    pub addresses: Option<[GuestAddress; 3]>,
    /// Where the last worker stopped. Only ever reported: see `ring`.
    pub position: u16,
    pub kick: Option<Arc<Kick>>,
    pub call: Option<Arc<Call>>,
    pub is_enabled: bool,
}

pub(crate) struct Session<D> {
    pub disk: Arc<Disk<D>>,
    socket: Arc<UnixStream>,
    common: Common,
    rings: BTreeMap<u32, RingSettings>,
    workers: BTreeMap<u32, Worker>,
    is_closed: bool,
}

impl<D: BlockDevice> Session<D> {
    pub fn new(disk: Arc<Disk<D>>, socket: Arc<UnixStream>) -> Self {
        let (common, rings, workers) = Default::default();
        Self { disk, socket, common, rings, workers, is_closed: false }
    }

    pub fn change_common(
        &mut self,
        change: impl FnOnce(&mut Common) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.stop_all();
        change(&mut self.common)?;
        // A front end that replaces regions one by one may have taken a ring's away for now.
        for index in self.rings.keys().copied().collect::<Vec<_>>() {
            match self.start_if_ready(index) {
                Ok(()) | Err(Fault::RingOutsideMemory) => {}
                Err(fault) => return Err(fault),
            }
        }
        Ok(())
    }

    pub fn change_ring<T>(
        &mut self,
        index: u32,
        change: impl FnOnce(&mut RingSettings, &Common) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        if index >= QUEUES_MAX.into() {
            return Err(Fault::NoSuchQueue(index));
        }
        self.stop(index);
        let value = change(self.rings.entry(index).or_default(), &self.common)?;
        self.start_if_ready(index).map(|()| value)
    }

    pub fn forget_rings(&mut self) {
        self.stop_all();
        self.rings.clear();
    }

    /// Completes what is running, and starts nothing more.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.stop_all();
    }

    fn stop_all(&mut self) {
        // Busy rings must not go on taking requests while we wait for a slow one.
        self.workers.values().for_each(Worker::begin_stop);
        while let Some(&index) = self.workers.keys().next() {
            self.stop(index);
        }
    }

    fn stop(&mut self, index: u32) {
        let Some(worker) = self.workers.remove(&index) else { return };
        match worker.stop() {
            Some(position) => self.rings.entry(index).or_default().position = position,
            None => self.is_closed = true,
        }
    }

    fn start_if_ready(&mut self, index: u32) -> Result<(), Fault> {
        if self.is_closed {
            return Err(Fault::Closing);
        }
        let Common { features, memory, records, log } = &self.common;
        let Some(ring) = self.rings.get(&index) else { return Ok(()) };
        let (Some(size), Some(addresses), Some(kick)) = (ring.size, ring.addresses, &ring.kick)
        else {
            return Ok(());
        };
        if features.rings_start_disabled() && !ring.is_enabled {
            return Ok(());
        }
        if features.logs_dirty_pages() && log.is_none() {
            return Ok(());
        }
        let [desc_table, avail_ring, used_ring] = addresses.map(|address| address.0);
        let queue = Queue::try_from(QueueState {
            max_size: QUEUE_SIZE_MAX,
            size,
            ready: true,
            event_idx_enabled: features.has(VIRTIO_RING_F_EVENT_IDX),
            desc_table,
            avail_ring,
            used_ring,
            ..QueueState::default()
        })?;
        if !queue.is_valid(&memory.guest) {
            return Err(Fault::RingOutsideMemory);
        }
        let record = records.as_ref().map(|records| records.of_queue(index)).transpose()?;
        let setup = Setup {
            disk: self.disk.clone(),
            memory: memory.logged_in(log.clone().filter(|_| features.logs_dirty_pages())),
            writes_through: features.writes_through(),
            kick: kick.clone(),
            call: ring.call.clone(),
            socket: self.socket.clone(),
        };
        self.workers.insert(index, Worker::start(setup, queue, record)?);
        Ok(())
    }
}
