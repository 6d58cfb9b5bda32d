//! All the segments of an installation: making, sealing, reading, moving and deleting them.

mod cache;
mod compact;
mod kept;
mod lane;
mod lifecycle;
mod open;
mod pace;
mod read;
mod repair;
mod space;
mod verify;

use std::sync::Arc;

use coppice_catalog::Catalog;
use coppice_disk::Disk;
use coppice_runtime::{Cache, Runtime};

use crate::store::{DiskStore, SegmentStore};
use crate::{Keyring, Location, LogError, SEGMENTS, SegmentId, SegmentRecord, Site, ZoneSet};
use cache::ReadCache;
pub use compact::Tier;
pub use kept::KeptRanges;
pub(crate) use lane::Lane;
use lane::Lanes;
pub(crate) use lifecycle::NewSegment;
use open::OpenSegment;
pub use pace::Pace;
pub use space::Priority;
pub use verify::Verified;

#[derive(Clone, Copy, Debug)]
pub struct SegmentLimits {
    /// A segment is sealed rather than grow past this, unless one record is larger.
    pub segment_bytes: u32,
    /// Disk space that users' writes leave to folding, cleaning and the catalog.
    pub reserve_bytes: u64,
    /// Memory for records on their way to the disk.
    pub queue_bytes: u64,
    /// Memory for segments that are open for reading. It bounds their descriptors too.
    pub open_bytes: u64,
    /// Disk space for copies of what is stored elsewhere.
    pub cache_bytes: u64,
}

/// Where segments are kept.
pub struct Stores {
    /// Takes all writes.
    pub hot: Arc<dyn SegmentStore>,
    /// Sealed segments move here.
    pub cold: Option<Arc<dyn Disk>>,
    /// A local disk for what is read from nodes or the cold store. Its files are discarded.
    pub cache: Option<Arc<dyn Disk>>,
}

#[derive(Clone)]
pub struct Segments(Arc<Shared>);

struct Shared {
    runtime: Runtime,
    hot: Arc<dyn SegmentStore>,
    cold: Option<DiskStore>,
    cache: Option<Arc<ReadCache>>,
    catalog: Catalog,
    keys: Keyring,
    limits: SegmentLimits,
    lanes: Lanes,
    pace: Pace,
    open: Cache<SegmentId, OpenSegment>,
}

impl Segments {
    pub fn new(
        runtime: Runtime,
        Stores { hot, cold, cache }: Stores,
        catalog: Catalog,
        keys: Keyring,
        limits: SegmentLimits,
    ) -> Self {
        Self(Arc::new(Shared {
            lanes: Lanes::new(hot.clone(), &limits),
            pace: Pace::default(),
            open: coppice_runtime::cache(limits.open_bytes, 4 * open::DESCRIPTOR_WEIGHT_BYTES),
            cache: cache.map(|disk| ReadCache::new(disk, limits.cache_bytes, runtime.clone())),
            cold: cold.map(DiskStore::cold),
            runtime,
            hot,
            catalog,
            keys,
            limits,
        }))
    }

    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    pub fn catalog(&self) -> &Catalog {
        &self.0.catalog
    }

    pub fn keys(&self) -> &Keyring {
        &self.0.keys
    }

    pub fn limits(&self) -> &SegmentLimits {
        &self.0.limits
    }

    pub fn pace(&self) -> &Pace {
        &self.0.pace
    }

    pub fn spare_bytes(&self, zones: &ZoneSet) -> Result<u64, LogError> {
        self.lane(zones).allowance.spare_bytes()
    }

    pub fn cache_reading(&self) -> Option<coppice_runtime::CacheReading> {
        self.0.cache.as_ref().map(|cache| cache.reading())
    }

    pub fn has_cold_store(&self) -> bool {
        self.0.cold.is_some()
    }

    pub(crate) fn hot(&self) -> &dyn SegmentStore {
        &*self.0.hot
    }

    fn store(&self, tier: Tier) -> Result<&dyn SegmentStore, LogError> {
        match (tier, &self.0.cold) {
            (Tier::Hot, _) => Ok(self.hot()),
            (Tier::Cold, Some(cold)) => Ok(cold),
            (Tier::Cold, None) => Err(LogError::NoColdStore),
        }
    }

    pub(crate) fn lane(&self, zones: &ZoneSet) -> Arc<Lane> {
        self.0.lanes.of(zones)
    }

    pub async fn zones_of(&self, segment: SegmentId) -> Result<ZoneSet, LogError> {
        match self.0.open.peek(&segment) {
            Some(open) => Ok(open.record.zones.clone()),
            None => Ok(self.record(segment).await?.zones),
        }
    }

    /// Whether users' writes are being refused for want of space, or are about to be.
    pub fn is_short_of_space(&self, zones: &ZoneSet) -> bool {
        self.lane(zones).allowance.is_short()
    }

    pub(crate) async fn record(&self, segment: SegmentId) -> Result<SegmentRecord, LogError> {
        self.catalog().get(&SEGMENTS, &segment).await?.ok_or(LogError::Gone(segment))
    }
}

impl Tier {
    pub fn of(placement: &[Location]) -> Self {
        if placement.iter().any(|location| location.site == Site::Cold) {
            Self::Cold
        } else {
            Self::Hot
        }
    }
}
