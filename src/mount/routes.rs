//! The host's end of a mount's connection.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Extension;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use coppice_access::{Action, Grant};
use coppice_engine::Target;
use coppice_engine::quota::Account;
use coppice_files::protocol::{self, Ask, Call, Failure, LEASE, READ_BYTES_MAX, Ticket};
use coppice_network::Message;
use coppice_runtime::{Budget, Reservation};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::admission;
use super::wire::{self, Incoming, Outgoing};
use crate::access::Needs;
use crate::api::{ApiError, Code, Reference};
use crate::host::Host;
use crate::server::route::{Route, get};

const CALLS_PER_CONNECTION_MAX: usize = 256;
/// What a mount that has stopped reading can hold of the host's buffers.
const REPLY_BYTES_PER_CONNECTION_MAX: u64 = 8 << 20;
/// Less than this takes nothing from a budget, so that a lease is never renewed late for want of one.
const FREE_BYTES_MAX: usize = 16 << 10;
/// From when there is room for a call until all of it has come.
const CALL_TIME_MAX: Duration = Duration::from_secs(30);
/// More than any call that a mount makes to write.
const OWN_BYTES: usize = 3 << 20;

/// Beside the host's budget, so that others' stalled calls never keep a volume's writers waiting.
static OWN_BUFFERS: LazyLock<Budget> = LazyLock::new(|| Budget::new(u64::MAX));

pub fn routes() -> Vec<Route> {
    let route = get("/v1/volumes/{reference}/files", Needs::Read, connect)
        .about("mount", "Open a connection for `coppice mount`, whose protocol is not public");
    vec![route.upgrades_to(protocol::NAME)]
}

async fn connect(
    State(host): State<Host>,
    Extension(grant): Extension<Grant>,
    Path(reference): Path<Reference>,
    request: Request,
) -> Result<Response, ApiError> {
    if request.headers().get(UPGRADE).is_none_or(|name| name != protocol::NAME) {
        let message =
            format!("this host's mounts speak {}: use the same version of coppice", protocol::NAME);
        return Err(ApiError::new(Code::Invalid, message));
    }
    let target = host.engine_for(&grant).target(&reference).await?;
    let (head, body) = request.into_parts();
    let place = admission::admit(&host, &grant, &target, &head).await?;
    let account = host.engine().quotas().account_of(&reference.volume).await?;
    tokio::spawn(async move {
        let (_place, request) = (place, Request::from_parts(head, body));
        let Ok(upgraded) = hyper::upgrade::on(request).await else { return };
        let (incoming, outgoing) = wire::split(upgraded);
        let share = |budget: Budget| budget.for_tenant(grant.tenant()).paced(account.clone());
        let connection = Arc::new(Connection {
            may_write: may_write(&grant, &target),
            closed: host.stopping().child_token(),
            outgoing: outgoing.into(),
            replies: Budget::new(REPLY_BYTES_PER_CONNECTION_MAX),
            call_buffers: share(host.engine().mount_buffers()),
            reply_buffers: share(host.engine().buffers()),
            own_buffers: OWN_BUFFERS.share(target.volume_id, OWN_BYTES as u64),
            account,
            host,
            target,
        });
        connection.serve(incoming, grant).await;
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, protocol::NAME)])
        .into_response())
}

pub(super) fn may_write(grant: &Grant, target: &Target) -> bool {
    grant.authorize(Action::Change(&target.reference.volume)).is_ok()
}

struct Connection {
    host: Host,
    target: Target,
    may_write: bool,
    outgoing: Mutex<Outgoing>,
    replies: Budget,
    /// Its tenant's shares of the host's.
    call_buffers: Budget,
    reply_buffers: Budget,
    own_buffers: Budget,
    account: Arc<Account>,
    closed: CancellationToken,
}

impl Connection {
    async fn serve(self: Arc<Self>, incoming: Incoming, grant: Grant) {
        let mut watcher = None;
        let has_hung_up = tokio::select! {
            _ = self.take_calls(incoming, &mut watcher) => true,
            () = self.closed.cancelled() => false,
            () = self.host.tokens().ended(&grant) => false,
        };
        self.closed.cancel();
        // On the host's own socket only the end of its process makes a mount hang up.
        if let Some(ticket) = watcher.filter(|_| has_hung_up && grant.token().is_none()) {
            let call = Call { ticket, tenure: 0, after: 0, ask: Ask::Vanish };
            self.host.engine().call_files(&self.target, self.may_write, call, Bytes::new()).await;
        }
    }

    async fn take_calls(
        self: &Arc<Self>,
        mut incoming: Incoming,
        watcher: &mut Option<Ticket>,
    ) -> io::Result<()> {
        let places = Arc::new(Semaphore::new(CALLS_PER_CONNECTION_MAX));
        loop {
            let place = places.clone().acquire_owned().await;
            let header = incoming.header().await?;
            let room = self.reserve_for_call(header.message_bytes()).await;
            let (number, message) = timeout(CALL_TIME_MAX, incoming.rest(header)).await??;
            let (call, body): (Call, Bytes) = protocol::open(message).map_err(io::Error::other)?;
            if let Ask::Watch(_) = call.ask {
                *watcher = Some(call.ticket);
            }
            let connection = self.clone();
            tokio::spawn(async move {
                let _held = (place, room);
                if connection.answer(number, call, body).await.is_err() {
                    connection.closed.cancel();
                }
            });
        }
    }

    async fn reserve_for_call(&self, bytes: usize) -> Option<Reservation> {
        let bytes = bytes.checked_sub(FREE_BYTES_MAX)?;
        Some(tokio::select! {
            biased;
            own = self.own_buffers.reserve(bytes), if self.may_write && bytes <= OWN_BYTES => own,
            shared = self.call_buffers.reserve(bytes) => shared,
        })
    }

    /// A call that a rate holds back goes on waiting only while the connection, and so its token, lasts.
    async fn call(&self, call: Call, body: Bytes) -> Message {
        let send =
            |call, body| self.host.engine().call_files(&self.target, self.may_write, call, body);
        // Only then is it worth a copy. If the owner knows better, the mount repeats the call.
        while self.account.has_rate() {
            let reply = Box::pin(send(call.clone(), body.clone())).await;
            let is_throttled = matches!(protocol::verdict(&reply), Err(Failure::Throttled));
            if !is_throttled || self.closed.is_cancelled() {
                return reply;
            }
        }
        send(call, body).await
    }

    async fn answer(&self, number: u64, call: Call, body: Bytes) -> io::Result<()> {
        let (engine, is_watch) = (self.host.engine(), matches!(call.ask, Ask::Watch(_)));
        let reply_bytes = match &call.ask {
            Ask::Read { bytes, .. } => bytes.end.saturating_sub(bytes.start),
            Ask::Fetch(fetch) => u64::from(fetch.data_bytes) + 64 * u64::from(fetch.count),
            _ => 0,
        };
        let reply_bytes = (reply_bytes.min(READ_BYTES_MAX) as usize).saturating_sub(FREE_BYTES_MAX);
        let _room = (
            self.replies.reserve(reply_bytes).await,
            self.reply_buffers.reserve(reply_bytes).await,
        );
        let end = crate::monitor::measure_mount(&call.ask, body.len());
        let mut reply = self.call(call, body).await;
        end(&reply);
        if is_watch {
            // Where the mount can turn if this host goes.
            reply.body = vec![engine.other_hosts().join(" ").into()];
        }
        let sent = async { timeout(LEASE, self.outgoing.lock().await.send(number, reply)).await? };
        self.closed.run_until_cancelled(sent).await.unwrap_or(Ok(()))
    }
}
