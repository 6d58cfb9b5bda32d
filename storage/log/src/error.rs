use std::io;
use std::sync::Arc;

use coppice_catalog::CatalogError;

use crate::SegmentId;

#[derive(Clone, Debug, thiserror::Error)]
pub enum LogError {
    #[error("the disk is full: delete volumes or checkpoints and run `coppice gc`, or add space")]
    NoSpace,
    #[error("the disk failed: {0}")]
    Disk(Arc<io::Error>),
    /// Nothing is lost, and the same request may succeed later.
    #[error("storage is out of reach: {0}")]
    Unavailable(Arc<io::Error>),
    #[error("nodes are registered in {0} zones and 3 are needed: start a `coppice node` in each")]
    TooFewZones(usize),
    #[error("some data is in a cold store: start the host with the same --cold-store as before")]
    NoColdStore,
    #[error("a sync failed, so recent writes may be lost: detach and attach again ({0})")]
    SyncFailed(Arc<io::Error>),
    #[error("segment {segment} is damaged at byte {offset}: `coppice fsck` names what holds it")]
    Damaged { segment: SegmentId, offset: u32 },
    #[error("segment {0} does not hold the data that was asked for: run `coppice fsck`")]
    Gone(SegmentId),
    #[error("segment {0} was encrypted with another master key")]
    ForeignKey(SegmentId),
    #[error("segment {segment} has format {version}, which a newer Coppice wrote: upgrade")]
    NewerFormat { segment: SegmentId, version: u32 },
    #[error("the volume was restored, deleted or taken over, so this writer is fenced")]
    Fenced,
    #[error(transparent)]
    Catalog(CatalogError),
}

impl LogError {
    /// Whether waiting may be all that it takes.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Catalog(CatalogError::Unavailable(_)))
    }

    /// Of two copies' failures, the one that says more: a copy out of reach may yet be good.
    pub(crate) fn or_hopeful(self, other: Self) -> Self {
        if other.is_transient() || matches!(self, Self::Gone(_)) { other } else { self }
    }
}

impl From<CatalogError> for LogError {
    fn from(error: CatalogError) -> Self {
        match error {
            CatalogError::NoSpace => Self::NoSpace,
            other => Self::Catalog(other),
        }
    }
}

impl From<io::Error> for LogError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::NoSpace,
            io::ErrorKind::TimedOut
            | io::ErrorKind::NotConnected
            | io::ErrorKind::ConnectionAborted
            | io::ErrorKind::ConnectionRefused
            | io::ErrorKind::ConnectionReset => Self::Unavailable(Arc::new(error)),
            _ => Self::Disk(Arc::new(error)),
        }
    }
}
