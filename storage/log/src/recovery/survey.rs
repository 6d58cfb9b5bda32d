//! Reading what a copy of an unsealed segment holds. It takes no key.

use std::ops::Range;
use std::sync::Arc;

use coppice_disk::{Reader, Source};
use serde::{Deserialize, Serialize};

use super::Member;
use crate::record::SEGMENT_HEADER_BYTES;
use crate::scan::{Scanner, is_bad_sector};
use crate::{LogError, LogPosition, Salt, SegmentId};

/// What one segment shows, from the position where the survey started.
#[derive(Default)]
pub struct Survey {
    /// `None` if it cannot be joined to the log.
    pub(super) follows: Option<LogPosition>,
    /// Of the unbroken run of intact record headers.
    pub(super) end: u32,
    /// Where records of that run with a bad payload start.
    pub(super) torn: Vec<u32>,
    /// The last record of that run whose payload the device would not give.
    pub(super) unreadable: Option<(LogPosition, LogError)>,
    /// Whether intact records lie past a break.
    pub(super) stranded: bool,
    /// The furthest position that any record saw durable.
    pub attested: LogPosition,
    /// How far the log had been written when the last thing in this segment was appended.
    pub(crate) written: Option<LogPosition>,
}

impl Survey {
    /// Of the only copy, in which a record with a damaged payload is better than none.
    pub(crate) async fn take(
        reader: Arc<dyn Reader>,
        source: Source,
        member: &Member,
        from: LogPosition,
    ) -> Result<Self, LogError> {
        let mut scanner = Scanner::new(reader, source, member.segment, member.record.salt);
        let offset = member.offset_of(from);
        let mut survey = Self { end: offset.max(SEGMENT_HEADER_BYTES), ..Self::default() };
        if offset == 0 {
            survey.follows = scanner.predecessor_end().await?;
            survey.written = survey.follows;
        }
        let mut next = survey.end;
        while let Some(header) = scanner.find_record(next).await? {
            let record = header.stored();
            survey.attested = survey.attested.max(header.durable());
            survey.stranded |= record.start != next;
            let offset = if survey.stranded { record.end } else { record.start };
            survey.written = Some(LogPosition { ordinal: member.ordinal, offset });
            if !survey.stranded {
                match scanner.payload_is_intact(&header).await {
                    Ok(true) => {}
                    Ok(false) => survey.torn.push(record.start),
                    Err(LogError::Disk(cause)) if is_bad_sector(&cause) => {
                        let position =
                            LogPosition { ordinal: member.ordinal, offset: record.start };
                        survey.unreadable = Some((position, LogError::Disk(cause)));
                    }
                    Err(error) => return Err(error),
                }
                survey.end = record.end;
            }
            next = record.end;
        }
        if survey.end == SEGMENT_HEADER_BYTES {
            survey.end = 0;
        }
        Ok(survey)
    }

    /// Of several replicas together: a record is there if any of them has it intact.
    pub fn merge(replicas: &[&Inspection], member: &Member, from: LogPosition) -> Self {
        let intact = || replicas.iter().flat_map(|replica| &replica.intact);
        let end = Inspection::joint_end(replicas.iter().copied(), member.offset_of(from));
        Self {
            follows: replicas
                .iter()
                .find_map(|replica| replica.follows)
                .filter(|_| member.offset_of(from) == 0),
            end: if end == SEGMENT_HEADER_BYTES { 0 } else { end },
            torn: Vec::new(),
            written: None,
            unreadable: None,
            stranded: intact().any(|range| range.end > end),
            attested: replicas.iter().map(|replica| replica.attested).max().unwrap_or_default(),
        }
    }

    /// Whether any record lies past `length`.
    pub fn goes_past(&self, length: u32) -> bool {
        self.stranded || self.end > length
    }
}

/// All that one replica holds intact.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inspection {
    follows: Option<LogPosition>,
    /// Runs of whole records, and the segment's header.
    pub intact: Vec<Range<u32>>,
    attested: LogPosition,
}

impl Inspection {
    /// Of the last intact record.
    pub fn end(&self) -> u32 {
        self.intact.last().map_or(0, |run| run.end)
    }

    /// How far, from `start` on, one replica or another has every record intact.
    pub fn joint_end<'a>(replicas: impl Iterator<Item = &'a Self> + Clone, start: u32) -> u32 {
        let (runs, mut end) = (replicas.flat_map(|replica| &replica.intact), start);
        while let Some(further) = runs.clone().find(|run| run.contains(&end)) {
            end = further.end;
        }
        end
    }

    pub async fn take(
        reader: Arc<dyn Reader>,
        segment: SegmentId,
        salt: Salt,
    ) -> Result<Self, LogError> {
        let mut scanner = Scanner::new(reader, Source::Device, segment, salt);
        let follows = scanner.predecessor_end().await?;
        let intact = Vec::from_iter(follows.map(|_| 0..SEGMENT_HEADER_BYTES));
        let mut found = Self { follows, intact, attested: LogPosition::default() };
        let mut next = SEGMENT_HEADER_BYTES;
        while let Some(header) = scanner.find_record(next).await? {
            let record = header.stored();
            next = record.end;
            found.attested = found.attested.max(header.durable());
            if scanner.payload_is_intact(&header).await? {
                match found.intact.last_mut() {
                    Some(run) if run.end == record.start => run.end = record.end,
                    _ => found.intact.push(record),
                }
            }
        }
        Ok(found)
    }
}
