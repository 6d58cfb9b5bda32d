//! The seam between segments and where their bytes are kept: one disk, or nodes in several zones.

mod disk;
mod listing;

use std::sync::Arc;

use async_trait::async_trait;
use coppice_disk::{AppendDone, FileBuffer, FileId, Reader, Space};
use coppice_runtime::Reservation;

use crate::recovery::{Ending, Examined, Member};
use crate::{Location, LogError, LogPosition, SegmentId, SegmentRecord, ZoneSet};
pub use disk::DiskStore;
pub use listing::{Listing, Permit};

/// The ways to read one segment.
pub struct Readers {
    /// Takes whichever copy answers best.
    pub any: Arc<dyn Reader>,
    /// One for each copy, the most promising first.
    pub each: Vec<Arc<dyn Reader>>,
}

#[derive(Default)]
pub struct Inventory {
    /// At every site that answers.
    pub files: Vec<Location>,
    /// The nodes that did not, as people know them. Those being drained are left out.
    pub silent_nodes: Vec<String>,
}

#[async_trait]
pub trait SegmentStore: Send + Sync + 'static {
    /// Makes an empty, durable file for a segment. With a `listing` the writer may change where the
    /// copies are while the catalog lists them.
    async fn create(
        &self,
        file: FileId,
        zones: &ZoneSet,
        listing: Option<Listing>,
    ) -> Result<Arc<dyn SegmentWriter>, LogError>;

    async fn open(&self, segment: SegmentId, placement: &[Location]) -> Result<Readers, LogError>;

    /// Stops whoever wrote a log, finds where it ends after `start`, and makes that much durable.
    async fn examine(&self, members: &[Member], start: LogPosition) -> Result<Examined, LogError>;

    /// The same for a segment outside any log, of which nothing that was synced may be cut.
    async fn examine_abandoned(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Result<Ending, LogError>;

    /// Frees what the copies of a segment that has been sealed hold past its end, as far as it can.
    async fn trim(&self, placement: &[Location], length: u32);

    async fn remove(&self, location: Location) -> Result<(), LogError>;

    async fn list(&self) -> Result<Inventory, LogError>;

    /// The room for new segments in `zones`.
    fn space(&self, zones: &ZoneSet) -> Result<Space, LogError>;

    /// Fails if too few of `zones` answer for a write to become durable.
    fn check_reachable(&self, _zones: &ZoneSet) -> Result<(), LogError> {
        Ok(())
    }

    /// Differs from an earlier value if unsynced writes may have been lost since then.
    fn incarnation(&self) -> u128;

    /// Whether a sealed segment has too few copies, or one that must move, and this can be helped.
    fn can_improve(&self, _record: &SegmentRecord) -> bool {
        false
    }

    /// Copies a sealed segment, and returns a better placement that includes the new copy.
    async fn improve(
        &self,
        record: &SegmentRecord,
        _bytes: u32,
    ) -> Result<Vec<Location>, LogError> {
        Ok(record.placement.clone())
    }
}

#[async_trait]
pub trait SegmentWriter: Send + Sync + 'static {
    /// As [`coppice_disk::Appender::append`], except that a replicated append is done once this
    /// process can read it back. `queued` is held for as long as the bytes wait in memory.
    fn append(self: Arc<Self>, buffer: FileBuffer, queued: Reservation, done: AppendDone);

    /// Makes durable every append that is done. After [`LogError::Unavailable`] it may be tried
    /// again; after any other error the appends may be lost.
    async fn sync(self: Arc<Self>) -> Result<(), LogError>;

    fn placement(&self) -> Vec<Location>;

    /// After the last sync: the copies that hold every append.
    async fn finish(self: Arc<Self>) -> Result<Vec<Location>, LogError>;
}
