use std::ops::Range;
use std::sync::Arc;

use crate::store::SegmentWriter;
use crate::{LogError, LogPosition, SegmentId, Span};

/// How far a log is written, durable, sealed and released. It does no I/O.
pub(super) struct Progress {
    pub written: LogPosition,
    pub durable: LogPosition,
    pub appends_in_flight: usize,
    pub first_listed_ordinal: u32,
    /// Segments before this one take no more records.
    pub finished_before_ordinal: u32,
    members: Vec<Member>,
    sync_failure: Option<LogError>,
}

struct Member {
    ordinal: u32,
    segment: SegmentId,
    length: u32,
    /// Until it is sealed.
    writer: Option<Arc<dyn SegmentWriter>>,
    append_failure: Option<LogError>,
}

impl Progress {
    pub fn new(start: LogPosition) -> Self {
        Self {
            written: start,
            durable: start,
            appends_in_flight: 0,
            first_listed_ordinal: start.ordinal + 1,
            finished_before_ordinal: 0,
            members: Vec::new(),
            sync_failure: None,
        }
    }

    pub fn check(&self) -> Result<(), LogError> {
        self.sync_failure.clone().map_or(Ok(()), Err)
    }

    pub fn poison(&mut self, cause: &LogError) {
        self.sync_failure = Some(cause.clone());
    }

    /// The durable position, if it has reached `wanted`.
    pub fn covers(&self, wanted: LogPosition) -> Result<Option<LogPosition>, LogError> {
        self.check().map(|()| (self.durable >= wanted).then_some(self.durable))
    }

    pub fn opened(&mut self, ordinal: u32, segment: SegmentId, writer: Arc<dyn SegmentWriter>) {
        let writer = Some(writer);
        self.members.push(Member { ordinal, segment, length: 0, writer, append_failure: None });
    }

    /// Notes how the append that would end at `end` went.
    pub fn appended(&mut self, end: LogPosition, outcome: &Result<(), LogError>) {
        let member = self.members.iter_mut().rfind(|member| member.ordinal == end.ordinal);
        match (member, outcome) {
            (Some(member), Ok(())) => (member.length, self.written) = (end.offset, end),
            (Some(member), Err(error)) => member.append_failure = Some(error.clone()),
            (None, _) => unreachable!("a segment is released only after its appends have drained"),
        }
    }

    /// The ordinals of the segments that an append failed in, and why.
    pub fn append_failures(&self) -> impl Iterator<Item = (u32, &LogError)> {
        let members = self.members.iter();
        members.filter_map(|member| Some((member.ordinal, member.append_failure.as_ref()?)))
    }

    /// The written position, and the files to sync in order to make it durable.
    pub fn unsynced(&self) -> (LogPosition, Vec<Arc<dyn SegmentWriter>>) {
        let behind = self.members.iter().filter(|member| {
            let end = LogPosition { ordinal: member.ordinal, offset: member.length };
            member.length > 0 && end > self.durable
        });
        (self.written, behind.filter_map(|member| member.writer.clone()).collect())
    }

    pub fn finished_unsealed(&self) -> Vec<(SegmentId, u32, Arc<dyn SegmentWriter>)> {
        let finished =
            self.members.iter().filter(|member| member.ordinal < self.finished_before_ordinal);
        finished
            .filter_map(|member| Some((member.segment, member.length, member.writer.clone()?)))
            .collect()
    }

    pub fn sealed(&mut self, segment: SegmentId) {
        if let Some(member) = self.members.iter_mut().find(|member| member.segment == segment) {
            member.writer = None;
        }
    }

    pub fn spans(&self, positions: &Range<LogPosition>) -> Vec<Span> {
        let span = |member: &Member| {
            Span::within(positions, member.segment, member.ordinal, member.length)
        };
        self.members.iter().filter_map(span).collect()
    }

    pub fn release(&mut self, before_ordinal: u32) {
        self.members.retain(|member| member.ordinal >= before_ordinal);
        self.first_listed_ordinal = self.first_listed_ordinal.max(before_ordinal);
    }
}
