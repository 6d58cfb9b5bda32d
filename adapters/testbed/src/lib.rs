//! Real servers and a faulty network on loopback, for tests and benchmarks.
//!
//! Their programs must be on `PATH`. Everything stops when it is dropped.

mod emulators;
mod etcd;
mod executor;
mod minio;
mod process;
mod proxy;

pub use emulators::Emulator;
pub use etcd::Etcd;
pub use executor::outside_runtime;
pub use minio::Minio;
pub use process::{Process, unused_address};
pub use proxy::Proxy;
