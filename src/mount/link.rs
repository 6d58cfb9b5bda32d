//! A mount's two connections to its host, made again whenever they break.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use coppice_client::{Address, ClientError};
use coppice_files::protocol::{self, Ticket};
use coppice_mount::{Lane, Link};
use coppice_network::Message;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::wire;
use crate::api::{Code, Reference};

/// A host renews a lease every second. One on TCP that takes this long is left for the next.
const SILENCE_MAX: Duration = Duration::from_secs(4);

pub struct HostLink {
    reference: Reference,
    hosts: Mutex<Hosts>,
    lanes: [tokio::sync::Mutex<Option<Connection>>; 2],
}

struct Hosts {
    given: Address,
    /// Whom to try next: the cluster's other hosts, as the last one to answer named them.
    next: VecDeque<Address>,
    current: Address,
    /// Ends the connections to the current host.
    left: CancellationToken,
}

#[derive(Clone)]
struct Connection {
    calls: mpsc::UnboundedSender<(Message, oneshot::Sender<Message>)>,
}

impl HostLink {
    /// Fails at once if the host refuses, or is not there.
    pub async fn connect(address: Address, reference: Reference) -> Result<Self, ClientError> {
        let left = CancellationToken::new();
        let address = match address {
            Address::Remote(remote) => Address::Remote(remote.with_silence_max(SILENCE_MAX)),
            local => local,
        };
        let first = Connection::open(&address, &reference, None, left.clone()).await?;
        let hosts = Hosts { current: address.clone(), given: address, next: VecDeque::new(), left };
        Ok(Self { reference, hosts: hosts.into(), lanes: [Some(first).into(), None.into()] })
    }

    async fn connection(
        &self,
        lane: Lane,
        call: &Message,
        address: &Address,
        left: &CancellationToken,
    ) -> io::Result<Connection> {
        let mut slot = self.lanes[usize::from(lane == Lane::Work)].lock().await;
        if let Some(open) = slot.as_ref().filter(|open| !open.calls.is_closed()) {
            return Ok(open.clone());
        }
        // With it a host lets the mount in, even if it has no room for a new one.
        let ticket = protocol::ticket(call);
        let opened = Connection::open(address, &self.reference, ticket, left.clone()).await;
        let opened = opened.map_err(|error| match &error {
            ClientError::Api(refusal)
                if matches!(
                    refusal.code,
                    Code::Unauthenticated | Code::Forbidden | Code::NotFound | Code::Invalid
                ) =>
            {
                io::Error::new(io::ErrorKind::PermissionDenied, error.to_string())
            }
            _ => io::Error::other(error.to_string()),
        })?;
        Ok(slot.insert(opened).clone())
    }
}

impl Hosts {
    fn move_on(&mut self) {
        self.next.push_back(self.current.clone());
        self.current = self.next.pop_front().unwrap_or_else(|| self.given.clone());
        std::mem::take(&mut self.left).cancel();
    }
}

#[async_trait]
impl Link for HostLink {
    async fn call(&self, lane: Lane, call: Message) -> io::Result<Message> {
        let (address, left) = {
            let hosts = self.hosts.lock();
            (hosts.current.clone(), hosts.left.clone())
        };
        let lost = || io::Error::other("the connection to the host was lost");
        let exchange = async {
            let (sender, reply) = oneshot::channel();
            self.connection(lane, &call, &address, &left)
                .await?
                .calls
                .send((call, sender))
                .map_err(|_| lost())?;
            reply.await.map_err(|_| lost())
        };
        let Address::Remote(remote) = &address else { return exchange.await };
        if lane == Lane::Work {
            return left.run_until_cancelled(exchange).await.ok_or_else(lost)?;
        }
        let reply = timeout(SILENCE_MAX, exchange).await.unwrap_or_else(|late| Err(late.into()));
        let mut hosts = self.hosts.lock();
        match reply.as_ref().map(|reply| reply.body.first()) {
            Ok(Some(others)) => {
                let others = String::from_utf8_lossy(others);
                let others = others
                    .split(' ')
                    .filter_map(|other| remote.sibling(other))
                    .map(Address::Remote);
                // It may be a name or a balancer that leads to none of those.
                hosts.next = others.chain([hosts.given.clone()]).collect();
            }
            Ok(None) => {}
            Err(_) => hosts.move_on(),
        }
        reply
    }
}

impl Connection {
    async fn open(
        address: &Address,
        reference: &Reference,
        ticket: Option<Ticket>,
        left: CancellationToken,
    ) -> Result<Self, ClientError> {
        let (client, ticket) = (address.connect().await?, ticket.map(wire::write_ticket));
        let (mut incoming, mut outgoing) =
            wire::split(client.mount(reference, protocol::NAME, ticket).await?);
        // The session bounds what is in it.
        let (calls, mut queue) = mpsc::unbounded_channel::<(Message, oneshot::Sender<Message>)>();
        tokio::spawn(async move {
            let waiting = Mutex::new(HashMap::new());
            let send = async {
                let mut number = 0;
                while let Some((call, sender)) = queue.recv().await {
                    number += 1;
                    waiting.lock().insert(number, sender);
                    outgoing.send(number, call).await?;
                }
                io::Result::Ok(())
            };
            let receive = async {
                while let Ok((number, reply)) = incoming.next().await {
                    // Its caller may have stopped waiting.
                    _ = waiting.lock().remove(&number).map(|sender| sender.send(reply));
                }
            };
            tokio::select! {
                _ = send => {}
                () = receive => {}
                () = left.cancelled() => {}
            }
        });
        Ok(Self { calls })
    }
}
