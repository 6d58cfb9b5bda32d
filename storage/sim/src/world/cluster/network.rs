//! A network that loses, delays, reorders and repeats messages, and comes apart.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_catalog::Transaction;
use coppice_disk::FileId;
use coppice_network::{Message, Network, Role, Service};
use coppice_replica::protocol::{Envelope, Request};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::sleep;

use super::Process;
use crate::world::Weather;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Machine {
    Host(usize),
    Node(usize),
    Catalog,
}

/// How messages travel. By default each arrives once, and at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Of every message to or from a host or node.
    pub latency_ms: u64,
    pub jitter_one_in: u32,
    /// How rarely a message takes seconds.
    pub late_one_in: u32,
    pub lost_one_in: u32,
    pub repeated_one_in: u32,
    /// Whether a call that gets no reply always fails, and never hangs.
    pub always_resets: bool,
}

impl Traffic {
    /// Delays a message, and returns whether it arrives.
    pub(crate) async fn carry(self, weather: &Weather) -> bool {
        let (mut delay_ms, dice) = (self.latency_ms, weather.dice());
        if weather.mishap(self.late_one_in, "late") {
            delay_ms += dice.within(50..dice.one_of([400, 4000]));
        } else if dice.one_in(self.jitter_one_in) {
            delay_ms += dice.within(1..5);
        }
        if delay_ms > 0 {
            sleep(Duration::from_millis(delay_ms)).await;
        }
        !weather.mishap(self.lost_one_in, "lost")
    }
}

#[derive(Clone)]
pub struct SimulatedNetwork {
    pub(super) weather: Weather,
    state: Arc<Mutex<State>>,
    stir: Arc<Notify>,
}

#[derive(Default)]
struct State {
    traffic: Traffic,
    listeners: BTreeMap<String, Listener>,
    /// How many faults cut each direction.
    cuts: BTreeMap<(Machine, Machine), u32>,
    /// The furthest byte that anyone has sent for each file.
    sent: BTreeMap<FileId, u64>,
    trap: Option<(&'static str, oneshot::Sender<Transaction>)>,
}

#[derive(Clone)]
pub(super) struct Listener {
    pub machine: Machine,
    pub process: Process,
    pub service: Arc<dyn Service>,
}

/// Lasts until it is dropped.
pub struct Cut {
    network: SimulatedNetwork,
    direction: (Machine, Machine),
}

impl Drop for Cut {
    fn drop(&mut self) {
        *self.network.state.lock().cuts.entry(self.direction).or_default() -= 1;
    }
}

impl SimulatedNetwork {
    pub(super) fn new(weather: Weather) -> Self {
        Self { weather, state: Arc::default(), stir: Arc::default() }
    }

    pub fn traffic(&self) -> Traffic {
        self.state.lock().traffic
    }

    pub fn set_traffic(&self, traffic: Traffic) {
        self.state.lock().traffic = traffic;
    }

    pub fn cut(&self, from: Machine, to: Machine) -> Cut {
        *self.state.lock().cuts.entry((from, to)).or_default() += 1;
        Cut { network: self.clone(), direction: (from, to) }
    }

    pub(super) fn is_cut(&self, from: Machine, to: Machine) -> bool {
        self.state.lock().cuts.get(&(from, to)).is_some_and(|cuts| *cuts > 0)
    }

    pub(super) fn listen(&self, address: String, listener: Listener) {
        self.state.lock().listeners.insert(address, listener);
    }

    /// Frees the services, which hold the network in their turn.
    pub(super) fn close(&self) {
        let listeners = std::mem::take(&mut self.state.lock().listeners);
        drop(listeners);
    }

    /// Fails the next commit that changes a row of `table`, and returns it for the caller to apply.
    pub fn trap_commit(&self, table: &'static str) -> oneshot::Receiver<Transaction> {
        let (sender, trapped) = oneshot::channel();
        self.state.lock().trap = Some((table, sender));
        trapped
    }

    pub(super) fn is_trapped(&self, transaction: &Transaction) -> bool {
        let changes = |table: &str| {
            transaction.changes.iter().any(|(key, _)| key.starts_with(table.as_bytes()))
        };
        let trap = self.state.lock().trap.take_if(|(table, _)| changes(table));
        trap.is_some_and(|(_, sender)| sender.send(transaction.clone()).is_ok())
    }

    pub fn sent_bytes(&self, file: FileId) -> u64 {
        self.state.lock().sent.get(&file).copied().unwrap_or(0)
    }

    /// Returns when a node is next asked for more than its status.
    pub async fn stirred(&self) {
        self.stir.notified().await;
    }

    fn overhear(&self, from: Machine, address: &str, message: &Message) {
        let Ok(Envelope { request, .. }) = postcard::from_bytes(&message.head) else { return };
        let length = message.body.iter().map(|piece| piece.len() as u64).sum::<u64>();
        match request {
            Request::Status => return,
            Request::Append { file, offset, .. } => {
                let end = self.sent_bytes(file).max(u64::from(offset) + length);
                self.state.lock().sent.insert(file, end);
            }
            _ => {}
        }
        self.weather.note(format_args!("{from:?} asks {address}: {request:?} with {length}"));
        self.stir.notify_waiters();
    }

    /// Takes a message on its way, and returns whether it arrives.
    async fn carry(&self, from: Machine, to: Machine) -> bool {
        let (traffic, was_cut) = (self.traffic(), self.is_cut(from, to));
        let traffic =
            Traffic { lost_one_in: if was_cut { 0 } else { traffic.lost_one_in }, ..traffic };
        traffic.carry(&self.weather).await && !was_cut
    }

    /// `None` if the request or its reply is lost.
    async fn deliver(self, from: Machine, to: Listener, request: Message) -> Option<Message> {
        self.carry(from, to.machine).await.then_some(())?;
        let reply = to.process.run(to.service.handle(request)).await?;
        self.carry(to.machine, from).await.then_some(reply)
    }
}

/// The network and the catalog, as one host reaches them.
#[derive(Clone)]
pub(super) struct Port {
    pub network: SimulatedNetwork,
    pub machine: Machine,
}

#[async_trait]
impl Network for Port {
    async fn call(&self, role: Role, address: &str, request: Message) -> io::Result<Message> {
        let Self { network, machine } = self;
        if role == Role::Node {
            network.overhear(*machine, address, &request);
        }
        let listener = network.state.lock().listeners.get(address).cloned();
        let listener = listener.ok_or(io::ErrorKind::ConnectionRefused)?;
        let send =
            |request| tokio::spawn(network.clone().deliver(*machine, listener.clone(), request));
        if network.weather.mishap(network.traffic().repeated_one_in, "repeated") {
            send(request.clone());
        }
        match send(request).await? {
            Some(reply) => Ok(reply),
            None if !network.traffic().always_resets && network.weather.dice().one_in(2) => {
                std::future::pending().await
            }
            None => {
                sleep(Duration::from_millis(1)).await;
                Err(io::ErrorKind::ConnectionReset.into())
            }
        }
    }
}
