//! Reclaiming that runs unasked.

use std::collections::BTreeSet;
use std::time::Duration;

use coppice_log::{SegmentId, ZoneSet};
use tokio::time::{Instant, sleep, timeout};

use crate::clean::Effort;
use crate::{ReclaimError, Reclaimer};

const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// Counting takes at most one part in this many of the time.
const COUNTING_SHARE: u32 = 8;
/// With no change for this long, cleaning competes with nobody.
const QUIET: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const STRAYS_INTERVAL: Duration = Duration::from_secs(600);

/// A segment moves to the cold store after one to two of these, once its short-lived data is dead.
const COOLING: Duration = Duration::from_secs(30);

/// What the last rounds saw.
struct Watch {
    revision: Option<u64>,
    changed_at: Instant,
    is_tidy: bool,
    /// The newest segment as of the last two ends of a cooling period.
    newest: [SegmentId; 2],
    cooled_at: Instant,
}

impl Reclaimer {
    pub async fn run(self) {
        tokio::join!(biased; self.keep_reclaiming(), self.keep_removing_strays(), self.keep_scrubbing());
    }

    async fn keep_reclaiming(&self) {
        let mut watch = Watch {
            revision: None,
            changed_at: Instant::now(),
            is_tidy: false,
            newest: [SegmentId(0); 2],
            cooled_at: Instant::now(),
        };
        let (mut pause, mut last_complaint) = (LOOK_INTERVAL, None);
        loop {
            _ = timeout(pause, self.volumes.segments().pace().spent()).await;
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
        if !self.volumes.hosts().is_leader() {
            return Ok(LOOK_INTERVAL);
        }
        let segments = self.volumes.segments();
        let revision = segments.catalog().revision().await?;
        let changed =
            watch.revision.replace(revision) != Some(revision) || segments.pace().holds_writers();
        if changed {
            (watch.changed_at, watch.is_tidy) = (Instant::now(), false);
        } else if watch.is_tidy || watch.changed_at.elapsed() < QUIET {
            return Ok(LOOK_INTERVAL);
        }
        let began = Instant::now();
        let survey = self.census().await?.survey.clone();
        let newest = survey.unprotected.last().map(|(segment, _)| *segment);
        if watch.cooled_at.elapsed() >= COOLING {
            (watch.newest, watch.cooled_at) =
                ([watch.newest[1], newest.unwrap_or(SegmentId(0))], began);
        }
        let pause = LOOK_INTERVAL.max(began.elapsed() * COUNTING_SHARE);
        let mut sets = BTreeSet::from_iter(survey.unprotected.iter().map(|(_, it)| &it.zones));
        let anywhere = ZoneSet::default();
        sets.insert(&anywhere);
        watch.is_tidy = !changed || sets.into_iter().any(|zones| segments.is_short_of_space(zones));
        let round = self
            .round(if watch.is_tidy {
                Effort::Thorough
            } else {
                Effort::Paced { cool_through: watch.newest[0] }
            })
            .await?;
        match round.failure {
            Some(error) if round.freed_bytes == 0 => Err(error),
            _ => Ok(pause.saturating_sub(began.elapsed())),
        }
    }

    async fn keep_removing_strays(&self) {
        loop {
            sleep(RETRY_INTERVAL).await;
            if !self.volumes.hosts().is_leader() {
                continue;
            }
            match self.volumes.segments().remove_strays().await {
                Ok(_) => sleep(STRAYS_INTERVAL).await,
                Err(error) => tracing::warn!(%error, "cannot remove stray files"),
            }
        }
    }
}
