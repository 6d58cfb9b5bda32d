use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::SystemTime;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

/// Asked before each poll of one task, with its waker: the waker to poll it with, if it may run.
pub type Gate = Box<dyn FnMut(&Waker) -> Option<Waker> + Send>;

/// The engine's executor, wall clock and only source of randomness.
///
/// Background work is spawned here and not on the caller's executor, so a front end may poll the
/// engine's futures on a thread of its own and end that thread at any time.
#[derive(Clone)]
pub struct Runtime {
    handle: Handle,
    random: Arc<Mutex<StdRng>>,
    clock: fn() -> SystemTime,
    new_gate: Option<Arc<dyn Fn() -> Gate + Send + Sync>>,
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

    /// Gives each task a gate, so that a simulation can stop one process among several.
    pub fn gated(self, new_gate: impl Fn() -> Gate + Send + Sync + 'static) -> Self {
        Self { new_gate: Some(Arc::new(new_gate)), ..self }
    }

    fn new(random: StdRng, clock: fn() -> SystemTime) -> Self {
        let random = Arc::new(Mutex::new(random));
        Self { handle: Handle::current(), random, clock, new_gate: None }
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        match &self.new_gate {
            None => self.handle.spawn(task),
            Some(new_gate) => self.handle.spawn(behind(new_gate(), Box::pin(task))),
        }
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

    /// For the times of files.
    pub fn now(&self) -> SystemTime {
        (self.clock)()
    }

    /// For display, and for when tokens and idempotency keys expire. No stored data depends on it.
    pub fn unix_millis(&self) -> u64 {
        let since_epoch = (self.clock)().duration_since(SystemTime::UNIX_EPOCH);
        since_epoch.map_or(0, |elapsed| elapsed.as_millis() as u64)
    }
}

fn behind<T>(
    mut gate: Gate,
    mut task: Pin<Box<dyn Future<Output = T> + Send>>,
) -> impl Future<Output = T> {
    std::future::poll_fn(move |context| match gate(context.waker()) {
        Some(waker) => task.as_mut().poll(&mut Context::from_waker(&waker)),
        None => Poll::Pending,
    })
}

pub(crate) async fn join<T>(task: JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Only a runtime that is shutting down cancels these tasks, and then nobody is answered.
        Err(Err(_)) => std::future::pending().await,
    }
}
