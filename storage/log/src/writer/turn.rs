use std::io;

use coppice_disk::FileBuffer;
use tokio::sync::{MutexGuard, oneshot};
use tokio::task::JoinHandle;
use zerocopy::IntoBytes;

use super::{Log, Release};
use crate::record::{Draft, SEGMENT_HEADER_BYTES, SegmentHeader};
use crate::segments::NewSegment;
use crate::{Extent, LOGS, LogEntry, LogError, LogPosition, Priority};

/// A disk that refuses every append must not cost a new segment for each.
const FAILED_SEGMENTS_MAX: usize = 4;

/// Where the next record goes.
pub(super) struct Tip {
    current: Option<Current>,
    /// The segment with `next_ordinal`, opened ahead of need.
    spare: Option<JoinHandle<Result<NewSegment, LogError>>>,
    next_ordinal: u32,
    /// Whether the catalog may list a segment that was opened since the last close.
    in_use: bool,
}

struct Current {
    segment: NewSegment,
    /// Of the last record that was handed to the disk.
    end: LogPosition,
}

impl Tip {
    pub fn new(next_ordinal: u32) -> Self {
        Self { current: None, spare: None, next_ordinal, in_use: false }
    }
}

/// A record that has been written, and can be read.
#[derive(Clone, Copy, Debug)]
pub struct Appended {
    pub payload: Extent,
    pub end: LogPosition,
}

/// A record on its way to the disk. It gets there whether or not this is awaited.
#[must_use]
pub struct Written(oneshot::Receiver<Result<Appended, LogError>>);

impl Written {
    pub async fn wait(self) -> Result<Appended, LogError> {
        self.0.await.map_err(io::Error::other)?
    }
}

/// The sole right to append to a log.
pub struct Turn<'a> {
    log: &'a Log,
    tip: MutexGuard<'a, Tip>,
}

impl<'a> Turn<'a> {
    pub(super) fn new(log: &'a Log, tip: MutexGuard<'a, Tip>) -> Self {
        Self { log, tip }
    }

    /// Hands a record to the disk. Only the last piece of `payload` may end inside a chunk.
    ///
    /// `apply` runs for each record that is written, in the order of the log.
    pub async fn append(
        &mut self,
        description: &[u8],
        payload: &[&[u8]],
        priority: Priority,
        apply: impl FnOnce(Appended) + Send + 'static,
    ) -> Result<Written, LogError> {
        let log = self.log;
        let segments = &log.0.segments;
        let draft = Draft::new(description, payload);
        let record_bytes = draft.stored_bytes();
        log.0.lane.allowance.take(record_bytes as u64, priority)?;
        if priority == Priority::Data {
            segments.pace().spend(record_bytes as u64);
        }
        while !self.has_room(record_bytes as u32)? {
            Box::pin(self.roll()).await?;
        }
        let queued = match log.0.lane.try_enqueue(record_bytes) {
            Some(queued) => queued,
            None => Box::pin(log.0.lane.enqueue(segments.runtime(), record_bytes)).await?,
        };
        let Some(Current { segment, end }) = &mut self.tip.current else {
            unreachable!("there is room only in a current segment");
        };

        let (written, durable) = {
            let mut progress = log.0.progress.lock();
            progress.appends_in_flight += 1;
            (progress.written, progress.durable)
        };
        let lead = if end.offset == 0 { SEGMENT_HEADER_BYTES } else { 0 };
        let mut buffer = FileBuffer::new(end.offset.into(), lead as usize + record_bytes);
        let (header, record) = buffer.split_at_mut(lead as usize);
        if lead > 0 {
            let fresh = SegmentHeader::new(&segment.key, segment.master_key, written);
            header.copy_from_slice(fresh.as_bytes());
        }
        let payload = draft.encode(&segment.key, end.offset + lead, durable, record);
        end.offset = payload.stored().end;
        let appended = Appended { payload, end: *end };

        let (sender, receiver) = oneshot::channel();
        let shared = log.clone();
        let done = move |outcome: io::Result<()>| {
            let outcome = outcome.map_err(LogError::from);
            shared.finish_append(appended, &outcome, apply);
            _ = sender.send(outcome.map(|()| appended));
        };
        segment.writer.clone().append(buffer, queued, Box::new(done));
        if appended.end.offset >= segments.limits().segment_bytes / 2 {
            self.open_spare();
        }
        Ok(Written(receiver))
    }

