//! What a host asks of a node. Every request may be repeated or arrive late without harm.

use std::io;

use coppice_disk::FileId;
use coppice_log::{NodeId, Salt, SegmentId};
use coppice_network::Message;
use serde::{Deserialize, Serialize};

/// The right to append to one replica. A node forgets it when it stops, so a replica is never
/// continued after a crash, and a fence needs no record on disk.
pub type Grant = [u8; 16];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope {
    /// A wiped node at the same address must not answer for the one that was there.
    pub node: NodeId,
    pub request: Request,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Returns the available bytes.
    Status,
    /// Returns a [`Grant`]. Nothing else makes a replica.
    Create {
        file: FileId,
    },
    /// Stores the body and syncs it. Returns the available bytes.
    Append {
        file: FileId,
        grant: Grant,
        offset: u32,
    },
    /// Returns the bytes as the body, fewer at the end of the replica.
    Read {
        file: FileId,
        offset: u64,
        length: u32,
        from_device: bool,
    },
    /// Ends all appends, syncs, and returns an [`coppice_log::recovery::Inspection`].
    Fence {
        file: FileId,
        segment: SegmentId,
        salt: Salt,
    },
    /// Ends all appends, and frees what lies past `length`.
    Trim {
        file: FileId,
        length: u32,
    },
    Remove {
        file: FileId,
    },
    /// Returns all files.
    List,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("another node answers at its address")]
    WrongNode,
    #[error("the request is malformed")]
    Malformed,
    #[error("the replica has been fenced")]
    Fenced,
    #[error("the replica takes no more appends")]
    Closed,
    #[error("it has no such replica")]
    NoSuchFile,
    #[error("its disk is full")]
    NoSpace,
    #[error("its disk failed: {0}")]
    Disk(String),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::NoSuchFile,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::NoSpace,
            _ => Self::Disk(error.to_string()),
        }
    }
}

/// For metrics: one of a few names for what a message asks.
pub fn operation(message: &Message) -> &'static str {
    match postcard::from_bytes(&message.head).map(|envelope: Envelope| envelope.request) {
        Ok(Request::Status) => "status",
        Ok(Request::Create { .. }) => "create",
        Ok(Request::Append { .. }) => "append",
        Ok(Request::Read { .. }) => "read",
        Ok(Request::Fence { .. }) => "fence",
        Ok(Request::Trim { .. }) => "trim",
        Ok(Request::Remove { .. }) => "remove",
        Ok(Request::List) => "list",
        Err(_) => "malformed",
    }
}

pub fn is_refusal(reply: &Message) -> bool {
    !matches!(postcard::from_bytes(&reply.head), Ok(Ok::<(), Refusal>(())))
}
