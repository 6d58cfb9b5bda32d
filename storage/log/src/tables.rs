//! What the catalog holds about segments and logs.

use coppice_catalog::Table;
use coppice_disk::FileId;
use serde::{Deserialize, Serialize};

use crate::crypto::Salt;
use crate::{KeyId, SegmentId, ZoneSet};

coppice_catalog::id_type!(LogId);
coppice_catalog::id_type!(
    /// One life of a storage node's disk: a node that is wiped comes back as another.
    NodeId
);

pub const SEGMENTS: Table<SegmentId, SegmentRecord> = Table::new("segment");
/// The segments of each log, by ordinal. A segment is never reclaimed while it is listed here.
pub const LOGS: Table<(LogId, u32), LogEntry> = Table::new("log");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentRecord {
    pub master_key: KeyId,
    pub salt: Salt,
    /// Where its copies are, which all have the same bytes.
    pub placement: Vec<Location>,
    pub state: SegmentState,
    /// No copy is ever made outside them.
    pub zones: ZoneSet,
}

/// One physical copy. No location is ever used for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location {
    pub site: Site,
    pub file: FileId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Site {
    /// The host's own disk, in embedded mode.
    Local,
    Node(NodeId),
    Cold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SegmentState {
    Open,
    Sealed {
        length: u32,
    },
    /// Only some ranges are left, packed between two copies of a table of them.
    Compacted {
        table_bytes: u32,
        kept_bytes: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogEntry {
    pub segment: SegmentId,
    /// Of the store, when the segment was opened.
    pub incarnation: u128,
}

impl SegmentRecord {
    /// What the segment takes on disk, once it is sealed.
    pub fn stored_bytes(&self) -> Option<u64> {
        match self.state {
            SegmentState::Open => None,
            SegmentState::Sealed { length } => Some(length.into()),
            SegmentState::Compacted { table_bytes, kept_bytes } => {
                Some(2 * u64::from(table_bytes) + u64::from(kept_bytes))
            }
        }
    }
}
