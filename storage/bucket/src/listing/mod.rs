//! Directories are listed when they are first used, and again when they are used after a while.

mod admit;
mod run;
mod scan;
mod vanish;
mod written;

use std::time::Duration;

use coppice_posix::NAME_BYTES_MAX;
use coppice_posix::query::{sites, try_inode};
use coppice_volume::keyed::Source;
use futures::future::join_all;
pub(crate) use scan::Scanner;
use tokio::time::Instant;
pub(crate) use written::Written;

use crate::BucketMirror;
use crate::error::Result;
use crate::layout::{self, UNLISTED, all, by_number};

/// How long an old listing stands in for one that could not be made.
const MAKESHIFT_TIME: Duration = Duration::from_secs(2);
/// Nobody waits for a larger directory to be listed again.
const AWAITED_ENTRIES_MAX: u64 = 10_000;
const BACKGROUND_TIME_MAX: Duration = Duration::from_secs(3600);
const LISTINGS_AT_ONCE: usize = 16;

/// Whether a directory can have an entry of this name.
pub(crate) fn is_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['\0', '/']) && name.len() <= NAME_BYTES_MAX
}

impl BucketMirror {
    pub(crate) fn is_fresh(&self, directory: u64) -> bool {
        self.state.lock().fresh.get(&directory).is_some_and(|until| Instant::now() < *until)
    }

    fn trust(&self, directory: u64, time: Duration) {
        self.state.lock().fresh.insert(directory, Instant::now() + time);
    }

    /// Nothing is listed until a mount asks again, so an idle volume makes no requests.
    pub(crate) fn expire_listings(&self) {
        let now = Instant::now();
        let mut state = self.state.lock();
        let expired = state.fresh.extract_if(.., |_, until| *until <= now);
        let expired = Vec::from_iter(expired.map(|(directory, _)| directory));
        drop(state);
        self.outdate(&expired);
    }

    pub(crate) fn expire(&self, directory: u64) {
        self.state.lock().fresh.remove(&directory);
        self.outdate(&[directory]);
    }

    pub(crate) async fn expire_parents(&self, inode: u64) -> Result<()> {
        let sites = sites(&self.volume.view().await, inode, 16).await?;
        sites.iter().for_each(|site| self.expire(site.directory));
        Ok(())
    }

    /// When it returns, every directory is listed again before it is next used.
    pub async fn refresh(&self) -> Result<()> {
        self.link.probe().await?;
        *self.scanner.lock().await = Scanner::default();
        let fresh = {
            let mut state = self.state.lock();
            (state.refreshes, state.read_error) = (state.refreshes + 1, None);
            std::mem::take(&mut state.fresh)
        };
        self.outdate(&Vec::from_iter(fresh.into_keys()));
        Ok(self.owner()?.await_forgetting().await?)
    }

    /// `is_walked` says that all its entries are wanted, and so perhaps those of its neighbours.
    pub(crate) async fn freshen(&self, directory: u64, is_walked: bool) -> Result<()> {
        if !self.is_source || self.is_fresh(directory) {
            return Ok(());
        }
        let view = self.volume.view().await;
        let inode = try_inode(&view, directory).await?;
        let Some(inode) = inode.filter(|inode| inode.is_directory()) else { return Ok(()) };
        let is_unlisted = layout::has(&view, by_number(UNLISTED, directory)).await?;
        drop(view);
        if is_unlisted {
            return self.list_once(directory, is_walked).await;
        }
        let (this, is_awaited) = (self.clone(), inode.size <= AWAITED_ENTRIES_MAX);
        let relisting = async move {
            let _turn = this.directories.lock(directory).await;
            if is_awaited && this.is_fresh(directory) {
                return;
            }
            let listed =
                if this.link.is_out() { Ok(false) } else { this.list(directory, is_walked).await };
            if !listed.map_err(|error| this.report(error)).unwrap_or(false) {
                this.trust(directory, MAKESHIFT_TIME);
            }
        };
        if is_awaited {
            self.runtime().complete(relisting).await;
        } else {
            self.trust(directory, BACKGROUND_TIME_MAX);
            self.runtime().spawn(relisting);
        }
        Ok(())
    }

    /// Lists it unless it has ever been.
    pub(crate) async fn list_once(&self, directory: u64, is_walked: bool) -> Result<()> {
        let this = self.clone();
        let listing = async move {
            let _turn = this.directories.lock(directory).await;
            if layout::has(&this.volume.view().await, by_number(UNLISTED, directory)).await? {
                this.list(directory, is_walked).await?;
            }
            Ok(())
        };
        self.runtime().complete(listing).await
    }

    pub(crate) async fn list_all(&self) -> Result<()> {
        loop {
            let unlisted =
                self.volume.view().await.take(&mut all(UNLISTED), LISTINGS_AT_ONCE).await?;
            if unlisted.is_empty() {
                return Ok(());
            }
            let listings = unlisted.iter().map(|item| self.list_once(item.key.number, false));
            join_all(Vec::from_iter(listings)).await.into_iter().collect::<Result<()>>()?;
        }
    }
}
