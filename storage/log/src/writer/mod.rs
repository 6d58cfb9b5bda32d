//! The one writer of a log.

mod progress;
mod turn;

use std::ops::Range;
use std::sync::Arc;

use coppice_catalog::Transaction;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, Notify};

use crate::segments::Lane;
use crate::store::Permit;
use crate::{LOGS, LogError, LogId, LogPosition, Segments, Span, ZoneSet};
use progress::Progress;
use turn::Tip;
pub use turn::{Appended, Turn, Written};

pub const PAYLOAD_BYTES_MAX: usize = 1 << 20;

/// A sequence of records over a sequence of segments. It holds no segment until it is written to.
#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    segments: Segments,
    id: LogId,
    zones: ZoneSet,
    lane: Arc<Lane>,
    /// Conditions that hold as long as this writer owns the log.
    fence: Transaction,
    tip: AsyncMutex<Tip>,
    progress: Mutex<Progress>,
    /// Signalled when no append is left in flight.
    drained: Notify,
    /// Those who queue here while one syncs are all covered by the next sync.
    syncing: AsyncMutex<()>,
    sealing: AsyncMutex<()>,
    /// Whether a transaction that lists a segment has failed, and may yet be applied.
    has_listing_in_doubt: AsyncMutex<bool>,
}

/// The segments before some point of a log, which need its protection no longer once what they
/// hold has been published.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    before_ordinal: u32,
}

impl Release {
    pub fn before(position: LogPosition) -> Self {
        Self { before_ordinal: position.ordinal }
    }
}

impl Log {
    /// Continues at `start`. The catalog must list no segment for `id` that is still needed.
    pub fn new(
        segments: Segments,
        id: LogId,
        zones: ZoneSet,
        fence: Transaction,
        start: LogPosition,
    ) -> Self {
        Self(Arc::new(Shared {
            lane: segments.lane(&zones),
            segments,
            id,
            zones,
            fence,
            tip: AsyncMutex::new(Tip::new(start.ordinal + 1)),
            progress: Mutex::new(Progress::new(start)),
            drained: Notify::new(),
            syncing: AsyncMutex::new(()),
            sealing: AsyncMutex::new(()),
            has_listing_in_doubt: AsyncMutex::new(false),
        }))
    }

    /// The disk space that data may still take in this log's zones.
    pub fn spare_bytes(&self) -> Result<u64, LogError> {
        self.0.lane.allowance.spare_bytes()
    }

    /// Waits for the sole right to append.
    pub async fn turn(&self) -> Turn<'_> {
        Turn::new(self, self.0.tip.lock().await)
    }

    /// Fails for good once a sync has failed.
    pub fn check(&self) -> Result<(), LogError> {
        self.0.progress.lock().check()
    }

    /// Whether an append has failed since the last release.
    pub fn has_failed_segment(&self) -> bool {
        self.0.progress.lock().append_failures().next().is_some()
    }

    /// Makes durable every record that is written, and returns how far that is.
    pub async fn barrier(&self) -> Result<LogPosition, LogError> {
        let wanted = self.0.progress.lock().written;
        if let Some(durable) = self.0.progress.lock().covers(wanted)? {
            return Ok(durable);
        }
        let _syncing = self.0.syncing.lock().await;
        if let Some(durable) = self.0.progress.lock().covers(wanted)? {
            return Ok(durable);
        }
        let (written, writers) = self.0.progress.lock().unsynced();
        for writer in writers {
            writer.sync().await.inspect_err(|error| {
                if !error.is_transient() {
                    self.0.progress.lock().poison(error);
                }
            })?;
        }
        self.0.progress.lock().durable = written;
        Ok(written)
    }

    /// Makes the segments that will take no more records durable, and seals them, in order.
    async fn seal_finished(&self) -> Result<(), LogError> {
        let _sealing = self.0.sealing.lock().await;
        let finished = self.0.progress.lock().finished_unsealed();
        if !finished.is_empty() {
            self.barrier().await?;
        }
        for (segment, length, writer) in finished {
            self.0.segments.seal_written(segment, length, writer, self.0.fence.clone()).await?;
            self.0.progress.lock().sealed(segment);
        }
        Ok(())
    }

    /// Once its ordinal is released, a late listing would put an empty segment in a full one's place.
    async fn bar_late_listing(&self) -> Result<(), LogError> {
        let mut is_in_doubt = self.0.has_listing_in_doubt.lock().await;
        if *is_in_doubt {
            Permit::revoke_all(self.0.segments.catalog()).await?;
            *is_in_doubt = false;
        }
        Ok(())
    }

    /// Where the records between two positions that are not yet released lie.
    pub fn spans(&self, positions: Range<LogPosition>) -> Vec<Span> {
        self.0.progress.lock().spans(&positions)
    }

    /// The changes that carry out `release`. Call [`Self::released`] once they are committed.
    pub async fn prepare_release(&self, release: Release) -> Result<Transaction, LogError> {
        self.seal_finished().await?;
        self.bar_late_listing().await?;
        let first = self.0.progress.lock().first_listed_ordinal;
        Ok((first..release.before_ordinal).map(|at| LOGS.delete(&(self.0.id, at))).collect())
    }

    pub fn released(&self, release: Release) {
        self.0.progress.lock().release(release.before_ordinal);
    }
}
