//! The server on a real socket, with a device in memory.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod client;
mod fairness;
mod fixture;
mod handshake;
mod real_clients;
mod requests;
mod scheduling;
