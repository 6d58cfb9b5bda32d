//! What one family is using of this host.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use coppice_runtime::{Pace, Runtime};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::rate::Rate;
use super::space::Space;
use super::{CONNECTIONS_DEFAULT, Quota, QuotaError};
use crate::tables::VolumeId;

/// Whoever waits sees a new limit within this time.
const NAP_MAX: Duration = Duration::from_millis(200);

/// The default belongs to no family, and has no limits.
#[derive(Default)]
pub struct Account {
    founder: u64,
    /// Whether it has a limit on space or rate. Without one, a request looks at nothing else.
    is_limited: AtomicBool,
    state: Mutex<State>,
    /// Those whom a rate holds back, in order.
    queue: tokio::sync::Mutex<()>,
    connections: AtomicU64,
    pub(super) space: Space,
    /// Held while a token adds a branch or checkpoint, so that those on one host never collide.
    pub(super) turn: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct State {
    quota: Quota,
    /// Of the reading of the catalog that gave the quota. Zero before the first.
    reading: u64,
    ops: Rate,
    bytes: Rate,
    /// Apart from `ops`, so that a busy disk can still be checkpointed.
    requests: Rate,
}

/// Counts against a family's connections until it is dropped.
pub struct Connection(Arc<Account>);

impl Connection {
    /// How many its family has to this host, with this one.
    pub fn count(&self) -> u64 {
        self.0.connections.load(Ordering::Relaxed)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

impl fmt::Debug for Account {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the account of family {}", self.founder)
    }
}

/// Requests that a rate holds back keep their buffers.
impl Pace for Account {
    fn is_slow(&self) -> bool {
        self.has_rate()
    }
}

impl Account {
    pub(super) fn new(founder: VolumeId) -> Self {
        Self { founder: founder.0, ..Self::default() }
    }

    pub fn founder(&self) -> u64 {
        self.founder
    }

    pub fn quota(&self) -> Quota {
        self.state.lock().quota
    }

    pub(crate) fn is_limited(&self) -> bool {
        self.is_limited.load(Ordering::Relaxed)
    }

    pub fn has_rate(&self) -> bool {
        self.is_limited() && self.quota().has_rate()
    }

    pub(super) fn is_loaded(&self) -> bool {
        self.state.lock().reading > 0
    }

    /// Ignores a reading that began before the one that it has.
    pub(super) fn adopt(&self, quota: Quota, reading: u64) {
        let mut state = self.state.lock();
        if reading < state.reading {
            return;
        }
        if quota.space_bytes != state.quota.space_bytes {
            self.space.forget_count();
        }
        (state.quota, state.reading) = (quota, reading);
        state.ops.set(quota.ops_per_second);
        state.requests.set(quota.ops_per_second);
        state.bytes.set(quota.bytes_per_second);
        self.is_limited.store(quota.space_bytes.is_some() || quota.has_rate(), Ordering::Relaxed);
    }

    /// Whether a new account would be no more generous.
    pub(super) fn is_paid(&self) -> bool {
        let (state, now) = (self.state.lock(), Instant::now());
        [&state.ops, &state.bytes, &state.requests].iter().all(|rate| rate.is_paid(now))
    }

    pub fn connect(self: &Arc<Self>) -> Result<Connection, QuotaError> {
        self.connect_within(|limit| limit)
    }

    /// For a mount that has a session, and may hold the only copy of writes. The margin has room for
    /// all of another host's, and for those that were let in before the limit was lowered.
    pub fn reconnect(self: &Arc<Self>) -> Result<Connection, QuotaError> {
        self.connect_within(|limit| limit.saturating_add(limit.max(CONNECTIONS_DEFAULT)))
    }

    fn connect_within(self: &Arc<Self>, most: fn(u64) -> u64) -> Result<Connection, QuotaError> {
        let limit = self.quota().connections.unwrap_or(CONNECTIONS_DEFAULT);
        let others = self.connections.fetch_add(1, Ordering::Relaxed);
        let connection = Connection(self.clone());
        if others < most(limit) { Ok(connection) } else { Err(QuotaError::Connections(limit)) }
    }

    /// For a request to the API, which is refused where one for data would wait.
    pub fn admit_request(&self) -> Result<(), QuotaError> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if let Some(limit) = state.requests.delay(now).and(state.quota.ops_per_second) {
            return Err(QuotaError::Requests(limit));
        }
        state.requests.take(1, now);
        Ok(())
    }

    /// For work that cannot wait. Later requests wait for it.
    pub(crate) fn spend(&self, ops: u64, bytes: u64) {
        if self.is_limited() {
            let (mut state, now) = (self.state.lock(), Instant::now());
            state.ops.take(ops, now);
            state.bytes.take(bytes, now);
        }
    }

    /// Returns when the rates allow more, and takes it. It costs nothing if it is dropped.
    pub(crate) async fn throttle(&self, runtime: &Runtime, ops: u64, bytes: u64) {
        let _first = self.queue.lock().await;
        while let Some(delay) = self.delay() {
            // The caller's thread may have no timers.
            runtime.complete(async move { sleep(delay.min(NAP_MAX)).await }).await;
        }
        self.spend(ops, bytes);
    }

    fn delay(&self) -> Option<Duration> {
        let (state, now) = (self.state.lock(), Instant::now());
        state.ops.delay(now).max(state.bytes.delay(now))
    }
}
