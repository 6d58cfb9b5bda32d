//! The attachments of writers on TCP: one for each volume and token, while it has a connection.
//!
//! A client that reconnects by itself looks like a new one, but for its token. So the attachment
//! ends unasked only when all its writes are durable. Otherwise it stays, as a failed one, and its
//! token is refused until someone detaches it or attaches in another way.

use std::time::Duration;

use coppice_access::TokenId;
use coppice_device::BlockDevice;
use coppice_engine::BlockVolume;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Attachments, Entry, Key, recorded};
use crate::api::{ApiError, Code, Protocol, Reference};
use crate::host::Host;
use crate::host::endpoint::{Endpoint, FrontEnd};

/// A client may exit before the host has seen it go and made its writes durable.
const DEPARTURE_TIME_MAX: Duration = Duration::from_secs(2);
const DEPARTURE_POLL_INTERVAL: Duration = Duration::from_millis(10);
const DETACH_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// One connection's share of an attachment. End it with [`Self::give_back`].
pub struct Lease {
    host: Host,
    key: Key,
    device: BlockVolume,
    recall: CancellationToken,
    presence: TaskTrackerToken,
}

impl Lease {
    pub fn device(&self) -> &BlockVolume {
        &self.device
    }

    /// Returns when the attachment is being detached.
    pub async fn recalled(&self) {
        self.recall.cancelled().await;
    }

    /// Call it when the connection has no request running.
    pub async fn give_back(self) {
        let Self { host, key, device, presence, .. } = self;
        let flushed = device.flush().await;
        drop((device, presence));
        let attachments = &host.0.attachments;
        if let Err(error) = flushed {
            tracing::warn!(reference = %key.0, %error, "an attachment failed");
            return attachments.fail(&key, error.into()).await;
        }
        let mut outcome = attachments.end_if_unused(&key).await;
        while outcome.is_err() && !host.stopping().is_cancelled() {
            host.stopping().run_until_cancelled(sleep(DETACH_RETRY_INTERVAL)).await;
            outcome = attachments.end_in_turn(&key).await;
        }
    }
}

impl Host {
    /// Attaches the volume for this token, or joins the token's attachment. Poll this to its end.
    pub async fn lease(&self, reference: &Reference, token: TokenId) -> Result<Lease, ApiError> {
        let attachments = &self.0.attachments;
        let socket = format!("{reference}/{token}").into();
        let endpoint = Endpoint { protocol: Protocol::NbdTcp, socket };
        let join = |entry: &Entry| {
            let front_end = entry.front_end.as_ref().ok().filter(|_| entry.failure().is_none());
            let clients = front_end.filter(|_| entry.endpoint == endpoint)?.tcp_clients()?;
            Some(Lease {
                host: self.clone(),
                key: entry.key(),
                device: front_end?.volume.clone(),
                recall: clients.recall.clone(),
                presence: clients.present.token(),
            })
        };
        if attachments.select(reference, |it| (it.endpoint == endpoint).then_some(())).is_empty() {
            self.let_tcp_writer_leave(reference).await?;
        }
        let _turn = attachments.turn().await?;
        attachments.stop_failed(reference).await?;
        if let Some(lease) = attachments.select(reference, join).pop() {
            return Ok(lease);
        }
        attachments.attach_for_tcp(reference, &endpoint).await?;
        attachments.select(reference, join).pop().ok_or_else(|| refusal(reference, "it has failed"))
    }

    /// Waits a moment for an attachment on TCP to end, so that a command that follows the client's
    /// exit does not find the volume in use. Confirm a token's grant afterwards.
    pub async fn let_tcp_writer_leave(&self, reference: &Reference) -> Result<(), ApiError> {
        let deadline = Instant::now() + DEPARTURE_TIME_MAX;
        let is_tcp = |stored: &str| {
            Endpoint::parse(stored).is_ok_and(|endpoint| endpoint.protocol == Protocol::NbdTcp)
        };
        while Instant::now() < deadline
            && recorded(self.engine(), reference).await?.iter().any(|it| is_tcp(&it.endpoint))
        {
            sleep(DEPARTURE_POLL_INTERVAL).await;
        }
        Ok(())
    }
}

impl Attachments {
    /// Call it in a turn.
    async fn attach_for_tcp(
        &self,
        reference: &Reference,
        endpoint: &Endpoint,
    ) -> Result<(), ApiError> {
        let own_failure = |old: &Entry| old.failure().filter(|_| old.endpoint == *endpoint);
        if let Some(cause) = self.select(reference, own_failure).pop() {
            return Err(refusal(reference, &format!("it has failed ({cause})")));
        }
        let stored = endpoint.to_string();
        let records = recorded(&self.engine, reference).await?;
        let me = self.engine.host_id();
        if let Some(old) = records.iter().find(|old| old.host != me && old.endpoint == stored) {
            let cause =
                format!("it is on host {}, which may have writes that this lacks", old.host);
            return Err(refusal(reference, &cause));
        }
        self.adopt_strays(reference).await?;
        let is_replaced = |old: &Entry| old.front_end.is_err() && !old.record.read_only;
        for key in self.select(reference, |old| is_replaced(old).then(|| old.key())) {
            self.end(&key).await?;
        }
        let (record, volume) = self.engine.attach(reference, &stored, false).await?;
        let admitted = crate::vm::admit_writer(&self.engine, &reference.volume, &volume).await;
        let front_end = admitted.clone().map(|()| FrontEnd::for_tcp(volume));
        let entry = Entry { record, endpoint: endpoint.clone(), front_end };
        let key = entry.key();
        self.entries.lock().insert(key.clone(), entry);
        if admitted.is_err() {
            self.end(&key).await?;
        }
        admitted
    }

    /// Ends those that an earlier process left with all their writes.
    pub(super) async fn end_unused(&self) {
        let keys = Vec::from_iter(self.entries.lock().keys().cloned());
        for key in keys {
            // It stays as a failed one, with the cause.
            _ = self.end_if_unused(&key).await;
        }
    }

    async fn end_if_unused(&self, key: &Key) -> Result<(), ApiError> {
        let _turn = self.turn().await?;
        let is_unused = self.entries.lock().get(key).is_some_and(|entry| {
            let clients = entry.front_end.as_ref().ok().and_then(FrontEnd::tcp_clients);
            entry.failure().is_none() && clients.is_some_and(|clients| clients.present.is_empty())
        });
        if is_unused { self.end(key).await } else { Ok(()) }
    }

    async fn end_in_turn(&self, key: &Key) -> Result<(), ApiError> {
        let _turn = self.turn().await?;
        self.end(key).await
    }

    async fn fail(&self, key: &Key, cause: ApiError) {
        if let Ok(_turn) = self.turn().await {
            self.stop_serving(key, cause).await;
        }
    }
}

fn refusal(reference: &Reference, cause: &str) -> ApiError {
    let message = format!(
        "this token has an attachment of `{reference}`, but {cause}: stop the client that used it, \
         then run `coppice detach {reference}` or connect with a new token"
    );
    ApiError::new(Code::InUse, message)
}
