//! A vhost-user-blk front end and driver in user space, for tests and benchmarks.
//!
//! It plays both the VMM and the guest, so a back end can be timed with no emulation. Like a VMM,
//! it can connect again to a restarted back end with requests still on its rings.
//!
//! ```no_run
//! use coppice_vhost_client::{Client, Options, Request};
//!
//! let mut client = Client::connect("disk.sock", Options::default())?;
//! let queue = &mut client.queues[0];
//! for slot in 0..32 {
//!     queue.fill_buffer(slot, &[7; 4096])?;
//!     queue.submit(slot, Request::Write { offset: slot as u64 * 4096, length: 4096 })?;
//! }
//! while queue.outstanding() > 0 {
//!     for completion in queue.wait()? {
//!         completion.status.check()?;
//!     }
//! }
//! queue.run(Request::Flush)?;
//! # Ok::<(), coppice_vhost_client::Error>(())
//! ```

mod client;
mod queue;
mod ring;
mod vmm;

pub use client::{Client, Options, feature};
pub use queue::{Completion, Queue, Request, Status};
pub use ring::Ring;
pub use vmm::Vmm;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the back end closed the connection")]
    Disconnected,
    #[error("the back end completed no request for a minute")]
    TimedOut,
    #[error("the back end answered {0:?}")]
    Failed(Status),
    #[error("the back end completed descriptor {0}, which starts no outstanding request")]
    UnknownCompletion(u32),
    #[error("slot {0} does not exist or holds a request: wait for its completion first")]
    SlotUnavailable(usize),
    #[error("{0} bytes do not fit a slot: raise `buffer_bytes`")]
    TooLong(usize),
    #[error("offsets and lengths must be multiples of 512 bytes")]
    Unaligned,
    #[error("a depth of {0} does not fit a ring")]
    TooDeep(usize),
    #[error("vhost-user: {0}")]
    Protocol(#[from] vhost::Error),
    #[error("cannot map shared memory: {0}")]
    Mapping(#[from] vm_memory::mmap::FromRangesError),
    #[error(transparent)]
    Memory(#[from] vm_memory::GuestMemoryError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
