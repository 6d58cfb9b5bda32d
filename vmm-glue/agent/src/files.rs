//! A file volume in the guest. Each has a port of its own to a *server* process on the host.
//!
//! The agent sends [`Kind::Wake`] and gets a [`Kind::Hello`] with an [`Offer`]. Then FUSE requests
//! travel as [`Kind::Input`], and replies and notices as [`Kind::Output`]. The server echoes a
//! [`Kind::Hold`] when all is answered and durable, and then sends nothing until the next `Wake`.
//!
//! [`Kind::Wake`]: crate::Kind::Wake
//! [`Kind::Hello`]: crate::Kind::Hello
//! [`Kind::Input`]: crate::Kind::Input
//! [`Kind::Output`]: crate::Kind::Output
//! [`Kind::Hold`]: crate::Kind::Hold

/// The kernel parameter that says how many such ports there are.
pub const COUNT_PARAMETER: &str = "COPPICE_MOUNTS";
/// The most that one read or write carries, so that it fits a frame with its headers.
pub const TRANSFER_BYTES_MAX: u32 = 120 * 1024;

pub fn port_name(index: usize) -> String {
    format!("coppice.files.{index}")
}

/// What a server has for the guest to mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Differs for each server process.
    pub server: String,
    /// While this stays the same, a node's number means the same file.
    pub identity: String,
    pub volume: String,
    pub read_only: bool,
    pub path: String,
}

impl Offer {
    /// The fields, joined by NUL bytes.
    pub fn encode(&self) -> Vec<u8> {
        let access = if self.read_only { "ro" } else { "rw" };
        [&self.server, &self.identity, &self.volume, access, &self.path].join("\0").into_bytes()
    }

    pub fn decode(payload: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(payload).ok()?.split('\0').map(String::from);
        Some(Self {
            server: fields.next()?,
            identity: fields.next()?,
            volume: fields.next()?,
            read_only: fields.next()? == "ro",
            path: fields.next()?,
        })
    }
}

/// What the relay must know of a FUSE request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Opens the session. A new server must be given it again.
    Init,
    /// May wait for ever, so no hold waits for it, and a new server must be given it again.
    AwaitLock,
    Unanswered,
    Other,
}

impl Request {
    /// By the opcodes of linux/fuse.h.
    pub fn of(message: &[u8]) -> Self {
        match message.get(4..).and_then(<[u8]>::first_chunk).copied().map(u32::from_le_bytes) {
            Some(26) => Self::Init,
            Some(33) => Self::AwaitLock,
            // FORGET, INTERRUPT, NOTIFY_REPLY and BATCH_FORGET.
            Some(2 | 36 | 41 | 42) | None => Self::Unanswered,
            Some(_) => Self::Other,
        }
    }
}

/// The number that a request shares with its reply. A notice has zero.
pub fn serial_of(message: &[u8]) -> u64 {
    message.get(8..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_le_bytes(*bytes))
}
