//! What the catalog holds about segments and logs.

use coppice_catalog::{Table, Transaction};
use coppice_disk::FileId;
use serde::{Deserialize, Serialize};

use crate::crypto::Salt;
use crate::{KeyId, SegmentId};

coppice_catalog::id_type!(LogId);

pub const SEGMENTS: Table<SegmentId, SegmentRecord> = Table::new("segment");
/// The segments of each log, by ordinal. A segment is never reclaimed while it is listed here.
pub const LOGS: Table<(LogId, u32), LogEntry> = Table::new("log");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentRecord {
    pub master_key: KeyId,
    pub salt: Salt,
    pub placement: Placement,
    pub state: SegmentState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    Local(FileId),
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
    /// Of the disk, when the segment was opened.
    pub incarnation: u128,
}

impl SegmentRecord {
    pub fn file(&self) -> FileId {
        let Placement::Local(file) = self.placement;
        file
    }

    /// Fixes the length of the segment, if it is still as this says.
    pub(crate) fn seal(&self, segment: SegmentId, length: u32) -> Transaction {
        let sealed = Self { state: SegmentState::Sealed { length }, ..self.clone() };
        SEGMENTS.replace(&segment, self, &sealed)
    }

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
