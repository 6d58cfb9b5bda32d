//! Hosts and storage nodes.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// One host's directory. It outlasts restarts.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema,
)]
pub struct HostId(pub u64);

impl HostId {
    /// The one host of embedded mode.
    pub const SOLE: Self = Self(0);
}

impl fmt::Display for HostId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// In embedded mode there are no hosts or nodes to list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub hosts: Vec<HostStatus>,
    pub nodes: Vec<NodeStatus>,
    pub segments: u64,
    /// Those on nodes with fewer than three replicas that can be read now.
    pub short_segments: u64,
    /// Of one copy of each sealed segment outside the cold store.
    pub hot_bytes: u64,
    pub cold_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct HostStatus {
    pub id: HostId,
    pub address: String,
    pub is_up: bool,
    /// Whether it reclaims, repairs and scrubs.
    pub is_leader: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct NodeStatus {
    pub id: u64,
    pub zone: String,
    pub address: String,
    pub is_up: bool,
    pub is_draining: bool,
    /// As last heard.
    pub available_bytes: Option<u64>,
    pub replicas: u64,
    pub replica_bytes: u64,
}
