use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_device::{BlockDevice, MemoryDevice};
use coppice_nbd::{Server, Timeouts};
use coppice_runtime::Budget;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::client::Client;

pub const MIB: usize = 1 << 20;
/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A server for the volume `disk`.
pub struct Fixture<D = MemoryDevice> {
    pub server: Server,
    pub runtime: Runtime,
    pub device: Arc<D>,
    pub budget: Budget,
    pub directory: TempDir,
}

impl Fixture {
    pub fn holding(bytes: Vec<u8>) -> Self {
        Self::new(MemoryDevice::new(bytes, false), 128 * MIB, Timeouts::default())
    }
}

impl<D: BlockDevice> Fixture<D> {
    pub fn new(device: D, budget_bytes: usize, timeouts: Timeouts) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let directory = TempDir::new().unwrap();
        let listener = UnixListener::bind(directory.path().join("socket")).unwrap();
        let (device, budget) = (Arc::new(device), Budget::new(budget_bytes as u64));
        let _context = runtime.enter();
        let server =
            Server::start_with_timeouts(listener, "disk", device.clone(), budget.clone(), timeouts);
        Self { server: server.unwrap(), runtime, device, budget, directory }
    }

    pub fn socket(&self) -> PathBuf {
        self.directory.path().join("socket")
    }

    /// A client with structured replies and block status, ready for requests.
    pub fn client(&self) -> Client {
        Client::connect(&self.socket()).negotiate_all()
    }
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(Duration::from_millis(5));
    }
}
