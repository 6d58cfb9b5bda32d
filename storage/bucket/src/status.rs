//! What `info` and `sync` tell.

use coppice_posix::query::try_inode;
pub use coppice_types::bucket::{Conflict, ConflictKind, Hidden, HiddenReason, Status};
use coppice_volume::keyed::Source;

use crate::BucketMirror;
use crate::error::Result;
use crate::layout::{self, CONFLICTS, HIDDEN, all, text, value};

/// How many conflicts are remembered, and how many hidden keys are told.
pub(crate) const REPORTS_MAX: usize = 100;

impl BucketMirror {
    pub async fn status(&self) -> Result<Status> {
        let (view, settings) = (self.volume.view().await, &self.link.settings);
        let (mut ledger, mut conflicts, mut hidden) = (layout::Ledger::default(), vec![], vec![]);
        if self.is_source {
            ledger = layout::ledger(&view).await?;
            conflicts = view.take(&mut all(CONFLICTS), REPORTS_MAX).await?;
        }
        for item in view.take(&mut all(HIDDEN), REPORTS_MAX).await? {
            if try_inode(&view, item.key.number).await?.is_some() {
                hidden.push(Hidden { key: text(&item.key.name), reason: value(&item)? });
            }
        }
        let state = self.state.lock();
        Ok(Status {
            url: settings.location.to_string(),
            endpoint: settings.endpoint.clone(),
            read_only: settings.read_only && self.is_source,
            follows_bucket: self.is_source,
            refresh_seconds: settings.refresh_interval.as_secs(),
            pending_files: ledger.pending_files,
            pending_bytes: ledger.pending_bytes,
            last_error: state.schedule.error.clone().or(state.read_error.clone()),
            conflict_count: ledger.conflicts,
            conflicts: conflicts.iter().map(value).collect::<std::result::Result<_, _>>()?,
            hidden,
            requests: self.link.requests(),
        })
    }
}
