//! Space, and its checks.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Reference;

/// The data of a volume or checkpoint, without holes or overhead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub data_bytes: u64,
    /// What no other volume or checkpoint reaches.
    pub own_bytes: u64,
    pub shared_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GcReport {
    pub freed_bytes: u64,
    pub stored_bytes: u64,
    pub live_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FsckReport {
    pub checked_bytes: u64,
    /// Segments that had a damaged replica, which was replaced from a good one.
    pub healed_segments: u64,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub what: String,
    /// The volumes and checkpoints that it affects.
    pub holders: Vec<Reference>,
}
