//! What `info` and `sync` tell.

use coppice_posix::query::try_inode;
use coppice_volume::keyed::Source;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::layout::{self, CONFLICTS, HIDDEN, all, text, value};
use crate::{BucketMirror, Requests};

/// How many conflicts are remembered, and how many hidden keys are told.
pub(crate) const REPORTS_MAX: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub url: String,
    pub endpoint: Option<String>,
    pub read_only: bool,
    /// False for a checkpoint or branch.
    pub follows_bucket: bool,
    pub refresh_seconds: u64,
    pub pending_files: u64,
    pub pending_bytes: u64,
    /// Why write-back is failing, or else why a read or listing last failed.
    pub last_error: Option<String>,
    pub conflict_count: u64,
    /// The latest, oldest first.
    pub conflicts: Vec<Conflict>,
    /// The first of the keys that listings have met and cannot show.
    pub hidden: Vec<Hidden>,
    pub requests: Requests,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conflict {
    pub key: String,
    pub kind: ConflictKind,
    /// Where this volume's version is now.
    pub kept_as: Option<String>,
    pub unix_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConflictKind {
    BothWrote,
    /// It was written here, and is back.
    DeletedOutside,
    /// It was written outside, and stays.
    DeletedHere,
    /// Only its name or attributes had changed here, and that is given up.
    ChangeDropped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hidden {
    pub key: String,
    pub reason: HiddenReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HiddenReason {
    /// Empty, `.`, `..`, or with a zero byte.
    InvalidName,
    NameTooLong,
    DirectoryOfSameName,
    /// Its key ends in a slash, yet it has contents.
    DirectoryWithContents,
    TooLarge,
}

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
