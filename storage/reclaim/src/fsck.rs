//! Checks every live byte against its tag, and the counts against a full walk.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;

use coppice_log::{Extent, SegmentId};
pub use coppice_types::{FsckReport, Problem};
use coppice_volume::tables::SnapshotId;
use coppice_volume::{Below, Forest, Reference, Tree, VolumeError};

use crate::counts::{self, Counts, Unreadable};
use crate::scrub::Finding;
use crate::survey::Survey;
use crate::{ReclaimError, Reclaimer};

/// What is wrong in one segment.
struct Damage {
    what: String,
    /// In order.
    ranges: Vec<Range<u32>>,
}

impl Reclaimer {
    /// Runs beside writers, and covers all that they had completed when it began.
    pub async fn fsck(&self) -> Result<FsckReport, ReclaimError> {
        let unsettled = self.volumes.settle_all().await?;
        let _moving = self.moving.lock().await;
        let mut report = FsckReport::default();
        let mut damage = BTreeMap::new();
        let (survey, walked) = self.walk_all(&mut report, &mut damage).await?;
        let is_complete = damage.is_empty() && survey.missing().next().is_none();

        for (&segment, summary) in &walked.summaries {
            report.checked_bytes += summary.live_bytes;
            let live = walked.ranges(segment).await?.live();
            let (what, ranges) = match self
                .scrub(segment, &live, is_complete.then_some(&survey))
                .await
            {
                Ok(Finding::Sound) => continue,
                Ok(Finding::Healed) => {
                    report.healed_segments += 1;
                    continue;
                }
                Ok(Finding::Unhealed(error)) => {
                    let why =
                        error.map_or("it is still in use".to_owned(), |error| error.to_string());
                    let what = format!(
                        "segment {segment} has a damaged replica that cannot be replaced yet: {why}"
                    );
                    report.problems.push(Problem { what, holders: Vec::new() });
                    continue;
                }
                Ok(Finding::Damaged(chunks)) => (describe(segment, &chunks), chunks),
                Err(error) if error.is_transient() => return Err(error.into()),
                Err(error) => (format!("segment {segment} cannot be read: {error}"), live),
            };
            damage.insert(segment, Damage { what, ranges });
        }
        Counts::blank(&self.store, &counts::CHECK).await?;

        report.problems.extend(self.blame(&survey, damage).await);
        let lost = survey.missing().map(|id| (id, VolumeError::MissingSnapshot(id)));
        let is_live = |(id, _): &(SnapshotId, _)| survey.snapshots.contains_key(id);
        for (snapshot, error) in lost.chain(unsettled.snapshots.into_iter().filter(is_live)) {
            let holders = holders(&survey, |id| id == snapshot);
            report.problems.push(Problem {
                what: format!("recent writes cannot be folded: {error}"),
                holders,
            });
        }
        for (volume, error) in unsettled.volumes {
            let head = survey.named.keys().find(|(id, _)| *id == volume);
            let holders = head.map(|(_, reference)| reference.clone()).into_iter().collect();
            report
                .problems
                .push(Problem { what: format!("the log cannot be settled: {error}"), holders });
        }
        Ok(report)
    }

    /// Counts all that is alive from nothing, and compares the kept counts with that.
    async fn walk_all(
        &self,
        report: &mut FsckReport,
        damage: &mut BTreeMap<SegmentId, Damage>,
    ) -> Result<(Arc<Survey>, Counts), ReclaimError> {
        let census = self.census().await;
        let survey = match &census {
            Ok(census) => census.survey.clone(),
            Err(_) => Arc::new(Survey::take(self.volumes.segments().catalog()).await?),
        };
        let mut unreadable = Vec::new();
        let walked = Counts::blank(&self.store, &counts::CHECK).await?;
        let noting = &mut Unreadable::Note(&mut unreadable);
        let walked = walked.update(self.volumes.forest(), &survey.roots(), noting).await?;

        if unreadable.is_empty() && survey.missing().next().is_none() {
            let census = census?;
            if !agree(&census.counts, &walked).await? {
                let what = format!("{}; they will be rebuilt", ReclaimError::CountsDisagree);
                report.problems.push(Problem { what, holders: Vec::new() });
                drop(census);
                let mut slot = self.census.lock().await;
                *slot = None;
                Counts::blank(&self.store, &counts::KEPT).await?;
            }
        }
        unreadable.sort_by_key(|(node, _)| *node);
        for (node, error) in unreadable {
            let blank = || Damage { what: error.to_string(), ranges: Vec::new() };
            damage.entry(node.segment).or_insert_with(blank).ranges.push(node.stored());
        }
        Ok((survey, walked))
    }

