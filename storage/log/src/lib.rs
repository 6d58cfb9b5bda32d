//! Encrypted, append-only segments, and the logs made of them.
//!
//! No position of a segment is written twice: the position is the nonce.

mod crypto;
mod error;
mod extent;
pub mod record;
mod recovery;
mod scan;
mod segments;
mod tables;
mod writer;

pub use crypto::{KeyId, MasterKey};
pub use error::LogError;
pub use extent::{CHUNK_BYTES, Extent, LogPosition, SegmentId, Span};
pub use recovery::{Recovered, recover};
pub use segments::{KeptRanges, Priority, SegmentLimits, Segments};
pub use tables::{LOGS, LogEntry, LogId, Placement, SEGMENTS, SegmentRecord, SegmentState};
pub use writer::{Appended, Log, PAYLOAD_BYTES_MAX, Release, Turn, Written};
