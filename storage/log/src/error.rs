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
            _ => Self::Disk(Arc::new(error)),
        }
    }
}
