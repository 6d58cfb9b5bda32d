//! Block volumes beside tuned qcow2.

mod api;
mod cases;
mod fio;
mod host;
mod load;
mod qemu;
mod vhost;

pub use cases::all as cases;
