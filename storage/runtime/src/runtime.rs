use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

/// The engine's executor, wall clock and only source of randomness.
///
/// Background work is spawned here and not on the caller's executor, so a front end may poll the
/// engine's futures on a thread of its own and end that thread at any time.
#[derive(Clone)]
pub struct Runtime {
    handle: Handle,
    random: Arc<Mutex<StdRng>>,
    clock: fn() -> SystemTime,
}

impl Runtime {
    /// The current tokio runtime, the system's clock, and a generator seeded by the system.
    #[expect(clippy::disallowed_methods, reason = "the one place where the real world enters")]
    pub fn system() -> Self {
        Self::new(StdRng::from_rng(&mut rand::rng()), SystemTime::now)
    }

    /// The current tokio runtime, with a clock and randomness that repeat.
    pub fn seeded(seed: u64) -> Self {
        Self::new(StdRng::seed_from_u64(seed), || SystemTime::UNIX_EPOCH)
    }

    fn new(random: StdRng, clock: fn() -> SystemTime) -> Self {
        Self { handle: Handle::current(), random: Arc::new(Mutex::new(random)), clock }
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.handle.spawn(task)
    }

    /// Runs `task` to its end even if the caller stops waiting for it.
    pub async fn complete<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> T {
        join(self.spawn(task)).await
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Bytes fit for keys and salts.
    pub fn random_bytes<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.random.lock().fill_bytes(&mut bytes);
        bytes
    }

    /// For display only: no decision depends on it.
    pub fn unix_millis(&self) -> u64 {
        let since_epoch = (self.clock)().duration_since(SystemTime::UNIX_EPOCH);
        since_epoch.map_or(0, |elapsed| elapsed.as_millis() as u64)
    }
}

pub(crate) async fn join<T>(task: JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Only a runtime that is shutting down cancels these tasks, and then nobody is answered.
        Err(Err(_)) => std::future::pending().await,
    }
}
