use coppice_catalog::CatalogError;
use coppice_log::LogError;
use coppice_tree::TreeError;
use coppice_volume::VolumeError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ReclaimError {
    #[error(transparent)]
    Volume(#[from] VolumeError),
    #[error("the stored reference counts disagree with the trees")]
    CountsDisagree,
    #[error("a tree node that is no longer used cannot be read: {0}")]
    DroppedNodeLost(TreeError),
    #[error(
        "copies under a former key may be left on each node that does not answer: {}. Start it, or \
         drain it and wipe its disk, and run `coppice key reencrypt` again",
        .0.join(", ")
    )]
    SilentNodes(Vec<String>),
}

impl From<CatalogError> for ReclaimError {
    fn from(error: CatalogError) -> Self {
        Self::Volume(error.into())
    }
}

impl From<LogError> for ReclaimError {
    fn from(error: LogError) -> Self {
        Self::Volume(error.into())
    }
}

impl From<TreeError> for ReclaimError {
    fn from(error: TreeError) -> Self {
        Self::Volume(error.into())
    }
}
