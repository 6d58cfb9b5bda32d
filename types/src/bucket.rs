//! Volumes on the user's own bucket.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// How a volume stands with its bucket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = BucketStatus)]
pub struct Status {
    pub url: String,
    pub endpoint: Option<String>,
    pub read_only: bool,
    /// False for a checkpoint or branch.
    pub follows_bucket: bool,
    pub refresh_seconds: u64,
    pub pending_files: u64,
    pub pending_bytes: u64,
    /// Why write-back is failing, or else why a read or listing last failed.
    pub last_error: Option<String>,
    pub conflict_count: u64,
    /// The latest, oldest first.
    pub conflicts: Vec<Conflict>,
    /// The first of the keys that listings have met and cannot show.
    pub hidden: Vec<Hidden>,
    pub requests: Requests,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Conflict {
    pub key: String,
    pub kind: ConflictKind,
    /// Where this volume's version is now.
    pub kept_as: Option<String>,
    pub unix_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConflictKind {
    BothWrote,
    /// It was written here, and is back.
    DeletedOutside,
    /// It was written outside, and stays.
    DeletedHere,
    /// Only its name or attributes had changed here, and that is given up.
    ChangeDropped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Hidden {
    pub key: String,
    pub reason: HiddenReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HiddenReason {
    /// Empty, `.`, `..`, or with a zero byte.
    InvalidName,
    NameTooLong,
    DirectoryOfSameName,
    /// Its key ends in a slash, yet it has contents.
    DirectoryWithContents,
    TooLarge,
}

/// What this host has asked of the bucket since it opened the volume, retries included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Requests {
    pub list: u64,
    pub head: u64,
    pub get: u64,
    pub put: u64,
    pub delete: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Prefetched {
    pub files: u64,
    pub bytes: u64,
}
