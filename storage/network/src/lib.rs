//! The engine's seam to the network: calls between the processes of one cluster.

use std::io;

use async_trait::async_trait;
use bytes::Bytes;

/// The most that a message's head and body may take together.
pub const MESSAGE_BYTES_MAX: usize = 8 << 20;

/// What a process has proved itself to be. Only a host may make calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Host,
    Node,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub head: Vec<u8>,
    /// Bulk bytes, which may arrive divided otherwise than they were sent.
    pub body: Vec<Bytes>,
}

#[async_trait]
pub trait Network: Send + Sync + 'static {
    /// Sends `request` to the process with this role at `address`, and returns its reply.
    ///
    /// It may wait for ever, so the caller sets the time limit by dropping it. A request whose call
    /// fails or is dropped may still be delivered, late and more than once.
    async fn call(&self, role: Role, address: &str, request: Message) -> io::Result<Message>;
}

/// The answering end of [`Network::call`]. Each request is handled to its end.
#[async_trait]
pub trait Service: Send + Sync + 'static {
    async fn handle(&self, request: Message) -> Message;
}
