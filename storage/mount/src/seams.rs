//! What a session needs of its surroundings.

use std::io;

use async_trait::async_trait;
use coppice_network::Message;

/// Calls on one lane must never wait behind those on the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Lease,
    Work,
}

#[async_trait]
pub trait Link: Send + Sync + 'static {
    /// Fails if the host goes silent. A call that has failed may still be delivered.
    async fn call(&self, lane: Lane, call: Message) -> io::Result<Message>;
}

#[derive(Clone, Debug)]
pub enum Stale {
    All,
    Inodes(Vec<u64>),
}

/// Whatever caches the session's answers, within the times that [`crate::Session::trust`] gives.
#[async_trait]
pub trait Kernel: Send + Sync + 'static {
    /// It must not wait for an operation of this mount, which may be waiting for another mount
    /// that is here too.
    async fn invalidate(&self, stale: Stale);

    /// Drops every cached name. Operations still complete meanwhile.
    async fn expire_names(&self);

    /// Those of `orphans` that are in use. It must not come to use the others afterwards.
    fn held(&self, orphans: Vec<u64>) -> Vec<u64>;

    /// Whether any file is locked through this mount.
    fn has_locks(&self) -> bool;
}