    async fn blame(&self, survey: &Survey, damage: BTreeMap<SegmentId, Damage>) -> Vec<Problem> {
        if damage.is_empty() {
            return Vec::new();
        }
        let mut search =
            Search { forest: self.volumes.forest(), damage: &damage, seen: BTreeMap::new() };
        let mut reached = BTreeMap::new();
        for (snapshot, root) in survey.roots() {
            reached.insert(snapshot, search.damaged_segments(&root).await);
        }
        let problem = |(segment, Damage { what, .. }): (SegmentId, Damage)| {
            let reaches = |id| reached.get(&id).is_some_and(|found| found.contains(&segment));
            Problem { what, holders: holders(survey, reaches) }
        };
        damage.into_iter().map(problem).collect()
    }
}

async fn agree(kept: &Counts, walked: &Counts) -> Result<bool, ReclaimError> {
    for &segment in walked.summaries.keys() {
        match kept.ranges(segment).await {
            Ok(ranges) if ranges == walked.ranges(segment).await? => {}
            Ok(_) | Err(ReclaimError::CountsDisagree) => return Ok(false),
            Err(error) => return Err(error),
        }
    }
    Ok(kept.summaries == walked.summaries)
}

fn describe(segment: SegmentId, chunks: &[Range<u32>]) -> String {
    let first = chunks.first().map_or(0, |chunk| chunk.start);
    match chunks.len() {
        1 => format!("segment {segment} has a damaged block at byte {first}"),
        count => format!("segment {segment} has {count} damaged blocks, the first at byte {first}"),
    }
}

/// The volumes and checkpoints that stand on an `affected` snapshot.
fn holders(survey: &Survey, affected: impl Fn(SnapshotId) -> bool) -> Vec<Reference> {
    let named =
        survey.named.iter().filter(|(_, top)| survey.chain(**top).any(|(id, _)| affected(id)));
    named.map(|((_, reference), _)| reference.clone()).collect()
}

/// Finds which damage each tree reaches, visiting a shared node once.
struct Search<'a> {
    forest: &'a Forest,
    damage: &'a BTreeMap<SegmentId, Damage>,
    seen: BTreeMap<Extent, BTreeSet<SegmentId>>,
}

impl Search<'_> {
    fn hit(&self, extent: Extent) -> Option<SegmentId> {
        let (ranges, stored) = (&self.damage.get(&extent.segment)?.ranges, extent.stored());
        let next = ranges.get(ranges.partition_point(|range| range.end <= stored.start))?;
        (next.start < stored.end).then_some(extent.segment)
    }

    fn damaged_segments<'b>(
        &'b mut self,
        subtree: &'b Tree,
    ) -> Pin<Box<dyn Future<Output = BTreeSet<SegmentId>> + Send + 'b>> {
        Box::pin(async move {
            if let Some(found) = self.seen.get(&subtree.node()) {
                return found.clone();
            }
            let mut found = BTreeSet::from_iter(self.hit(subtree.node()));
            match &self.forest.below(subtree).await {
                Ok(Below::Extents(extents)) => {
                    found.extend(extents.iter().filter_map(|extent| self.hit(*extent)))
                }
                Ok(Below::Trees(children)) => {
                    for child in children {
                        found.extend(self.damaged_segments(child).await);
                    }
                }
                Err(_) => _ = found.insert(subtree.node().segment),
            }
            self.seen.insert(subtree.node(), found.clone());
            found
        })
    }
}
