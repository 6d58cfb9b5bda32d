use coppice_log::{Extent, LogError};

#[derive(Clone, Debug, thiserror::Error)]
pub enum TreeError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("the tree node at byte {} of segment {} is malformed", .0.offset, .0.segment)]
    Malformed(Extent),
    #[error("a tree node has format {0}, which a newer Coppice wrote: upgrade to open it")]
    NewerFormat(u8),
}
