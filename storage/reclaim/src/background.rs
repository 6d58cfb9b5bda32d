//! Reclaiming and scrubbing that run unasked.

use std::time::Duration;

use coppice_catalog::Table;
use coppice_log::SegmentId;
use tokio::time::{Instant, sleep};

use crate::clean::Effort;
use crate::{ReclaimError, Reclaimer};

const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// Counting takes at most one part in this many of the time.
const COUNTING_SHARE: u32 = 8;
/// With no change for this long, cleaning competes with nobody.
const QUIET: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const STRAYS_INTERVAL: Duration = Duration::from_secs(600);

/// The last segment that was scrubbed.
const SCRUBBED: Table<(), SegmentId> = Table::new("scrubbed");
const SCRUB_ROUND: Duration = Duration::from_secs(7 * 24 * 3600);
const SCRUB_PAUSE_MIN: Duration = Duration::from_secs(4);
const SCRUB_PAUSE_MAX: Duration = Duration::from_secs(3600);

/// What the last rounds saw.
struct Watch {
    revision: Option<u64>,
    changed_at: Instant,
    is_tidy: bool,
}

impl Reclaimer {
    pub async fn run(self) {
        tokio::join!(biased; self.keep_reclaiming(), self.keep_removing_strays(), self.keep_scrubbing());
    }

    async fn keep_reclaiming(&self) {
        let mut watch = Watch { revision: None, changed_at: Instant::now(), is_tidy: false };
        let (mut pause, mut last_complaint) = (LOOK_INTERVAL, None);
        loop {
            sleep(pause).await;
            pause = match self.look(&mut watch).await {
                Ok(pause) => pause,
                Err(error) => {
                    if last_complaint.replace(error.to_string()) != last_complaint {
                        tracing::error!(%error, "cannot reclaim space");
                    }
                    watch.revision = None;
                    RETRY_INTERVAL
                }
            };
        }
    }

    /// Runs a round if there is cause, and returns how long to rest.
    async fn look(&self, watch: &mut Watch) -> Result<Duration, ReclaimError> {
        let segments = self.volumes.segments();
        let revision = segments.catalog().revision().await?;
        let changed = watch.revision.replace(revision) != Some(revision);
        if changed {
            (watch.changed_at, watch.is_tidy) = (Instant::now(), false);
        } else if watch.is_tidy || watch.changed_at.elapsed() < QUIET {
            return Ok(LOOK_INTERVAL);
        }
        let began = Instant::now();
        drop(self.census().await?);
        let pause = LOOK_INTERVAL.max(began.elapsed() * COUNTING_SHARE);
        watch.is_tidy = !changed || segments.is_short_of_space();
        let round =
            self.round(if watch.is_tidy { Effort::Thorough } else { Effort::Paced }).await?;
        match round.failure {
            Some(error) if round.freed_bytes == 0 => Err(error),
            _ => Ok(pause.saturating_sub(began.elapsed())),
        }
    }

    async fn keep_removing_strays(&self) {
        loop {
            sleep(RETRY_INTERVAL).await;
            match self.volumes.segments().remove_strays().await {
                Ok(()) => sleep(STRAYS_INTERVAL).await,
                Err(error) => tracing::warn!(%error, "cannot remove stray files"),
            }
        }
    }

    /// Reads all live data from the device about once a week, so that decay is found early.
    async fn keep_scrubbing(&self) {
        let mut pause = SCRUB_PAUSE_MIN * 15;
        loop {
            sleep(pause).await;
            match self.scrub_next().await {
                Ok(segment_count) => {
                    pause = (SCRUB_ROUND / segment_count.max(1))
                        .clamp(SCRUB_PAUSE_MIN, SCRUB_PAUSE_MAX);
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
        let ranges = census.counts.ranges(segment).await?.live();
        drop(census);
        self.store.commit(SCRUBBED.put(&(), &segment)).await?;
        match self.volumes.segments().verify(segment, &ranges).await?.first() {
            Some(chunk) => {
                Err(coppice_log::LogError::Damaged { segment, offset: chunk.start }.into())
            }
            None => Ok(count),
        }
    }
}
