//! Finding the end of a log whose writer is gone.

use std::sync::Arc;

use coppice_catalog::Transaction;
use coppice_disk::Source;

use crate::record::SEGMENT_HEADER_BYTES;
use crate::{
    LOGS, LogError, LogId, LogPosition, SegmentId, SegmentRecord, SegmentState, Segments, Span,
};

pub struct Recovered {
    /// The records that survive. They are durable.
    pub spans: Vec<Span>,
    pub end: LogPosition,
    /// Whether writes that had completed, though nobody flushed them, may be missing.
    pub writes_may_be_lost: bool,
    /// Seals every segment and takes it off the log's list.
    closing: Transaction,
    sealed: Vec<(Member, u32)>,
}

impl Recovered {
    /// Ends the log in one transaction with `publish`, which must record what was found: once a
    /// segment is sealed, no later recovery can tell that it lost writes.
    pub async fn commit(self, segments: &Segments, publish: Transaction) -> Result<(), LogError> {
        if !segments.catalog().commit(self.closing.and(publish)).await? {
            return Err(LogError::Fenced);
        }
        for (member, length) in self.sealed {
            segments.trim(member.segment, &member.record, length).await;
        }
        Ok(())
    }
}

struct Member {
    ordinal: u32,
    segment: SegmentId,
    record: SegmentRecord,
}

/// What one segment shows, from the position where the survey started.
#[derive(Default)]
struct Survey {
    /// `None` if it cannot be joined to the log.
    follows: Option<LogPosition>,
    /// Of the unbroken run of intact record headers.
    end: u32,
    /// Where records of that run with a bad payload start.
    torn: Vec<u32>,
    /// Whether intact records lie past a break.
    stranded: bool,
    /// The furthest position that any record saw durable.
    attested: LogPosition,
    /// How far the log had been written when the last thing in this segment was appended.
    written: Option<LogPosition>,
}

/// Surveys log `id`, whose writer has been fenced. Everything before `start` is known to be durable.
pub async fn recover(
    segments: &Segments,
    id: LogId,
    start: LogPosition,
) -> Result<Recovered, LogError> {
    let entries = segments.catalog().list_under(&LOGS, &id).await?;
    let incarnation = segments.disk().incarnation();
    let mut writes_may_be_lost = entries.iter().any(|(_, entry)| entry.incarnation != incarnation);
    let mut members = Vec::new();
    for (ordinal, entry) in entries.iter().filter(|(ordinal, _)| *ordinal >= start.ordinal) {
        let record = segments.record(entry.segment).await?;
        members.push(Member { ordinal: *ordinal, segment: entry.segment, record });
    }

    let cached = survey_all(segments, &members, start, Source::Cache).await?;
    let attested = cached.iter().map(|survey| survey.attested).fold(start, Ord::max);
    let mut lengths = join(&members, &cached, start, attested)?;
    let cached_end = end_of(&members, &lengths, start);
    // A process that dies tears only its last append. A break before that is damage.
    writes_may_be_lost |= cached.iter().rev().find_map(|survey| survey.written) > Some(cached_end);

    // After a failed sync the cache shows bytes that the device lacks, and syncing again hides the
    // failure. So what no record vouches for is read once more, from the device.
    for member in members.iter().filter(|member| member.record.state == SegmentState::Open) {
        let settled = segments.disk().settle(member.record.file()).await;
        settled.map_err(|cause| LogError::SyncFailed(Arc::new(cause)))?;
    }
    let unproven = members.partition_point(|member| member.ordinal < attested.ordinal);
    let stored = survey_all(segments, &members[unproven..], attested, Source::Device).await?;
    lengths.truncate(unproven);
    lengths.extend(join(&members[unproven..], &stored, attested, attested)?);
    let end = end_of(&members, &lengths, start);
    writes_may_be_lost |= end < cached_end;

    let mut closing: Transaction =
        entries.iter().map(|(ordinal, _)| LOGS.delete(&(id, *ordinal))).collect();
    let (mut spans, mut sealed) = (Vec::new(), Vec::new());
    for ((member, length), survey) in members.into_iter().zip(lengths).zip(&cached) {
        if survey.stranded || survey.end > length {
            let segment = member.segment.0;
            tracing::warn!(log = id.0, segment, length, "cut writes that were never flushed");
        }
        spans.extend(Span::within(&(start..end), member.segment, member.ordinal, length));
        if member.record.state == SegmentState::Open {
            closing = closing.and(member.record.seal(member.segment, length));
            sealed.push((member, length));
        }
    }
    Ok(Recovered { spans, end, writes_may_be_lost, closing, sealed })
}

