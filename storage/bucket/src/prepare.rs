//! What must be true before an operation runs on the source.

use std::time::Duration;

use coppice_files::FilesError;
use coppice_posix::query::{find, path, try_inode};
use coppice_posix::{Operation, Refusal, Site};
use tokio::time::{Instant, sleep};

use crate::BucketMirror;
use crate::cache::SPAN_BYTES;
use crate::error::Result;
use crate::layout;

/// How long a write waits for room in the backlog before it is refused.
const PUSHBACK_TIME_MAX: Duration = Duration::from_secs(2);
const PUSHBACK_POLL_INTERVAL: Duration = Duration::from_millis(100);

fn refuse(refusal: Refusal) -> Result<()> {
    Err(FilesError::Refused(refusal).into())
}

impl BucketMirror {
    pub(crate) async fn prepare_operation(&self, operation: &Operation) -> Result<()> {
        if !self.is_source || matches!(operation, Operation::Lock { .. }) {
            return Ok(());
        }
        self.admit(!operation.needs_no_space()).await?;
        match operation {
            Operation::Create { site, .. } | Operation::Link { site, .. } => {
                self.freshen(site.directory, false).await?;
                self.check_key(site).await
            }
            Operation::Unlink { site, .. } => self.reveal_with_occupant(site).await,
            Operation::Rename { from, to, .. } => {
                self.freshen(from.directory, false).await?;
                self.reveal_with_occupant(to).await?;
                self.check_key(to).await
            }
            Operation::SetAttributes { inode, change } => match change.size {
                Some(0) => Ok(()),
                Some(_) => self.detach_small(*inode).await,
                None => self.list_once(*inode, false).await,
            },
            Operation::Write { inode, .. }
            | Operation::Allocate { inode, .. }
            | Operation::Copy { to: inode, .. } => self.detach_small(*inode).await,
            _ => Ok(()),
        }
    }

    /// A directory must be listed before it can be found empty.
    async fn reveal_with_occupant(&self, site: &Site) -> Result<()> {
        self.freshen(site.directory, false).await?;
        let occupant = find(&self.volume.view().await, site).await?;
        match occupant {
            Some(named) => self.freshen(named.inode, false).await,
            None => Ok(()),
        }
    }

    async fn check_key(&self, site: &Site) -> Result<()> {
        let path = path(&self.volume.view().await, site).await?;
        match str::from_utf8(&path) {
            Err(_) => refuse(Refusal::Invalid),
            // With room for a directory's slash.
            Ok(_) if !self.link.can_name(path.len() + 1) => refuse(Refusal::NameTooLong),
            Ok(_) => Ok(()),
        }
    }

    /// Takes in a small file before part of it changes, so that it stays whole whatever someone
    /// else does to its object. A write does not fail for lack of that.
    async fn detach_small(&self, inode: u64) -> Result<()> {
        let view = self.volume.view().await;
        if layout::has(&view, layout::ousted_key(inode)).await? {
            // The write would reach no key, and nobody would be told.
            return refuse(Refusal::ObjectChanged);
        }
        let is_named = try_inode(&view, inode).await?.is_some_and(|file| file.links > 0);
        let base = layout::base(&view, inode).await?;
        drop(view);
        let is_able = is_named && !self.link.is_out();
        if let Some(base) = base.filter(|base| is_able && base.size_bytes <= SPAN_BYTES) {
            _ = self.copy_in(inode, &base).await;
        }
        Ok(())
    }

    pub(crate) async fn admit(&self, needs_room: bool) -> Result<()> {
        if self.is_source && self.link.settings.read_only {
            return refuse(Refusal::ReadOnlyBucket);
        }
        let deadline = Instant::now() + PUSHBACK_TIME_MAX;
        while needs_room && self.state.lock().schedule.error.is_some() {
            let ledger = layout::ledger(&self.volume.view().await).await?;
            if ledger.pending_bytes < self.link.settings.backlog_bytes_max {
                break;
            }
            if Instant::now() >= deadline {
                return refuse(Refusal::BucketBehind);
            }
            sleep(PUSHBACK_POLL_INTERVAL).await;
        }
        Ok(())
    }
}
