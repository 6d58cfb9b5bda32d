//! Running a command on another host, at most once however often its messages are repeated.
//!
//! The caller first gets a ticket, which also shows that the host is alive before anything is at
//! stake. It then presents ticket and command until it has the outcome.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_network::{Message, Role, Service};
use coppice_volume::Hosts;
use coppice_volume::tables::VolumeId;
use futures::TryFutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use crate::command::{Command, Outcome};
use crate::error::RemoteError;
use crate::files::Relayed;
use crate::objects::ObjectCall;
use crate::{Attachment, Engine, Error, HostId, Reference, VolumeError, VolumeName};

const TICKET_TIME_MAX: Duration = Duration::from_millis(500);
/// How long a host waits for a command before it says that it is still running.
const POLL_TIME: Duration = Duration::from_secs(1);
const SILENCE_MAX: Duration = Duration::from_secs(10);
const RELAY_TIME_MAX: Duration = Duration::from_secs(30);
/// A mount must be able to try again before its lease is over.
const RENEWAL_TIME_MAX: Duration = Duration::from_secs(3);
const TICKET_LIFE: Duration = Duration::from_secs(30);

/// What another host's command needs of the layers above the engine.
#[async_trait]
pub trait FrontEnds: Send + Sync + 'static {
    /// Stops serving the attachment, and then calls [`Engine::detach`].
    async fn detach(&self, attachment: &Attachment) -> Result<(), String>;

    /// Has a guest on this volume write out what it holds, before a checkpoint or branch.
    async fn quiesce(&self, volume: &VolumeName);

    /// The attachments that serve nothing, by id, each with its cause.
    fn failures(&self) -> BTreeMap<u64, String>;
}

type Ticket = [u8; 16];
type Finished = Result<Vec<u8>, RemoteError>;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Ticket(HostId),
    /// With the one volume that it may touch, if it is confined.
    Run(Ticket, Command, Option<VolumeId>),
    /// A mount's call, which is safe to repeat and needs no ticket.
    Files(Relayed),
    /// A gateway's request of which the same is true.
    Objects(Box<ObjectCall>),
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Ticket(Ticket),
    Running,
    Finished(Finished),
    Refused,
}

#[derive(Default)]
pub(super) struct Tickets(Mutex<BTreeMap<Ticket, Entry>>);

struct Entry {
    last_used: Instant,
    /// Until the command is started.
    sender: Option<watch::Sender<Option<Finished>>>,
    finished: watch::Receiver<Option<Finished>>,
}

impl Cluster {
    pub async fn forward(
        &self,
        host: HostId,
        command: &Command,
        confinement: Option<VolumeId>,
    ) -> Outcome {
        let Some(Reply::Ticket(ticket)) =
            self.ask(host, &Request::Ticket(host), TICKET_TIME_MAX).await
        else {
            return Err(Error::HostSilent(host));
        };
        let (request, mut last_reply) =
            (Request::Run(ticket, command.clone(), confinement), Instant::now());
        while last_reply.elapsed() < SILENCE_MAX && self.presence.address_of(host).is_some() {
            match self.ask(host, &request, 2 * POLL_TIME).await {
                Some(Reply::Finished(finished)) => return finished.map_err(Error::Remote),
                Some(Reply::Running) => last_reply = Instant::now(),
                Some(Reply::Refused | Reply::Ticket(_)) => break,
                None => sleep(POLL_TIME / 10).await,
            }
        }
        Err(Error::HostLost(host))
    }

    /// `None` if the host does not answer, or is found to be gone meanwhile.
    pub async fn relay(&self, host: HostId, call: Request, body: Vec<Bytes>) -> Option<Message> {
        let renews = matches!(&call, Request::Files(call) if call.renews_lease());
        let time_max = if renews { RENEWAL_TIME_MAX } else { RELAY_TIME_MAX };
        let message = Message { head: postcard::to_stdvec(&call).ok()?, body };
        let address = self.presence.address_of(host)?;
        let gone = async {
            while self.presence.address_of(host).is_some() {
                sleep(POLL_TIME / 4).await;
            }
        };
        tokio::select! {
            biased;
            reply = timeout(time_max, self.network.call(Role::Host, &address, message)) => reply.ok()?.ok(),
            () = gone => None,
        }
    }

    async fn ask(&self, host: HostId, request: &Request, time_max: Duration) -> Option<Reply> {
        let message = Message { head: postcard::to_stdvec(request).ok()?, body: Vec::new() };
        let address = self.presence.address_of(host)?;
        let reply =
            timeout(time_max, self.network.call(Role::Host, &address, message)).await.ok()?.ok()?;
        postcard::from_bytes(&reply.head).ok()
    }
}

