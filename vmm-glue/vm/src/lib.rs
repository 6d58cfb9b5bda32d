//! MicroVM sandboxes on QEMU.
//!
//! A sandbox is a folder and a QEMU process that works in it. The caller serves the root disk on
//! [`DISK_SOCKET`] there. Nothing else ties QEMU to the process that started it, so another can
//! [`Sandbox::adopt`] it. The guest is untrusted: every read from it and wait for it is bounded.

mod accelerator;
mod client;
mod console;
mod cycles;
mod error;
pub mod files;
mod folder;
mod image;
mod initramfs;
mod kernel;
mod link;
mod memory;
mod monitor;
mod pages;
mod qemu;
mod sandbox;
mod saved;
mod session;
mod settings;
mod vmm;

pub use accelerator::KvmProbe;
pub use client::{Control, Streams, run_command};
pub use coppice_agent::files::Offer;
pub use coppice_agent::{Command, Window};
pub use error::Error;
pub use qemu::DISK_SOCKET;
pub use sandbox::{Halted, Remains, Sandbox};
pub use saved::{Saved, Store};
pub use session::Session;
pub use settings::{Accelerator, Machine, Settings};
