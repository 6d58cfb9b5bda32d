use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coppice_files::protocol::{self, Ask, Call, Failure, Identity, Join, Space, Ticket};
use coppice_runtime::Runtime;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep};

use crate::cache::Cache;
use crate::state::State;
use crate::stream::Backlog;
use crate::{Kernel, Lane, Link, MountError};

pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// Fewer than a host reads from one connection, less the stream's and the performed operations.
const QUESTIONS_AT_ONCE_MAX: usize = 128;

#[derive(Clone, Debug)]
pub struct Options {
    pub read_only: bool,
    pub is_exclusive: bool,
    /// For people: where the mount is.
    pub place: String,
    /// Half is for the cache, and a quarter for operations that are not durable yet.
    pub memory_bytes: usize,
    /// How long requests wait for a host that is out of reach.
    pub outage_max: Duration,
}

#[derive(Clone)]
pub struct Session(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub runtime: Runtime,
    link: Arc<dyn Link>,
    pub options: Options,
    pub state: Mutex<State>,
    /// Signalled after any change of the state that a request may be waiting for.
    pub changed: Notify,
    /// Signalled when there may be something to stream.
    pub streamable: Notify,
    questions: Semaphore,
    pub lock_waits: Semaphore,
}

/// Taken before an answer is worked out, to learn afterwards how long it may be cached.
#[derive(Clone, Copy)]
pub struct Stamp(u64);

#[derive(Clone, Copy, Debug, Default)]
pub struct Trust {
    pub attributes: Duration,
    /// Zero for a writer that shares the volume: dropping a name waits for its directory's lock,
    /// whose holder may be waiting for the very mount that wants the name dropped.
    pub names: Duration,
    pub is_delegated: bool,
}

pub(crate) async fn exchange<T: DeserializeOwned>(
    link: &dyn Link,
    call: &Call,
    body: Vec<Bytes>,
) -> Result<(T, Bytes), Failure> {
    let lane =
        if matches!(call.ask, Ask::Watch(_) | Ask::Join(_)) { Lane::Lease } else { Lane::Work };
    let reply =
        link.call(lane, protocol::message(call, body)).await.map_err(|error| {
            match error.kind() {
                std::io::ErrorKind::PermissionDenied => Failure::Denied(error.to_string()),
                _ => Failure::Unavailable(error.to_string()),
            }
        })?;
    let (reply, body): (Result<T, Failure>, _) = protocol::open(reply)?;
    Ok((reply?, body))
}

/// Begins a session whose last operation is `after`.
pub(crate) async fn join(
    runtime: &Runtime,
    link: &dyn Link,
    options: &Options,
    after: u64,
    resumes: Option<Identity>,
) -> Result<(Ticket, Identity), MountError> {
    let ticket = Ticket {
        session: u64::from_le_bytes(runtime.random_bytes()),
        secret: runtime.random_bytes(),
    };
    let Options { read_only, is_exclusive, place, .. } = options.clone();
    let call = Call {
        ticket,
        tenure: 0,
        after,
        ask: Ask::Join(Join { read_only, is_exclusive, place, resumes }),
    };
    let deadline = Instant::now() + options.outage_max.min(3 * protocol::LEASE);
    loop {
        match exchange(link, &call, Vec::new()).await {
            Ok((identity, _)) => return Ok((ticket, identity)),
            Err(Failure::Unavailable(_)) if Instant::now() < deadline => sleep(RETRY_PAUSE).await,
            Err(Failure::Unavailable(cause)) => return Err(MountError::Offline(cause)),
            Err(failure) => return Err(MountError::Failed(failure.to_string())),
        }
    }
}

impl Session {
    /// It answers nothing until it is started.
    pub async fn join(
        runtime: Runtime,
        link: Arc<dyn Link>,
        options: Options,
    ) -> Result<Self, MountError> {
        let (ticket, identity) = join(&runtime, &*link, &options, 0, None).await?;
        let state = State {
            ticket,
            identity,
            tenure: 0,
            lease: Instant::now(),
            is_delegated: false,
            is_alone: false,
            is_recalled: false,
            is_leaving: false,
            revocations: 0,
            // What is left is for the inodes that the kernel holds, and for reading ahead.
            cache: Cache::new(options.memory_bytes / 8 * 3),
            births: Default::default(),
            appetite: Default::default(),
            read_ahead: Default::default(),
            backlog: Backlog::new(options.memory_bytes / 4),
            performing: Default::default(),
            last_performed: 0,
            last_synced: 0,
            trouble: String::new(),
            failure: None,
        };
        Ok(Self(Arc::new(Shared {
            runtime,
            link,
            options,
            state: state.into(),
            changed: Notify::new(),
            streamable: Notify::new(),
            questions: Semaphore::new(QUESTIONS_AT_ONCE_MAX),
            lock_waits: Semaphore::new(QUESTIONS_AT_ONCE_MAX / 2),
        })))
    }

