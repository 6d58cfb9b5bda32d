//! A [`BlockDevice`](coppice_device::BlockDevice) as a virtio-blk disk, over vhost-user.
//!
//! An idle attachment is one tokio task. A connected front end gets a thread for its messages
//! (`session`) and one for each ring that it starts (`worker`). A worker parses requests
//! ([`request`]), polls the device's futures itself (`execute`), and completes them in a way that
//! a successor can take over after a crash (`ring`, `in_flight`).
//!
//! Neither the guest nor the VMM is trusted. Nothing is read twice from guest memory, and the
//! device never sees a reference into it.

mod buffers;
mod config;
mod dirty_log;
mod doorbell;
mod execute;
mod fault;
mod in_flight;
mod memory;
mod protocol;
pub mod request;
mod ring;
mod server;
mod session;
mod sigbus;
mod worker;

pub use server::Server;
