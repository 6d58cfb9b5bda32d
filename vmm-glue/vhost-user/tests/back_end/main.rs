//! The back end over a real socket, on a device in memory.
#![cfg(test)]

mod bad_front_end;
mod bad_requests;
mod dirty_log;
mod harness;
mod lifecycle;
mod parsing;
mod requests;
mod vmms;
