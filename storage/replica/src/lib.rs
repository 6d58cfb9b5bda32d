//! Segments kept in three zones.
//!
//! A replica takes only contiguous appends and acknowledges only what it has synced, so replicas are
//! prefixes of one another. Data is durable once two of the replicas that the catalog lists have it.
//! A takeover fences all of them but one, and so meets at least one of any two.

mod node;
mod nodes;
pub mod protocol;
mod reader;
mod registry;
mod writer;
mod zones;

pub use node::Node;
pub use nodes::NodeStatus;
pub use registry::{NodeIdentity, RegistryError};
pub use zones::Zones;

/// Each in a zone of its own.
const COPIES: usize = 3;
const HELD_ZONES_MAX: usize = 16;
const QUORUM: usize = 2;
/// The most that one request carries.
const BATCH_BYTES_MAX: u32 = 2 << 20;
