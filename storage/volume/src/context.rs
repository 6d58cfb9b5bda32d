use std::ops::RangeInclusive;

use coppice_catalog::Catalog;
use coppice_log::Segments;
use coppice_runtime::Runtime;
use coppice_tree::Nodes;

use crate::BlockRun;
use crate::backlog::Backlog;
use crate::folder::Folder;
use crate::snapshot::Snapshots;

#[derive(Clone, Debug)]
pub struct VolumeLimits {
    pub node_cache_bytes: u64,
    /// The most entries or children in a tree node.
    pub fanout: usize,
    /// A volume's log is folded when it reaches an eighth of the volume's data, within these bounds.
    pub tail_bytes: RangeInclusive<u64>,
    /// When all volumes together have this much unfolded log, writers wait for folds.
    pub backlog_bytes_max: u64,
    /// The most frozen deltas on any read path.
    pub pending_depth_max: usize,
}

/// What all the volumes of a host share.
pub(crate) struct Context {
    pub segments: Segments,
    pub nodes: Nodes<BlockRun>,
    pub snapshots: Snapshots,
    pub folder: Folder,
    pub backlog: Backlog,
    pub limits: VolumeLimits,
}

impl Context {
    pub fn new(segments: Segments, limits: VolumeLimits) -> Self {
        let backlog = Backlog::default();
        Self {
            nodes: Nodes::new(segments.clone(), limits.node_cache_bytes, limits.fanout),
            snapshots: Snapshots::new(segments.clone(), backlog.clone()),
            folder: Folder::default(),
            segments,
            backlog,
            limits,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        self.segments.catalog()
    }

    pub fn runtime(&self) -> &Runtime {
        self.segments.runtime()
    }
}