    /// Keeps the lease and the stream going, until the session ends.
    pub fn start(&self, kernel: Arc<dyn Kernel>) {
        self.0.runtime.spawn(self.clone().keep_watching(kernel));
        self.0.runtime.spawn(self.clone().keep_streaming());
    }

    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    pub fn identity(&self) -> Identity {
        self.0.state.lock().identity
    }

    pub fn stamp(&self) -> Stamp {
        Stamp(self.0.state.lock().revocations)
    }

    pub fn trust(&self, stamp: Stamp) -> Trust {
        let state = self.0.state.lock();
        if state.revocations != stamp.0 || state.failure.is_some() {
            return Trust::default();
        }
        let attributes = state.lease.duration_since(Instant::now());
        let is_delegated = state.is_delegated && !state.is_recalled;
        let names = if state.is_alone && !state.is_recalled || self.0.options.read_only {
            attributes
        } else {
            Duration::ZERO
        };
        Trust { attributes, names, is_delegated }
    }

    pub fn is_offline(&self) -> bool {
        !self.0.state.lock().has_lease()
    }

    /// Returns when there is a lease, or no more use in waiting for one.
    pub async fn until_online(&self) -> Result<(), MountError> {
        self.until(|state| state.has_lease().then_some(())).await
    }

    pub fn failure(&self) -> Option<MountError> {
        self.0.state.lock().failure.clone()
    }

    pub async fn space(&self) -> Result<Space, MountError> {
        Ok(self.ask(Ask::Space).await?.0)
    }

    /// Makes all durable, and ends the session.
    pub async fn leave(&self) -> Result<(), MountError> {
        self.0.state.lock().is_leaving = true;
        self.until(|state| state.performing.is_empty().then_some(())).await?;
        self.sync().await?;
        self.end(MountError::Failed("the volume is unmounted".into()));
        // If this is lost, the session ends when it next holds someone up.
        _ = tokio::time::timeout(protocol::LEASE, self.try_call::<()>(0, Ask::Leave, Vec::new()))
            .await;
        Ok(())
    }

    pub(crate) fn fail(&self, cause: impl ToString) -> MountError {
        let failure = MountError::Failed(cause.to_string());
        if self.failure().is_none() {
            tracing::error!(cause = %failure, "the mount has failed: unmount it and mount it again");
        }
        self.end(failure)
    }

    fn end(&self, failure: MountError) -> MountError {
        let failure = self.0.state.lock().failure.get_or_insert(failure).clone();
        self.0.changed.notify_waiters();
        self.0.streamable.notify_one();
        failure
    }

    pub(crate) fn link(&self) -> &dyn Link {
        &*self.0.link
    }

    /// Waits until `look` finds what it wants. It fails if the session does, or the outage is too long.
    pub(crate) async fn until<T>(
        &self,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T, MountError> {
        loop {
            let changed = self.0.changed.notified();
            {
                let mut state = self.0.state.lock();
                if let Some(failure) = &state.failure {
                    return Err(failure.clone());
                }
                if let Some(found) = look(&mut state) {
                    return Ok(found);
                }
                if state.lease.elapsed() > self.0.options.outage_max {
                    return Err(MountError::Offline(state.trouble.clone()));
                }
            }
            changed.await;
        }
    }

    pub(crate) async fn try_call<T: DeserializeOwned>(
        &self,
        after: u64,
        ask: Ask,
        body: Vec<Bytes>,
    ) -> Result<(T, Bytes), Failure> {
        let call = {
            let state = self.0.state.lock();
            Call { ticket: state.ticket, tenure: state.tenure, after, ask }
        };
        exchange(self.link(), &call, body).await
    }

    /// Returns when it is time to make a call again, or fails if that is no use.
    pub(crate) async fn sit_out(&self, failure: Failure) -> Result<(), MountError> {
        match failure {
            Failure::Refused(refusal) => return Err(MountError::Refused(refusal)),
            Failure::Denied(cause) => return Err(self.fail(cause)),
            // It is for the watch to find out what they mean.
            Failure::Unavailable(_) | Failure::NewTenure | Failure::Fenced | Failure::Throttled => {
                sleep(RETRY_PAUSE).await
            }
        }
        self.until_online().await
    }

    /// Asks the owner something that changes nothing, once it has all that was answered here.
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        ask: Ask,
    ) -> Result<(T, Bytes), MountError> {
        let _place = self.0.questions.acquire().await;
        let deadline = Instant::now() + self.0.options.outage_max;
        loop {
            match self.try_call(self.hurry_stream(), ask.clone(), Vec::new()).await {
                Ok(answer) => return Ok(answer),
                Err(Failure::Unavailable(cause)) if Instant::now() >= deadline => {
                    return Err(MountError::Offline(cause));
                }
                Err(failure) => self.sit_out(failure).await?,
            }
        }
    }
}
