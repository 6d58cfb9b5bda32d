//! Encrypted, append-only segments, and the logs made of them.
//!
//! No position of a segment is written twice: the position is the nonce.

mod crypto;
mod error;
mod extent;
mod keyring;
pub mod record;
pub mod recovery;
mod scan;
mod segments;
pub mod store;
mod tables;
mod writer;
mod zone_set;

pub use crypto::{KeyId, MasterKey, Salt};
pub use error::LogError;
pub use extent::{CHUNK_BYTES, Extent, LogPosition, SegmentId, Span};
pub use keyring::{Keyring, Rotation};
pub use segments::{KeptRanges, Pace, Priority, SegmentLimits, Segments, Stores, Tier, Verified};
pub use tables::{
    LOGS, Location, LogEntry, LogId, NodeId, SEGMENTS, SegmentRecord, SegmentState, Site,
};
pub use writer::{Appended, Log, PAYLOAD_BYTES_MAX, Release, Turn, Written};
pub use zone_set::ZoneSet;
