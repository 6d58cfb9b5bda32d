//! Finding the end of a log whose writer is gone.

mod join;
mod survey;

use coppice_catalog::Transaction;

use crate::store::Permit;
use crate::{
    LOGS, Location, LogError, LogId, LogPosition, SEGMENTS, SegmentId, SegmentRecord, SegmentState,
    Segments, Span,
};
pub(crate) use join::end_of;
pub use join::join;
pub use survey::{Inspection, Survey};

pub struct Recovered {
    /// The records that survive. They are durable.
    pub spans: Vec<Span>,
    pub end: LogPosition,
    /// Whether writes that had completed, though nobody flushed them, may be missing.
    pub writes_may_be_lost: bool,
    /// Seals every segment and takes it off the log's list.
    closing: Transaction,
    sealed: Vec<(SegmentRecord, Ending)>,
}

impl Recovered {
    /// Ends the log in one transaction with `publish`, which must record what was found: once a
    /// segment is sealed, no later recovery can tell that it lost writes.
    pub async fn commit(self, segments: &Segments, publish: Transaction) -> Result<(), LogError> {
        if !segments.catalog().commit(self.closing.and(publish)).await? {
            return Err(LogError::Fenced);
        }
        for (open, ending) in &self.sealed {
            segments.tidy_sealed(open, ending).await;
        }
        Ok(())
    }
}

/// One segment of the log that is being recovered.
pub struct Member {
    pub ordinal: u32,
    pub segment: SegmentId,
    pub record: SegmentRecord,
}

/// How a segment is to be sealed.
pub struct Ending {
    pub length: u32,
    /// The copies that hold that much durably.
    pub placement: Vec<Location>,
    /// Whether that leaves records out.
    pub is_cut: bool,
}

pub struct Examined {
    /// One for each member.
    pub endings: Vec<Ending>,
    /// Whether writes are missing that the death of a process alone does not explain.
    pub lost_cached_writes: bool,
}

impl Ending {
    /// Seals the segment, if it is still as `open` says.
    pub(crate) fn seal(&self, segment: SegmentId, open: &SegmentRecord) -> Transaction {
        let (state, placement) =
            (SegmentState::Sealed { length: self.length }, self.placement.clone());
        SEGMENTS.replace(&segment, open, &SegmentRecord { state, placement, ..open.clone() })
    }
}

impl Member {
    pub fn is_open(&self) -> bool {
        self.record.state == SegmentState::Open
    }

    /// Where a survey from `position` starts in this segment.
    fn offset_of(&self, position: LogPosition) -> u32 {
        if self.ordinal == position.ordinal { position.offset } else { 0 }
    }

    /// What is known without reading it. `None` if it is open.
    pub fn sealed_survey(&self) -> Result<Option<Survey>, LogError> {
        match self.record.state {
            SegmentState::Open => Ok(None),
            SegmentState::Sealed { length: 0 } => Ok(Some(Survey::default())),
            // Segments are sealed in order, and only once they are durable.
            SegmentState::Sealed { length } => Ok(Some(Survey {
                end: length,
                attested: LogPosition { ordinal: self.ordinal, offset: length },
                ..Survey::default()
            })),
            // Only a segment that has left the log is compacted, so someone else has recovered it.
            SegmentState::Compacted { .. } => Err(LogError::Fenced),
        }
    }
}

/// Surveys log `id`, whose writer can no longer change the catalog. Everything before `start` is
/// known to be durable.
pub async fn recover(
    segments: &Segments,
    id: LogId,
    start: LogPosition,
) -> Result<Recovered, LogError> {
    let entries = segments.catalog().list_under(&LOGS, &id).await?;
    let mut members = Vec::new();
    for (ordinal, entry) in entries.iter().filter(|(ordinal, _)| *ordinal >= start.ordinal) {
        let record = segments.record(entry.segment).await?;
        members.push(Member { ordinal: *ordinal, segment: entry.segment, record });
    }
    let permit = Permit::take(segments.catalog()).await?;
    let examined = segments.hot().examine(&members, start).await?;
    let lengths: Vec<u32> = examined.endings.iter().map(|ending| ending.length).collect();
    let end = end_of(&members, &lengths, start);

    let release = entries.iter().map(|(ordinal, _)| LOGS.delete(&(id, *ordinal)));
    let mut closing = permit.condition().and(release.collect());
    let (mut spans, mut sealed) = (Vec::new(), Vec::new());
    for (member, ending) in members.into_iter().zip(examined.endings) {
        let (segment, length) = (member.segment, ending.length);
        if ending.is_cut {
            tracing::warn!(
                log = id.0,
                segment = segment.0,
                length,
                "cut writes that were never flushed"
            );
        }
        spans.extend(Span::within(&(start..end), segment, member.ordinal, length));
        if member.is_open() {
            closing = closing.and(ending.seal(segment, &member.record));
            sealed.push((member.record, ending));
        }
    }
    let incarnation = segments.hot().incarnation();
    let restarted = entries.iter().any(|(_, entry)| entry.incarnation != incarnation);
    let writes_may_be_lost = restarted || examined.lost_cached_writes;
    Ok(Recovered { spans, end, writes_may_be_lost, closing, sealed })
}
