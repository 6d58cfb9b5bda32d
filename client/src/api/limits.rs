//! Limits on what a volume, and the branches that tokens have made of it, may take together.

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// A field that is absent stays as it is. Null takes a limit on space or rate away, and gives a count
/// its default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LimitsRequest {
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub space_bytes: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub branches: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub checkpoints: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub connections: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub ops_per_second: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub bytes_per_second: Option<Option<u64>>,
}

/// Tells null from a field that is absent.
fn given<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<u64>>, D::Error> {
    Option::deserialize(field).map(Some)
}

/// Null is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Limits {
    pub space_bytes: Option<u64>,
    /// Tokens can make no more than this many.
    pub branches: u64,
    /// Tokens can make none once there are this many.
    pub checkpoints: u64,
    /// Of tokens, to each host.
    pub connections: u64,
    /// On each host.
    pub ops_per_second: Option<u64>,
    /// Read and written, on each host.
    pub bytes_per_second: Option<u64>,
    pub used: LimitsUsed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LimitsUsed {
    /// Null unless space is limited.
    pub space_bytes: Option<u64>,
    pub branches: u64,
    pub checkpoints: u64,
}
