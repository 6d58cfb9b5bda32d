//! Calls between the processes of one cluster, over TCP with mutual TLS 1.3.
//!
//! A certificate proves a role and not an address, so one for each role serves every machine.

mod client;
mod error;
pub mod frame;
mod init;
mod node_server;
mod secrets;
mod serve;
mod socket;

pub use client::{Client, PoolLimits};
pub use error::SecretsError;
pub use init::CA_FILE;
pub use node_server::NodeServer;
pub use secrets::Secrets;
pub use serve::{is_call_from_host, serve_calls};

/// The ALPN name of the calls.
pub const PEER_PROTOCOL: &[u8] = b"coppice-peer";

/// TLS reads 4 KiB at a time, so a buffer beneath it saves most of the system calls.
const SOCKET_BUFFER_BYTES: usize = 64 << 10;
