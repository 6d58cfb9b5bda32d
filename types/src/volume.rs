//! Volumes and checkpoints.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Reference;

/// A volume or checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Description {
    pub reference: Reference,
    /// Never used again, even if the name is.
    pub volume_id: u64,
    pub kind: Kind,
    /// Zero for files.
    pub size_bytes: u64,
    pub created_unix_ms: u64,
    /// What a volume was branched from.
    pub origin: Option<Origin>,
    /// The volume whose bucket its files come from, which may be itself.
    pub bucket_source: Option<u64>,
}

impl Description {
    /// Orders volumes by name, each before its checkpoints from oldest to newest.
    pub fn rank(&self) -> impl Ord + use<> {
        (self.reference.volume.clone(), self.reference.label.is_some(), self.created_unix_ms)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Block,
    Files,
}

/// What a volume was branched from, which may be gone by now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Origin {
    pub volume_id: u64,
    pub reference: Reference,
}

/// A mount of a file volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Mount {
    /// As the mount itself says.
    pub place: String,
    pub read_only: bool,
    pub exclusive: bool,
    /// Whether it has the volume to itself, and answers operations without asking the host.
    pub delegated: bool,
    /// False once its lease has run out.
    pub responsive: bool,
}

/// A volume that is not of the kind that is `wanted`.
#[derive(Clone, Debug)]
pub struct WrongKind {
    pub reference: Reference,
    pub wanted: Kind,
}

impl Kind {
    pub fn require(self, wanted: Self, reference: &Reference) -> Result<(), WrongKind> {
        if self == wanted {
            Ok(())
        } else {
            Err(WrongKind { reference: reference.clone(), wanted })
        }
    }
}
