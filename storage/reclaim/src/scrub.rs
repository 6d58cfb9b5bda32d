//! Finding decay early, and healing it where another copy is good.

use std::ops::Range;
use std::time::Duration;

use coppice_catalog::Table;
use coppice_log::{LogError, SegmentId, Tier};
use tokio::time::sleep;

use crate::survey::Survey;
use crate::{ReclaimError, Reclaimer};

/// The last segment that was scrubbed.
const SCRUBBED: Table<(), SegmentId> = Table::new("scrubbed");
const ROUND: Duration = Duration::from_secs(7 * 24 * 3600);
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const PAUSE_MIN: Duration = Duration::from_secs(4);
const PAUSE_MAX: Duration = Duration::from_secs(3600);

pub(crate) enum Finding {
    Sound,
    Healed,
    /// Every chunk is good in some copy, but the bad copy is still there.
    Unhealed(Option<LogError>),
    /// The chunks that no copy has intact.
    Damaged(Vec<Range<u32>>),
}

impl Reclaimer {
    /// Reads all live data from the device about once a week.
    pub(crate) async fn keep_scrubbing(&self) {
        let mut pause = FIRST_PAUSE;
        loop {
            sleep(pause).await;
            if !self.volumes.hosts().is_leader() {
                continue;
            }
            match self.scrub_next().await {
                Ok(segment_count) => {
                    pause = (ROUND / segment_count.max(1)).clamp(PAUSE_MIN, PAUSE_MAX)
                }
                Err(ReclaimError::Volume(error)) if error.is_transient() => {
                    tracing::warn!(%error, "cannot scrub for now")
                }
                Err(error) => {
                    tracing::error!(%error, "the scrub found a fault: run `coppice fsck`")
                }
            }
        }
    }

    /// Returns how many segments there are to scrub.
    async fn scrub_next(&self) -> Result<u32, ReclaimError> {
        let _moving = self.moving.lock().await;
        let last = self.store.get(&SCRUBBED, &()).await?;
        let census = self.census().await?;
        let mut live = census.counts.summaries.keys().copied();
        let (count, first) = (live.len() as u32, live.clone().next());
        let Some(segment) = live.find(|segment| Some(*segment) > last).or(first) else {
            return Ok(0);
        };
        let (ranges, survey) = (census.counts.ranges(segment).await?.live(), census.survey.clone());
        drop(census);
        self.store.commit(SCRUBBED.put(&(), &segment)).await?;
        match self.scrub(segment, &ranges, Some(&survey)).await? {
            Finding::Damaged(chunks) => {
                Err(LogError::Damaged { segment, offset: chunks[0].start }.into())
            }
            Finding::Unhealed(Some(error)) => Err(error.into()),
            Finding::Sound | Finding::Healed | Finding::Unhealed(None) => Ok(count),
        }
    }

    /// Checks every copy of `live`. A bad copy is replaced only if `live` comes from complete counts
    /// of `survey`, because healing keeps nothing else.
    pub(crate) async fn scrub(
        &self,
        segment: SegmentId,
        live: &[Range<u32>],
        survey: Option<&Survey>,
    ) -> Result<Finding, LogError> {
        let segments = self.volumes.segments();
        let verified = segments.verify(segment, live).await?;
        if !verified.damaged.is_empty() {
            return Ok(Finding::Damaged(verified.damaged));
        }
        if !verified.has_bad_copy {
            return Ok(Finding::Sound);
        }
        let record = &verified.record;
        let is_free = |survey: &Survey| {
            survey.unprotected.binary_search_by_key(&segment, |(id, _)| *id).is_ok()
        };
        if !survey.is_some_and(is_free) || record.stored_bytes().is_none() {
            return Ok(Finding::Unhealed(None));
        }
        tracing::warn!(segment = segment.0, "replacing a damaged replica");
        let healed = segments.compact(segment, record, live, Tier::of(&record.placement)).await;
        Ok(healed.map_or_else(|error| Finding::Unhealed(Some(error)), |()| Finding::Healed))
    }
}