async fn survey_all(
    segments: &Segments,
    members: &[Member],
    from: LogPosition,
    source: Source,
) -> Result<Vec<Survey>, LogError> {
    let mut surveys = Vec::new();
    for member in members {
        let offset = if member.ordinal == from.ordinal { from.offset } else { 0 };
        surveys.push(match member.record.state {
            SegmentState::Open => survey(segments, member, offset, source).await?,
            SegmentState::Sealed { length: 0 } => Survey::default(),
            // Segments are sealed in order, and only once they are durable.
            SegmentState::Sealed { length } => Survey {
                end: length,
                attested: LogPosition { ordinal: member.ordinal, offset: length },
                ..Survey::default()
            },
            SegmentState::Compacted { .. } => return Err(LogError::Gone(member.segment)),
        });
    }
    Ok(surveys)
}

async fn survey(
    segments: &Segments,
    member: &Member,
    offset: u32,
    source: Source,
) -> Result<Survey, LogError> {
    let mut scanner = segments.open(member.segment).await?.scanner(source);
    let mut survey = Survey { end: offset.max(SEGMENT_HEADER_BYTES), ..Survey::default() };
    if offset == 0 {
        survey.follows = scanner.predecessor_end().await?;
        survey.written = survey.follows;
    }
    let at = |offset| Some(LogPosition { ordinal: member.ordinal, offset });
    while let Some(header) = scanner.record(survey.end).await? {
        survey.attested = survey.attested.max(header.durable());
        survey.written = at(survey.end);
        if !scanner.payload_is_intact(&header).await? {
            survey.torn.push(survey.end);
        }
        survey.end = header.payload(member.segment).stored().end;
    }
    let mut beyond = survey.end;
    while let Some(header) = scanner.find_record(beyond).await? {
        survey.stranded = true;
        survey.attested = survey.attested.max(header.durable());
        beyond = header.payload(member.segment).stored().end;
        survey.written = at(beyond);
    }
    if survey.end == SEGMENT_HEADER_BYTES {
        survey.end = 0;
    }
    Ok(survey)
}

/// The length of each member in the longest unbroken log from `start`.
///
/// Before `attested` nothing is cut: a bad payload there is damage that reads will report, and a
/// break is an error.
fn join(
    members: &[Member],
    surveys: &[Survey],
    start: LogPosition,
    attested: LogPosition,
) -> Result<Vec<u32>, LogError> {
    let mut lengths: Vec<u32> = Vec::new();
    for (member, survey) in members.iter().zip(surveys) {
        let at = |offset| LogPosition { ordinal: member.ordinal, offset };
        let first_torn = survey.torn.iter().find(|&&offset| at(offset) >= attested);
        let length = first_torn.copied().unwrap_or(survey.end);
        let end = end_of(members, &lengths, start);
        let continues =
            member.ordinal == start.ordinal || member.record.state != SegmentState::Open;
        let length = match survey.follows {
            // What lies past the end that the writer went on from is a failed append.
            Some(follows) if follows <= end => {
                for (earlier, length) in members.iter().zip(&mut lengths) {
                    let kept = LogPosition { ordinal: earlier.ordinal, offset: *length };
                    if kept > follows {
                        *length = if kept.ordinal == follows.ordinal { follows.offset } else { 0 };
                    }
                }
                length
            }
            _ if continues => length,
            _ => 0,
        };
        lengths.push(length);
    }
    let end = end_of(members, &lengths, start);
    match members.iter().find(|member| member.ordinal >= end.ordinal) {
        Some(member) if end < attested => {
            Err(LogError::Damaged { segment: member.segment, offset: end.offset })
        }
        _ => Ok(lengths),
    }
}

fn end_of(members: &[Member], lengths: &[u32], start: LogPosition) -> LogPosition {
    let used = members.iter().zip(lengths).filter(|(_, length)| **length > 0);
    used.map(|(member, &offset)| LogPosition { ordinal: member.ordinal, offset })
        .fold(start, Ord::max)
}
