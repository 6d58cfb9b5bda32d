//! An NBD server for one [`BlockDevice`](coppice_device::BlockDevice).
//!
//! Each connection has a thread that polls the device's futures itself, so a request that needs
//! no waiting never changes thread. [`protocol`] holds the wire format and does no I/O.

mod buffers;
mod connection;
mod error;
mod execute;
mod handshake;
mod inbox;
mod intake;
mod link;
mod outbox;
pub mod protocol;
mod server;
mod succession;
mod tcp;
mod tls;
mod worker;

pub use server::{CONNECTIONS_MAX, Server, Timeouts};
pub use tcp::{Exports, Offer, Ready, Tls, greet};
