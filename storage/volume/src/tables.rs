//! What the catalog holds about volumes.
//!
//! Deleting a volume removes only its name, record and claim. Checkpoints and log entries without a
//! volume, and snapshots that nothing holds, are garbage that no transaction can bring back.

use coppice_catalog::{Table, Transaction, id_type};
use coppice_log::{LogId, LogPosition, Span, ZoneSet};
use coppice_tree::Subtree;
pub use coppice_types::{Kind, Origin};
use serde::{Deserialize, Serialize};

use crate::keyed::Key;
use crate::{HostId, Label, Reference, Root, Tree, VolumeError, VolumeName};

id_type!(VolumeId);
id_type!(SnapshotId);
id_type!(PinId);

pub const NAMES: Table<VolumeName, VolumeId> = Table::new("name");
pub const VOLUMES: Table<VolumeId, VolumeRecord> = Table::new("volume");
pub const CLAIMS: Table<VolumeId, Claim> = Table::new("claim");
/// Changes whenever a volume gains a checkpoint or attachment, which a deletion must not overlook.
pub const HOLDS: Table<VolumeId, u64> = Table::new("holds");
/// Volumes that are being imported, and have no name yet.
pub const STAGED: Table<VolumeId, HostId> = Table::new("staged");
pub const CHECKPOINTS: Table<(VolumeId, Label), CheckpointRecord> = Table::new("checkpoint");
/// Temporary checkpoints, which last no longer than the process.
pub const PINS: Table<PinId, PinRecord> = Table::new("pin");
pub const SNAPSHOTS: Table<SnapshotId, SnapshotRecord> = Table::new("snapshot");
/// The snapshots that are still pending.
pub const UNFOLDED: Table<SnapshotId, ()> = Table::new("unfolded");
/// The log that each host's folds write their nodes to, one for each set of zones.
pub const NODE_LOGS: Table<(HostId, ZoneSet), LogId> = Table::new("node-log");
/// What a boot read. It is kept while its volume, or a branch of that, exists.
pub const BOOTS: Table<VolumeId, crate::boot::BootRecord> = Table::new("boot");
pub const ATTACHMENTS: Table<(VolumeId, u64), AttachmentRecord> = Table::new("attachment");
pub const ENDPOINTS: Table<(HostId, String), ()> = Table::new("endpoint");

impl VolumeId {
    pub fn log(self) -> LogId {
        LogId(self.0)
    }
}

impl SnapshotId {
    /// The state with no data, which has no record.
    pub const EMPTY: Self = Self(0);
}

/// Who may write to a volume. Every change to the volume is conditional on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// Raised with each change, which fences whoever may still be writing.
    epoch: u64,
    /// A volume without an owner has no log.
    pub owner: Option<HostId>,
}

impl Claim {
    pub(crate) fn passed_to(self, owner: Option<HostId>) -> Self {
        Self { epoch: self.epoch + 1, owner }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinRecord {
    pub host: HostId,
    pub snapshot: SnapshotId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Shape {
    Block {
        size_bytes: u64,
    },
    Files,
    /// Files that come from the bucket which the volume `source` was made on.
    Bucket {
        source: VolumeId,
    },
}

impl Shape {
    /// Zero for files, which have no fixed size.
    pub fn size_bytes(self) -> u64 {
        if let Self::Block { size_bytes } = self { size_bytes } else { 0 }
    }

    pub fn bucket_source(self) -> Option<u64> {
        if let Self::Bucket { source } = self { Some(source.0) } else { None }
    }

    pub fn kind(self) -> Kind {
        if let Self::Block { .. } = self { Kind::Block } else { Kind::Files }
    }
}

impl From<coppice_types::WrongKind> for VolumeError {
    fn from(error: coppice_types::WrongKind) -> Self {
        match error.wanted {
            Kind::Block => Self::NotBlocks(error.reference),
            Kind::Files => Self::NotFiles(error.reference),
        }
    }
}

/// What a checkpoint or branch takes over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub shape: Shape,
    pub snapshot: SnapshotId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub name: VolumeName,
    pub base: State,
    /// The log from here on lies over `base`.
    pub log_start: LogPosition,
    /// Raised whenever completed writes may have been lost.
    pub continuity: u64,
    pub restores: u64,
    pub created_unix_ms: u64,
    pub origin: Option<Origin>,
    /// They never change, and all that shares data with the volume has the same.
    pub zones: ZoneSet,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointRecord {
    pub state: State,
    pub created_unix_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SnapshotRecord {
    /// Its segments are not reclaimed until it is folded.
    Pending {
        base: SnapshotId,
        spans: Vec<Span>,
    },
    /// `None` is the empty state of any kind of volume.
    Blocks(Option<Subtree<u64>>),
    Items(Subtree<Key>),
}

impl SnapshotRecord {
    pub(crate) fn folded(root: Root) -> Self {
        match root {
            None => Self::Blocks(None),
            Some(Tree::Blocks(root)) => Self::Blocks(Some(root)),
            Some(Tree::Items(root)) => Self::Items(root),
        }
    }

    /// `None` while it is pending.
    pub fn root(&self) -> Option<Root> {
        match self {
            Self::Pending { .. } => None,
            Self::Blocks(root) => Some(root.clone().map(Tree::Blocks)),
            Self::Items(root) => Some(Some(Tree::Items(root.clone()))),
        }
    }

    pub(crate) fn publish_pending(&self, id: SnapshotId) -> Transaction {
        SNAPSHOTS.insert(&id, self).and(UNFOLDED.put(&id, &()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttachmentRecord {
    pub reference: Reference,
    pub host: HostId,
    pub endpoint: String,
    pub read_only: bool,
    /// Of the volume, when the attachment was made.
    pub continuity: u64,
}
