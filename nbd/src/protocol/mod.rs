//! The NBD wire format, free of I/O. Names follow `doc/proto.md` of the NBD project.

mod negotiation;
mod reply;
mod request;

pub use negotiation::{
    GREETING, GuardedNegotiation, Negotiation, Next, OPTION_HEADER_BYTES, OptionHeader, Screened,
    TlsState,
};
pub(crate) use reply::{ReplyHeader, encode_allocations};
pub use request::{Command, REQUEST_BYTES, Refusal, Request};

/// The longest read or write.
pub const PAYLOAD_BYTES_MAX: u32 = 32 << 20;
/// The longest option. The protocol's strings have at most 4,096 bytes each.
pub const OPTION_BYTES_MAX: u32 = 16 << 10;
/// Our number for `base:allocation`, the only metadata context.
const ALLOCATION_CONTEXT_ID: u32 = 1;

/// What a client may know of the device.
#[derive(Clone, Copy, Debug)]
pub struct Export<'a> {
    pub name: &'a str,
    pub size_bytes: u64,
    pub is_read_only: bool,
}

/// What the handshake agreed on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    pub structured_replies: bool,
    pub block_status: bool,
}

/// Input after which the stream cannot be followed, so the connection must end.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("the client sent unknown handshake flags {0:#x}; it must speak newstyle NBD")]
    ClientFlags(u32),
    #[error("the client sent a message without NBD's magic number")]
    Magic,
    #[error("the client sent an option of {0} bytes; the limit is {OPTION_BYTES_MAX}")]
    OptionTooLong(u32),
    #[error("the client sent a write of {0} bytes; the limit is {PAYLOAD_BYTES_MAX}")]
    WriteTooLong(u32),
    #[error("the client asked for an unknown export; it must name the volume, or no export")]
    UnknownExport,
}

/// The `N` bytes of a fixed-size header that start at `start`.
fn field<const N: usize>(header: &[u8], start: usize) -> [u8; N] {
    std::array::from_fn(|index| header[start + index])
}
