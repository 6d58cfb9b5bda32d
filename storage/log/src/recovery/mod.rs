//! Finding the end of a log whose writer is gone.

mod join;
mod survey;

use coppice_catalog::Transaction;

use crate::store::Permit;
use crate::{
    LOGS, Location, LogError, LogId, LogPosition, SegmentId, SegmentRecord, SegmentState, Segments,
    Span,
};
pub(crate) use join::end_of;
pub use join::join;
pub use survey::{Inspection, Survey};

pub struct Recovered {
    /// The records that survive. They are durable, and their segments are sealed.
    pub spans: Vec<Span>,
    pub end: LogPosition,
    /// Whether writes that had completed, though nobody flushed them, may be missing.
    pub writes_may_be_lost: bool,
    /// Takes every segment off the log's list.
    pub release: Transaction,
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
    /// Whether the operating system had accepted writes that the device lacks.
    pub lost_cached_writes: bool,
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

/// Seals log `id`, whose writer can no longer change the catalog, for as long as `fence` holds.
/// Everything before `start` is known to be durable.
pub async fn recover(
    segments: &Segments,
    id: LogId,
    fence: &Transaction,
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

    let mut spans = Vec::new();
    for (Member { ordinal, segment, record }, ending) in members.iter().zip(&examined.endings) {
        let length = ending.length;
        if ending.is_cut {
            tracing::warn!(
                log = id.0,
                segment = segment.0,
                length,
                "cut writes that were never flushed"
            );
        }
        if record.state == SegmentState::Open {
            segments.seal(*segment, record, ending, fence.clone().and(permit.condition())).await?;
        }
        spans.extend(Span::within(&(start..end), *segment, *ordinal, length));
    }
    let incarnation = segments.hot().incarnation();
    let restarted = entries.iter().any(|(_, entry)| entry.incarnation != incarnation);
    let release = entries.iter().map(|(ordinal, _)| LOGS.delete(&(id, *ordinal))).collect();
    Ok(Recovered {
        spans,
        end,
        writes_may_be_lost: restarted || examined.lost_cached_writes,
        release,
    })
}
