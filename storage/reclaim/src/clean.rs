//! Deleting dead segments and rewriting sparse ones.

use std::collections::BTreeSet;
use std::time::Duration;

use coppice_log::{KeyId, SEGMENTS, SegmentId, SegmentRecord, SegmentState, Segments, Tier};
pub use coppice_types::GcReport;
use tokio::time::{Instant, sleep};

use crate::{Census, ReclaimError, Reclaimer};

const SEGMENTS_PER_DELETION: usize = 32;
/// Files take whole pages, so rewriting for less frees nothing.
const WASTE_BYTES_MIN: u64 = 4096;
/// A paced round ends after this long, so that the next works from fresher counts.
const PACED_ROUND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Beside writers: keeps waste under half the live bytes, for the least copying.
    Paced { cool_through: SegmentId },
    /// Rewrites every segment of which an eighth is waste, and moves all to the cold store.
    Thorough,
    /// Paced too, but it also rewrites, where they are, the segments under another master key.
    Reencrypt { current: KeyId },
}

#[derive(Default)]
pub(crate) struct Round {
    pub freed_bytes: u64,
    /// The first segment that could not be rewritten. The others were still tried.
    pub failure: Option<ReclaimError>,
}

#[derive(Default)]
struct Plan {
    dead: Vec<(SegmentId, SegmentRecord)>,
    abandoned: Vec<(SegmentId, SegmentRecord)>,
    /// Emptiest first, after any that are to be reencrypted.
    sparse: Vec<Candidate>,
    live_bytes: u64,
    waste_bytes: u64,
}

struct Candidate {
    segment: SegmentId,
    record: SegmentRecord,
    live_bytes: u64,
    waste_bytes: u64,
    destination: Tier,
}

impl Candidate {
    fn moves(&self) -> bool {
        self.destination != Tier::of(&self.record.placement)
    }

    fn waste_permille(&self) -> u64 {
        1000 * self.waste_bytes / (self.live_bytes + self.waste_bytes)
    }
}

impl Plan {
    fn new(census: &Census, effort: Effort, has_cold_store: bool) -> Self {
        let mut plan = Self::default();
        for (segment, record) in census.survey.unprotected.iter().cloned() {
            match (census.counts.summaries.get(&segment), record.state) {
                (None, _) => plan.dead.push((segment, record)),
                (Some(_), SegmentState::Open) => plan.abandoned.push((segment, record)),
                (
                    Some(summary),
                    SegmentState::Sealed { length: bytes }
                    | SegmentState::Compacted { kept_bytes: bytes, .. },
                ) => {
                    let live_bytes = summary.live_bytes;
                    let waste_bytes = u64::from(bytes).saturating_sub(live_bytes);
                    let is_cool = match effort {
                        Effort::Paced { cool_through } => segment <= cool_through,
                        Effort::Thorough => true,
                        Effort::Reencrypt { .. } => false,
                    };
                    let destination = if is_cool && has_cold_store && record.zones.is_anywhere() {
                        Tier::Cold
                    } else {
                        Tier::of(&record.placement)
                    };
                    plan.sparse.push(Candidate {
                        segment,
                        record,
                        live_bytes,
                        waste_bytes,
                        destination,
                    });
                }
            }
        }
        let is_due = |candidate: &Candidate| match effort {
            Effort::Reencrypt { current } => candidate.record.master_key != current,
            Effort::Paced { .. } | Effort::Thorough => candidate.moves(),
        };
        plan.sparse
            .retain(|candidate| is_due(candidate) || candidate.waste_bytes >= WASTE_BYTES_MIN);
        plan.sparse.sort_by_key(|candidate| std::cmp::Reverse(candidate.waste_permille()));
        let live_bytes = census.counts.live_bytes();
        let mut waste_bytes: u64 = plan.sparse.iter().map(|candidate| candidate.waste_bytes).sum();
        (plan.live_bytes, plan.waste_bytes) = (live_bytes, waste_bytes);
        plan.sparse.retain(|candidate| {
            let pressed = effort == Effort::Thorough || waste_bytes > live_bytes * 9 / 20;
            waste_bytes -= candidate.waste_bytes;
            is_due(candidate) || candidate.waste_permille() >= if pressed { 125 } else { 750 }
        });
        if matches!(effort, Effort::Reencrypt { .. }) {
            // Writers may make sparse segments as fast as rounds get through them.
            plan.sparse.sort_by_key(|candidate| !is_due(candidate));
        }
        plan
    }

