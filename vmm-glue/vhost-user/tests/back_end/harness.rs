use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use coppice_device::{Allocation, BlockDevice, DeviceError, MemoryDevice, Write};
use coppice_runtime::Budget;
use coppice_runtime::blocking::inline_permitted;
use coppice_vhost_client::{Client, Options, Queue, Request, Status};
use coppice_vhost_user::Server;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::sync::watch;

pub const DISK_BYTES: usize = 8 << 20;
pub const BUDGET_BYTES: usize = 2 << 20;

/// Each write's offset and length, and whether the call was allowed to block.
type WriteCall = (Vec<(u64, usize)>, bool);

/// A [`MemoryDevice`] that notes how it is called, and can hold back flushes alone.
pub struct Probe {
    pub memory: MemoryDevice,
    pub write_calls: Mutex<Vec<WriteCall>>,
    pub hold_flushes: watch::Sender<bool>,
    pub has_seen_flush: AtomicBool,
}

impl BlockDevice for Probe {
    fn size_bytes(&self) -> u64 {
        self.memory.size_bytes()
    }

    fn is_read_only(&self) -> bool {
        self.memory.is_read_only()
    }

    async fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), DeviceError> {
        self.memory.read(offset, buffer).await
    }

    async fn write(&self, writes: &[Write<'_>]) -> Result<(), DeviceError> {
        let ranges = writes.iter().map(|write| (write.offset, write.data.len())).collect();
        self.write_calls.lock().push((ranges, inline_permitted()));
        self.memory.write(writes).await
    }

    async fn write_zeroes(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        self.memory.write_zeroes(offset, length).await
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        self.has_seen_flush.store(true, Ordering::SeqCst);
        self.hold_flushes.subscribe().wait_for(|&held| !held).await.unwrap();
        self.memory.flush().await
    }

    async fn allocation(
        &self,
        at: u64,
        n: u64,
        max: usize,
    ) -> Result<Vec<Allocation>, DeviceError> {
        self.memory.allocation(at, n, max).await
    }

    async fn prefetch(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        self.memory.prefetch(offset, length).await
    }
}

pub struct Host {
    pub device: Arc<Probe>,
    pub budget: Budget,
    pub path: PathBuf,
    pub server: Option<Server>,
    pub runtime: Runtime,
    _directory: tempfile::TempDir,
}

impl Host {
    pub fn new() -> Self {
        Self::with(false)
    }

    /// Every byte of the disk starts as 0xee.
    pub fn with(read_only: bool) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let device = Arc::new(Probe {
            memory: MemoryDevice::new(vec![0xee; DISK_BYTES], read_only),
            write_calls: Mutex::default(),
            hold_flushes: watch::Sender::new(false),
            has_seen_flush: AtomicBool::new(false),
        });
        let mut host = Self {
            device,
            budget: Budget::new(BUDGET_BYTES as u64),
            path: directory.path().join("socket"),
            server: None,
            runtime: Runtime::new().unwrap(),
            _directory: directory,
        };
        host.start();
        host
    }

    pub fn start(&mut self) {
        let _runtime = self.runtime.enter();
        let listener = UnixListener::bind(&self.path).unwrap();
        let name = "a-name-of-more-than-twenty-bytes";
        let server = Server::start(listener, name, self.device.clone(), self.budget.clone());
        self.server = Some(server.unwrap());
    }

    pub fn stop(&mut self) {
        self.runtime.block_on(self.server.take().unwrap().stop());
        std::fs::remove_file(&self.path).unwrap();
    }

    pub fn connect(&self) -> Client {
        self.connect_with(Options::default())
    }

    pub fn connect_with(&self, options: Options) -> Client {
        Client::connect(&self.path, options).unwrap()
    }

    /// Leaves a flush in slot 0 that runs until [`Self::release_flushes`].
    pub fn start_slow_flush(&self, queue: &mut Queue) {
        self.device.hold_flushes.send_replace(true);
        self.device.has_seen_flush.store(false, Ordering::SeqCst);
        queue.submit(0, Request::Flush).unwrap();
        queue.ring.kick().unwrap();
        eventually(|| self.device.has_seen_flush.load(Ordering::SeqCst));
    }

    pub fn release_flushes(&self) {
        self.device.hold_flushes.send_replace(false);
    }

    /// The disk is as it was made, and a new front end can read it.
    pub fn assert_unharmed(&self) {
        assert!(self.device.memory.bytes().iter().all(|&byte| byte == 0xee));
        assert_eq!(self.connect().queues[0].read(0, 512).unwrap(), [0xee; 512]);
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.release_flushes();
    }
}

pub fn eventually(mut condition: impl FnMut() -> bool) {
    let mut tries = (0..30_000).inspect(|_| std::thread::sleep(Duration::from_millis(1)));
    assert!(tries.any(|_| condition()), "it never happened");
}

/// Submits a write of one block, filled with its slot's number, to the block of that number.
pub fn submit_block(queue: &mut Queue, slot: usize) {
    queue.fill_buffer(slot, &[slot as u8; 4096]).unwrap();
    queue.submit(slot, Request::Write { offset: slot as u64 * 4096, length: 4096 }).unwrap();
}

/// Waits for all requests to succeed, and returns their slots in the order of completion.
pub fn drain(queue: &mut Queue) -> Vec<usize> {
    let mut slots = Vec::new();
    while queue.outstanding() > 0 {
        for completion in queue.wait().unwrap() {
            assert_eq!(completion.status, Status::Ok);
            slots.push(completion.slot);
        }
    }
    slots
}
