//! Gives back the space that nothing reaches, and checks what is left.
//!
//! Writers never touch a reference count. The reclaimer compares the roots that it has counted with
//! one consistent scan of the catalog, and deletes only on the strength of complete counts.
//!
//! One host leads and does this work. Nothing depends on its being the only one: what a scan finds
//! dead stays dead, and every move and deletion is a compare-and-swap.

mod background;
mod clean;
mod counts;
mod error;
mod fsck;
mod reencrypt;
mod scrub;
mod survey;
mod usage;

use std::sync::Arc;

use coppice_catalog::Catalog;
use coppice_log::{LogError, SegmentId};
use coppice_volume::{VolumeError, Volumes};
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard};

pub use clean::GcReport;
use counts::{Counts, RangeCounts, Unreadable};
pub use error::ReclaimError;
pub use fsck::{FsckReport, Problem};
use survey::Survey;
pub use usage::Usage;

#[derive(Clone)]
pub struct Reclaimer {
    volumes: Volumes,
    /// Holds derived state only: a full walk can rebuild all of it.
    store: Catalog,
    /// Empty before the first count and after one that failed.
    census: Arc<Mutex<Option<Census>>>,
    /// Held while segments are deleted or moved, or must not be. Taken before `census`.
    moving: Arc<Mutex<()>>,
}

/// Complete counts of exactly the roots in a survey.
struct Census {
    survey: Arc<Survey>,
    counts: Counts,
}

type CensusGuard = OwnedMappedMutexGuard<Option<Census>, Census>;

impl Reclaimer {
    pub fn new(volumes: Volumes, store: Catalog) -> Self {
        Self { volumes, store, census: Arc::default(), moving: Arc::default() }
    }

    /// Brings the counts up to date with the catalog.
    async fn census(&self) -> Result<CensusGuard, ReclaimError> {
        match self.try_census().await {
            // Another host that leads may have reclaimed a root while this one was counting it.
            Err(ReclaimError::Volume(VolumeError::Log(LogError::Gone(_)))) => {
                self.try_census().await
            }
            counted => counted,
        }
    }

    async fn try_census(&self) -> Result<CensusGuard, ReclaimError> {
        let mut slot = self.census.clone().lock_owned().await;
        let catalog = self.volumes.segments().catalog();
        let revision = catalog.revision().await?;
        let census = match slot.take() {
            Some(census) if census.survey.revision == revision => census,
            earlier => {
                let survey = Survey::take(catalog).await?;
                let counts = match earlier {
                    Some(census) => census.counts,
                    None => Counts::load(&self.store, &counts::KEPT).await?,
                };
                Census { counts: self.recount(counts, &survey).await?, survey: Arc::new(survey) }
            }
        };
        Ok(OwnedMutexGuard::map(slot, |slot| slot.insert(census)))
    }

    /// A segment's counts as of the last census. `None` if that failed, or nothing reaches it.
    async fn counted_ranges(
        &self,
        segment: SegmentId,
    ) -> Result<Option<RangeCounts>, ReclaimError> {
        let Some(census) = &*self.census.lock().await else { return Ok(None) };
        Ok(Some(census.counts.ranges(segment).await?).filter(|ranges| ranges.run_count() > 0))
    }

    async fn recount(&self, counts: Counts, survey: &Survey) -> Result<Counts, ReclaimError> {
        let (nodes, roots) = (self.volumes.forest(), survey.complete_roots()?);
        match counts.update(nodes, &roots, &mut Unreadable::Fail).await {
            Err(error @ (ReclaimError::CountsDisagree | ReclaimError::DroppedNodeLost(_))) => {
                tracing::warn!(%error, "counting all references afresh");
                let blank = Counts::blank(&self.store, &counts::KEPT).await?;
                blank.update(nodes, &roots, &mut Unreadable::Fail).await
            }
            counted => counted,
        }
    }
}