    /// Lets waste grow a little past what the cleaner aims for, and no further.
    fn set_pace(&self, segments: &Segments) {
        let segment_bytes = u64::from(segments.limits().segment_bytes);
        let is_binding = self.waste_bytes > segment_bytes.max(self.live_bytes / 4);
        let credit_bytes =
            (self.live_bytes * 11 / 20 + segment_bytes / 4) as i64 - self.waste_bytes as i64;
        let least_bytes = if is_binding { i64::MIN } else { 2 * segment_bytes as i64 };
        segments.pace().set(credit_bytes.max(least_bytes), is_binding);
    }

    /// Whether the cleaner may rest between segments.
    fn is_leisurely(&self, segments: &Segments) -> bool {
        self.waste_bytes <= self.live_bytes / 2 && !segments.pace().holds_writers()
    }
}

impl Reclaimer {
    /// Reclaims all that can be, and returns when it is done.
    pub async fn gc(&self) -> Result<GcReport, ReclaimError> {
        let mut freed_bytes = 0;
        // A full disk may have no room to fold until the first round has made some, and a segment
        // that the first round seals can be rewritten only by the second.
        for is_last in [false, true] {
            let settled = self.volumes.settle_all().await;
            let round = self.round(Effort::Thorough).await?;
            freed_bytes += round.freed_bytes;
            if is_last {
                settled?;
                round.failure.map_or(Ok(()), Err)?;
            }
        }
        self.volumes.segments().remove_strays().await?;
        let census = self.census().await?;
        let (stored_bytes, live_bytes) = (census.survey.stored_bytes, census.counts.live_bytes());
        Ok(GcReport { freed_bytes, stored_bytes, live_bytes })
    }

    pub(crate) async fn round(&self, effort: Effort) -> Result<Round, ReclaimError> {
        let _moving = self.moving.lock().await;
        let (survey, plan) = {
            let census = self.census().await?;
            (
                census.survey.clone(),
                Plan::new(&census, effort, self.volumes.segments().has_cold_store()),
            )
        };
        let segments = self.volumes.segments();
        let mut round = Round::default();
        plan.set_pace(segments);
        // First, or a dead snapshot that someone tries to fold would look damaged.
        segments.catalog().commit_each(survey.garbage.clone()).await?;
        for dead in plan.dead.chunks(SEGMENTS_PER_DELETION) {
            segments.delete(dead).await?;
            round.freed_bytes +=
                dead.iter().filter_map(|(_, record)| record.stored_bytes()).sum::<u64>();
        }
        for (segment, record) in &plan.abandoned {
            let sealed = segments.seal_abandoned(*segment, record).await;
            round.failure = round.failure.or(sealed.err().map(Into::into));
        }

        let began = Instant::now();
        let (mut out_of_reach, mut has_progressed) = (BTreeSet::new(), false);
        for candidate in &plan.sparse {
            if out_of_reach.contains(&candidate.record.zones) {
                continue;
            }
            let step_began = Instant::now();
            match self.compact(candidate).await {
                Ok(freed_bytes) => {
                    round.freed_bytes += freed_bytes;
                    segments.pace().earn(freed_bytes);
                    has_progressed = true;
                }
                // Each of the others in its zones would wait as long to fail the same way.
                Err(ReclaimError::Volume(error)) if error.is_transient() => {
                    out_of_reach.insert(&candidate.record.zones);
                    round.failure = round.failure.or(Some(error.into()));
                }
                Err(error) => round.failure = round.failure.or(Some(error)),
            }
            if matches!(effort, Effort::Paced { .. }) && plan.is_leisurely(segments) {
                sleep(step_began.elapsed()).await;
            }
            // Or a segment that fails slowly would end every round.
            if effort != Effort::Thorough && has_progressed && began.elapsed() >= PACED_ROUND {
                break;
            }
        }
        Ok(round)
    }

    /// Returns the bytes freed.
    async fn compact(
        &self,
        Candidate { segment, record, destination, .. }: &Candidate,
    ) -> Result<u64, ReclaimError> {
        // Any complete counts since the survey will do: what an unprotected segment keeps only shrinks.
        let Some(ranges) = self.counted_ranges(*segment).await? else { return Ok(0) };
        let segments = self.volumes.segments();
        segments.compact(*segment, record, &ranges.live(), *destination).await?;
        let after =
            segments.catalog().get(&SEGMENTS, segment).await?.and_then(|now| now.stored_bytes());
        Ok(record.stored_bytes().unwrap_or(0).saturating_sub(after.unwrap_or(0)))
    }
}
