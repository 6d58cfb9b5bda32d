use std::time::Duration;

use async_trait::async_trait;
use coppice_catalog::CatalogError;
pub use coppice_types::HostId;

/// Who else shares the catalog. The answers decide when a takeover is tried, never whether it is safe.
#[async_trait]
pub trait Hosts: Send + Sync + 'static {
    fn me(&self) -> HostId;

    /// Whether this host is the one to do the installation's upkeep.
    fn is_leader(&self) -> bool;

    /// How long another host has shown no sign of life, if long enough to count as gone.
    async fn absence(&self, host: HostId) -> Result<Option<Duration>, CatalogError>;
}

/// Embedded mode.
pub struct SoleHost;

#[async_trait]
impl Hosts for SoleHost {
    fn me(&self) -> HostId {
        HostId::SOLE
    }

    fn is_leader(&self) -> bool {
        true
    }

    async fn absence(&self, _: HostId) -> Result<Option<Duration>, CatalogError> {
        Ok(Some(Duration::MAX))
    }
}
