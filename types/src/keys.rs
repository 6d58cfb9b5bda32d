//! The master key, which is named by an id that does not reveal it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::HostId;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct KeyStatus {
    /// The id of the master key.
    pub key: String,
    pub rotated_unix_ms: Option<u64>,
    /// The segments that a former key can still read.
    pub old_segments: u64,
    /// Of one copy of those that are sealed.
    pub old_bytes: u64,
    pub hosts: Vec<HostKeys>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct HostKeys {
    pub host: HostId,
    /// The key that it writes under. Null if it does not answer, or lacks the master key.
    pub key: Option<String>,
    /// The key that it is ready to rotate to.
    pub next: Option<String>,
    /// Where it looks for that.
    pub next_path: Option<String>,
    pub problem: Option<String>,
}
