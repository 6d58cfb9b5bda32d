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
mod initramfs;
mod kernel;
mod link;
mod qemu;
mod sandbox;
mod session;
mod settings;
mod vmm;

pub use accelerator::KvmProbe;
pub use client::run_command;
pub use coppice_agent::Command;
pub use error::Error;
pub use qemu::DISK_SOCKET;
pub use sandbox::Sandbox;
pub use session::Session;
pub use settings::{Accelerator, Machine, Settings};