    /// Waits until every record handed over so far has been applied or has failed.
    pub async fn drain(&self) {
        while self.log.0.progress.lock().appends_in_flight > 0 {
            self.log.0.drained.notified().await;
        }
    }

    /// Whether the log has opened a segment since it was made or last closed.
    pub fn is_open(&self) -> bool {
        self.tip.in_use
    }

    /// Ends every segment that the log has. A later append opens a new one.
    pub async fn close(&mut self) -> Release {
        self.drain().await;
        self.tip.current = None;
        if self.tip.spare.is_some() {
            _ = self.take_spare().await;
        }
        if std::mem::take(&mut self.tip.in_use) {
            // An attempt to open the next segment may have failed and still have been listed.
            self.tip.next_ordinal += 1;
        }
        self.log.0.progress.lock().finished_before_ordinal = self.tip.next_ordinal;
        Release { before_ordinal: self.tip.next_ordinal }
    }

    fn has_room(&self, record_bytes: u32) -> Result<bool, LogError> {
        let progress = self.log.0.progress.lock();
        progress.check()?;
        if let Some((_, error)) = progress.append_failures().nth(FAILED_SEGMENTS_MAX - 1) {
            return Err(error.clone());
        }
        let segments = &self.log.0.segments;
        Ok(self.tip.current.as_ref().is_some_and(|Current { segment, end }| {
            (end.offset == 0 || end.offset + record_bytes <= segments.limits().segment_bytes)
                && segments.keys().is_current(segment.master_key)
                && progress.append_failures().all(|(ordinal, _)| ordinal != end.ordinal)
        }))
    }

    async fn roll(&mut self) -> Result<(), LogError> {
        // The new header says where the old segment ends, which its last append decides.
        self.drain().await;
        let current = self.take_spare().await?;
        self.log.0.progress.lock().finished_before_ordinal = current.end.ordinal;
        if self.tip.current.replace(current).is_some() {
            let log = self.log.clone();
            // A failure is met again by the next barrier or release.
            self.log.0.segments.runtime().spawn(async move { log.seal_finished().await });
        }
        Ok(())
    }

    fn open_spare(&mut self) -> &mut JoinHandle<Result<NewSegment, LogError>> {
        let (log, ordinal) = (self.log, self.tip.next_ordinal);
        self.tip.in_use = true;
        let spawn = || log.0.segments.runtime().spawn(log.clone().open_segment(ordinal));
        self.tip.spare.get_or_insert_with(spawn)
    }

    async fn take_spare(&mut self) -> Result<Current, LogError> {
        let opened = self.open_spare().await;
        self.tip.spare = None;
        let segment = opened.map_err(io::Error::other)??;
        let end = LogPosition { ordinal: self.tip.next_ordinal, offset: 0 };
        self.tip.next_ordinal += 1;
        Ok(Current { segment, end })
    }
}

impl Log {
    async fn open_segment(self, ordinal: u32) -> Result<NewSegment, LogError> {
        let (segments, key) = (&self.0.segments, (self.0.id, ordinal));
        self.bar_late_listing().await?;
        // An attempt with an unknown outcome may have listed a segment that nobody wrote to.
        let unchanged = match segments.catalog().get(&LOGS, &key).await? {
            Some(unused) => LOGS.require(&key, &unused),
            None => LOGS.require_absent(&key),
        };
        let incarnation = segments.hot().incarnation();
        let list =
            |segment| unchanged.clone().and(LOGS.put(&key, &LogEntry { segment, incarnation }));
        let created = segments.create(&self.0.zones, &self.0.fence, list).await;
        if matches!(created, Err(LogError::Catalog(_))) {
            *self.0.has_listing_in_doubt.lock().await = true;
        }
        let new = created?;
        self.0.progress.lock().opened(ordinal, new.key.segment, new.writer.clone());
        Ok(new)
    }

    fn finish_append(
        &self,
        appended: Appended,
        outcome: &Result<(), LogError>,
        apply: impl FnOnce(Appended),
    ) {
        // Noted before it is applied, so that a barrier covers whatever a reader has seen.
        self.0.progress.lock().appended(appended.end, outcome);
        match outcome {
            Ok(()) => apply(appended),
            Err(_) => self.0.lane.allowance.revoke(),
        }
        let mut progress = self.0.progress.lock();
        progress.appends_in_flight -= 1;
        if progress.appends_in_flight == 0 {
            self.0.drained.notify_one();
        }
    }
}