#[async_trait]
impl Service for Engine {
    async fn handle(&self, message: Message) -> Message {
        let reply = match (self.0.cluster.clone(), postcard::from_bytes(&message.head)) {
            (_, Ok(Request::Files(call))) => return self.answer_relayed(call, message.body).await,
            (_, Ok(Request::Objects(call))) => {
                return self.answer_repeatable(*call, message.body).await;
            }
            (Some(cluster), Ok(request)) => {
                self.complete(|engine| engine.answer(cluster, request)).await
            }
            _ => Reply::Refused,
        };
        Message { head: postcard::to_stdvec(&reply).unwrap_or_default(), body: Vec::new() }
    }
}

impl Engine {
    /// Until this is called, other hosts' commands find no front ends here.
    pub fn set_front_ends(&self, front_ends: Arc<dyn FrontEnds>) {
        if let Some(cluster) = &self.0.cluster {
            cluster.front_ends.get_or_init(|| front_ends);
        }
    }

    /// Asks another host for its [`FrontEnds::failures`], without waiting for it to count as gone.
    pub async fn failed_attachments(&self, host: HostId) -> Result<BTreeMap<u64, String>, Error> {
        let ask = |engine: Self| async move {
            let ask = || engine.forward(host, &Command::FailedAttachments);
            // A busy host may be late once.
            ask().or_else(|_| ask()).await
        };
        postcard::from_bytes(&self.complete(ask).await?).map_err(|_| Error::Incompatible)
    }

    pub(crate) fn own_failed_attachments(&self) -> Result<BTreeMap<u64, String>, Error> {
        let front_ends = self.0.cluster.as_ref().and_then(|cluster| cluster.front_ends.get());
        Ok(front_ends.ok_or(Error::HostSilent(self.host_id()))?.failures())
    }

    async fn answer(self, cluster: Arc<Cluster>, request: Request) -> Reply {
        let (ticket, command, confinement) = match request {
            Request::Run(ticket, command, confinement) => (ticket, command, confinement),
            Request::Files(_) | Request::Objects(_) => return Reply::Refused,
            Request::Ticket(host) if host != cluster.presence.me() => return Reply::Refused,
            Request::Ticket(_) => {
                let (ticket, (sender, finished)) =
                    (self.runtime().random_bytes(), watch::channel(None));
                let mut tickets = cluster.tickets.0.lock();
                tickets.retain(|_, entry| entry.last_used.elapsed() < TICKET_LIFE);
                tickets.insert(
                    ticket,
                    Entry { last_used: Instant::now(), sender: Some(sender), finished },
                );
                return Reply::Ticket(ticket);
            }
        };
        let present = |entry: &mut Entry| {
            entry.last_used = Instant::now();
            (entry.sender.take(), entry.finished.clone())
        };
        let Some((sender, mut finished)) = cluster.tickets.0.lock().get_mut(&ticket).map(present)
        else {
            return Reply::Refused;
        };
        if let Some(sender) = sender {
            self.runtime().clone().spawn(async move {
                let outcome =
                    Self(self.0, confinement, self.2).execute_for_peer(&cluster, &command).await;
                sender.send_replace(Some(outcome.map_err(|error| RemoteError::from(&error))));
            });
        }
        match timeout(POLL_TIME, finished.wait_for(Option::is_some)).await {
            Ok(done) => {
                done.ok().and_then(|done| done.clone()).map_or(Reply::Refused, Reply::Finished)
            }
            Err(_) => Reply::Running,
        }
    }

    async fn execute_for_peer(&self, cluster: &Cluster, command: &Command) -> Outcome {
        let me = cluster.presence.me();
        match (command, cluster.front_ends.get()) {
            (Command::Detach(attachment), front_ends) if attachment.host == me => {
                let front_ends = front_ends.ok_or(VolumeError::OwnedElsewhere(me))?;
                return front_ends
                    .detach(attachment)
                    .await
                    .map(|()| Vec::new())
                    .map_err(Error::FrontEnd);
            }
            (
                Command::Checkpoint(volume, _)
                | Command::Branch(Reference { volume, label: None }, _),
                Some(front_ends),
            ) => front_ends.quiesce(volume).await,
            _ => {}
        }
        self.execute(command).await
    }

    /// Has every host but the leader, which does it by itself, bring its writes into trees.
    pub(crate) async fn settle_other_hosts(&self) {
        let Some(cluster) = self.0.cluster.clone() else { return };
        let settle = |engine: Self| async move {
            let others =
                cluster.presence.others().into_iter().filter(|host| *host != cluster.leader());
            let others = join_all(Vec::from_iter(
                others.map(|host| cluster.forward(host, &Command::SettleAll, None)),
            ));
            let mut outcomes = others.await;
            outcomes.push(engine.execute(&Command::SettleAll).await);
            for error in outcomes.into_iter().filter_map(Result::err) {
                tracing::warn!(%error, "a host's latest writes are left out");
            }
        };
        self.complete(settle).await;
    }
}
