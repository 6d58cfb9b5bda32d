//! What the catalog holds about families. The reclaimer removes the rows of those that are gone.

use coppice_catalog::Table;

use super::Quota;
use crate::tables::VolumeId;

/// The founder of each branch that a token made. Any other volume is its own.
pub const FOUNDERS: Table<VolumeId, VolumeId> = Table::new("family");
/// The same, by founder.
pub const MEMBERS: Table<(VolumeId, VolumeId), ()> = Table::new("member");
/// Changes whenever a token adds a branch or checkpoint, which a count must not overlook.
pub const TURNS: Table<VolumeId, u64> = Table::new("family-turn");
pub const QUOTAS: Table<VolumeId, Quota> = Table::new("quota");
/// Changes whenever a quota does, so that a host watches one row.
pub const QUOTA_CHANGES: Table<(), u64> = Table::new("quota-changes");
